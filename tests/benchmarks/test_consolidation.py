import json
import random
import subprocess
import sys
from collections import Counter
from itertools import permutations

import pytest

from benchmarks.replay.bound import best_packing_found, fewest_nodes
from benchmarks.replay.elastic import Arrival, Delays, Elastic
from benchmarks.replay.trace import Life, Node, Pod

NODE = Node(8000, 8192, 1, "T4")
HALF = Pod(1000, 1024, 1, 500)


@pytest.mark.parametrize(("enabled", "movable", "minutes"), [(False, True, 360), (True, False, 360), (True, True, 256)])
def test_two_half_used_nodes_cost_what_can_be_worked_out_by_hand(enabled, movable, minutes):
    """Both start in 5 minutes. Half the pods end an hour later, the move takes 1 minute, and the removal 10."""
    arrivals = [Arrival(0, Life(HALF, seconds, True), movable) for seconds in (3599, 10**6, 3599, 10**6)]
    tally = Elastic(NODE, {"enabled": enabled}, Delays(), 1).run(arrivals, 3 * 3600)
    assert tally.billed * 60 == pytest.approx(minutes, abs=1)
    assert tally.bound * 60 == pytest.approx(175 + 60)
    assert tally.moves == (enabled and movable)


@pytest.mark.parametrize("seed", range(30))
def test_the_bound_and_the_packing_found_enclose_the_perfect_one(seed):
    chance = random.Random(seed)
    pods = [Pod(chance.randrange(1000, 4000), 1, 1, chance.randrange(200, 1000, 50)) for _ in range(6)]

    def next_fit(order):
        nodes = cpu = share = 0
        for pod in order:
            if pod.cpu_milli > cpu or pod.share > share:
                nodes, cpu, share = nodes + 1, NODE.cpu_milli, NODE.card_size
            cpu, share = cpu - pod.cpu_milli, share - pod.share
        return nodes

    by_volume = sum(pod.share for pod in pods) / NODE.card_size
    perfect = min(map(next_fit, permutations(pods)))
    assert by_volume <= fewest_nodes(Counter(pods), NODE) <= perfect <= best_packing_found(Counter(pods), NODE)


def test_the_command_reports_every_arm(tmp_path):
    (tmp_path / "openb_node_list_gpu_node.csv").write_text("cpu_milli,memory_mib,gpu,model\n8000,8192,2,T4\n")
    columns = "cpu_milli,memory_mib,num_gpu,gpu_milli,qos,creation_time,scheduled_time,deletion_time\n"
    rows = "1000,512,1,400,LS,0,10,3000\n1000,512,1,1000,BE,0,,900\n1000,512,4,1000,LS,0,0,900\n1,1,0,0,LS,0,0,9\n"
    (tmp_path / "openb_pod_list_default.csv").write_text(columns + rows)
    options = ["--seeds=1", "--hours=3", "--peak-cards=20", "--json"]
    command = [sys.executable, "-m", "benchmarks.consolidation", str(tmp_path), *options]
    figures = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert figures["podsTooLarge"] == 1
    for arms in (figures["traceLifetimes"], figures["longLifetimes"]):
        assert arms["without"]["moves"] == 0
        assert all(arm["cardHours"] > arm["bound"] > 0 for arm in arms.values())
