import json
import random
import subprocess
import sys

import pytest

from benchmarks.held_out import compare
from benchmarks.placement import measure
from benchmarks.replay import run
from benchmarks.replay.baselines import BestFit, FragmentationGradientDescent
from benchmarks.replay.cluster import BrokenRule, Cluster, Place
from benchmarks.replay.generated import FAMILIES, Family, generate
from benchmarks.replay.trace import Node, Pod, arrivals, read_nodes, read_pods
from gpuslice.core.errors import GpusliceError

NODES = "sn,cpu_milli,memory_mib,gpu,model\n" + "n,64000,262144,4,T4\n" * 5
PODS = "name,cpu_milli,memory_mib,num_gpu,gpu_milli\n" + "p,1000,1024,1,400\n" * 3 + "q,500,512,0,0\n"


def test_the_command_reports_what_equal_shares_must_come_to(tmp_path):
    (tmp_path / "nodes.csv").write_text(NODES)
    (tmp_path / "pods.csv").write_text(PODS)
    command = [sys.executable, "-m", "benchmarks.placement", "--seeds=2", "--json"]
    files = [f"--nodes={tmp_path}/nodes.csv", f"--pods={tmp_path}/pods.csv"]
    result = json.loads(subprocess.run([*command, *files], check=True, capture_output=True).stdout)
    # Two shares of 400 fill a card, by any rule.
    assert (result["allocatedAt100"], result["allocatedAt130"]) == (80, 80)
    assert {rule["allocatedAt130"] for name in ("published", "asDeployed") for rule in result[name].values()} == {80}
    assert all(70 < rule["allocated"] <= 80 for rule in result["departures"].values())
    assert list(result["mixedCards"]) == ["pack", "bestFit"]


def test_pack_allocates_more_than_best_fit_and_spread_less():
    nodes = [Node(96000, 393216, 8, "A")] * 20 + [Node(104000, 524288, 2, "B")] * 20
    shares = [(3000, 810)] * 4 + [(12000, 470)] * 3 + [(4000, 320), (12000, 650), (4000, 230), (18000, 1000)]
    pods = [Pod(cpu, 16384, 1, share) for cpu, share in shares] + [Pod(6000, 16384, 1, 470, frozenset("B"))] * 2
    figures, _ = measure(nodes, pods, [1, 2], ["published"], ["pack", "bestFit", "spread"])
    pack, best_fit, spread = (rule["allocatedAt100"] for rule in figures["published"].values())
    assert pack > best_fit + 1
    assert pack > spread + 1


def test_fgd_avoids_the_fragment_that_best_fit_makes():
    cluster = Cluster([Node(64000, 65536, 2, "A")])
    cluster.shares[0] = (700, 1000)
    pod = Pod(0, 0, 1, 400)
    assert BestFit(cluster).choose(pod) == Place(0, (0,))
    assert FragmentationGradientDescent(cluster, [pod, Pod(0, 0, 1, 600)]).choose(pod) == Place(0, (1,))


@pytest.mark.parametrize(("answer", "complaint"), [(None, "which fits"), (Place(0, (0,)), "does not fit")])
def test_a_rule_that_refuses_needlessly_or_overbooks_is_caught(monkeypatch, answer, complaint):
    monkeypatch.setattr(BestFit, "choose", lambda self, pod: answer)
    with pytest.raises(BrokenRule, match=complaint):
        run.replay([Node(1000, 1000, 2, "A")], [Pod(1, 1, 1, 600)], "bestFit", run.SCENARIOS["published"], 1)


@pytest.mark.parametrize("limit", [2000, 50_000])
def test_arrivals_are_thinned_or_topped_up_to_the_limit(limit):
    total = sum(pod.demand for pod in arrivals([Pod(1, 1, 1, 300), Pod(1, 1, 1, 500)] * 10, limit, random.Random(1)))
    assert limit - 500 < total <= limit


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_nodes, PODS, "column 'gpu' is missing"),
        (read_pods, PODS + "r,1,1,1,many\n", r"list.csv:6: .*'many'"),
        (read_pods, PODS + "r,1,1,1,1500\n", "gpu_milli is 1500"),
        (read_nodes, "", "no rows"),
    ],
)
def test_a_bad_list_is_named(tmp_path, read, text, message):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(GpusliceError, match=message):
        read(tmp_path / "list.csv")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_seed_decides_a_generated_workload_and_each_pod_fits_some_machine(name):
    family = FAMILIES[name]
    nodes, pods = generate(family, 30, 1)
    assert (nodes, pods) == generate(family, 30, 1) != generate(family, 30, 2)
    assert all(Cluster(family.machines).feasible(pod).any() for pod in set(pods))


def test_phases_arrive_one_after_another():
    nodes, scenario = [Node(1000, 1000, 1, "A")] * 10, run.Scenario(demand=200, phases=2)
    whole, wasteful = Pod(1, 1, 1, 1000), Pod(1, 1, 1, 625)
    assert run.replay(nodes, [whole, wasteful], "bestFit", scenario, 1)[200] == 100
    assert run.replay(nodes, [wasteful, whole], "bestFit", scenario, 1)[200] == 62.5


def test_every_rule_is_compared_in_every_scenario_of_a_generated_family():
    def halves(_chance):
        return Pod(1, 1, 1, 500)

    figures = compare(Family((Node(1000, 1000, 2, "A"),), ({halves: 1},)), 5, range(1))
    level = {"pack": 100, "fgd": 100, "bestFit": 100, "packLessFgd": [0]}
    assert figures == dict.fromkeys(("published", "asDeployed", "departures"), level)
