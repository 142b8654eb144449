"""Through each fault: no card is overbooked at any moment, no bound pod lacks its record, no room leaks, every pod
and gang that fits is placed, and no gang stays partial. `Storm` checks all five.

GPUSLICE_FAULT_SEED tries another storm.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuslice.core import names
from gpuslice.kube.paths import object_path
from gpuslice.sandbox.nodes import Node, simulated_cards
from tests.cluster import gpu_pod, metric, wait_for
from tests.faults import moves
from tests.faults.gangs import gang, partial_gangs
from tests.faults.proxy import FaultyLink
from tests.faults.storm import CARD_MIB, CARDS, NODES, Storm, contenders, unsettled
from tests.faults.webhook import refusing_bindings

SEED = int(os.environ.get("GPUSLICE_FAULT_SEED", "1"))
# Only pods that ask for it land here.
DUEL = Node("duel", simulated_cards("duel", [CARD_MIB]), taints=[{"key": "duel", "effect": "NoSchedule"}])
IMPATIENT = {"partialGangSeconds": 2}


@pytest.fixture(scope="module")
def shaky(open_cluster):
    with open_cluster(replicas=0) as cluster, FaultyLink(cluster.plane) as link:
        # A server that started on an empty etcd remembers every version, so no watch could expire.
        cluster.plane.restart_api_server()
        first = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "first"}}
        cluster.api.apply({**first, "value": 1, "preemptionPolicy": "Never"})
        yield cluster, link


@pytest.fixture
def begin(shaky):
    cluster, link = shaky

    def begin(replicas=1, settings=None):
        link.mend()
        cluster.reset()
        cluster.sandbox.configure(settings, [*NODES, DUEL], replicas=replicas, api_url=link.url)
        return cluster, link

    return begin


def start_duel(cluster, link):
    """Parks the Binding of `slow`. Then `rival` waits for the same card, ahead of it in the queue."""
    there = {"nodeSelector": {"kubernetes.io/hostname": "duel"}, "tolerations": [{"key": "duel", "operator": "Exists"}]}
    # Refused once already, `slow` will later be refused in the same words, so kube-scheduler will not write to it.
    # Such a write would void the Binding by luck.
    cluster.create(gpu_pod("blocker", CARD_MIB, **there))
    cluster.wait_placed("blocker")
    cluster.create(gpu_pod("slow", CARD_MIB, **there))
    cluster.wait_unschedulable("slow")
    link.bindings_to_park, link.seconds_before_cut = 1, 60
    cluster.delete("blocker")
    wait_for(lambda: link.parked, "the Binding to be parked")
    cluster.create(gpu_pod("rival", CARD_MIB, priorityClassName="first", **there))


def kill_leader(cluster):
    leader, install = cluster.sandbox.leader(), cluster.sandbox.install
    leader.kill()
    # Saves waiting for the Lease to run out.
    cluster.api.delete(object_path("coordination.k8s.io/v1", "leases", install.scheduler, install.namespace))


def bind_half_of_a_gang(cluster, link):
    """Two Bindings of `train` land and two are parked. Then pods that outrank it want every card."""
    link.bindings_to_pass, link.bindings_to_park, link.seconds_before_cut = 2, 2, 60
    cluster.create_all(gang("train", [CARD_MIB] * 4))
    wait_for(lambda: len(link.parked) == len(cluster.placed()) == 2, "half of the gang to be bound")
    cluster.create_all(gpu_pod(f"rival-{n}", CARD_MIB, priorityClassName="first") for n in range(CARDS))
    assert partial_gangs(cluster.pods()) == ["train"]


def placed_names(cluster):
    return {pod["metadata"]["name"] for pod in cluster.placed()}


def test_the_audit_finds_the_deadlock_of_gangs_that_gpuslice_is_not_told_of(begin):
    cluster, _ = begin()
    with Storm(cluster, SEED) as storm:
        for pod in contenders(declared=False)[:CARDS]:
            cluster.create(pod)
        storm.wait_for_first_placements()
        cluster.create_all(contenders(declared=False)[CARDS:])

        assert unsettled(cluster.pods()) == ["a is partial", "b is partial"]
        wait_for(lambda: storm.witness.gangs.early == {"a", "b"}, "the witness to object")


def test_bindings_lose_their_replies_or_arrive_late(begin):
    cluster, link = begin()
    with Storm(cluster, SEED) as storm:
        link.replies_to_lose, link.bindings_to_park, link.seconds_before_cut = 6, 6, 0
        storm.burst()
        storm.settle()
        assert (link.replies_to_lose, len(link.parked)) == (0, 6)
        in_doubt = [cluster.pod(path.split("/")[-2]) for path, _, _ in link.parked]
        assert all(names.NUDGE in pod["metadata"].get("annotations", {}) for pod in in_doubt)
        # Their room has long been given to others.
        assert set(link.deliver_parked().values()) == {409}
        link.replies_to_lose = 3
        storm.churn()
        storm.settle()
        # Only members of gangs are struck, while other pods wait for their room.
        link.prefix, link.replies_to_lose, link.bindings_to_park = "g", 2, 2
        for _ in range(10):
            storm.burst(10)
            storm.churn(16)
            storm.settle()
            if not link.replies_to_lose:
                break
        assert (link.replies_to_lose, len(link.parked)) == (0, 2)
        assert set(link.deliver_parked().values()) <= {404, 409}
        storm.finish()


def test_a_gang_keeps_the_room_of_its_lost_bindings_from_pods_that_outrank_it(begin):
    cluster, link = begin()
    with Storm(cluster, SEED) as storm:
        bind_half_of_a_gang(cluster, link)
        wait_for(lambda: len(cluster.placed()) == 4, "the rivals to take the two spare cards")
        # The second tries are lost too.
        link.prefix, link.bindings_to_park, link.seconds_before_cut = "train", 2, 0
        link.cut_parked()
        storm.settle()
        assert placed_names(cluster) > {f"train-{n}" for n in range(4)}
        assert set(link.deliver_parked().values()) == {409}


def test_the_watch_goes_blind_and_expires(begin):
    cluster, link = begin()
    with Storm(cluster, SEED) as storm:
        storm.burst(10)
        storm.settle()
        link.blind = True
        storm.burst()
        storm.churn()
        storm.churn()
        link.expire_watch()
        storm.settle()
        assert link.watches_expired == 1
        storm.finish()


def test_the_api_server_restarts(begin):
    cluster, _ = begin()
    with Storm(cluster, SEED) as storm:
        storm.burst(45)
        storm.wait_for_first_placements()
        storm.churn()
        cluster.plane.restart_api_server()
        storm.churn()
        cluster.sandbox.wait_until_ready()
        storm.burst(10)
        storm.finish()


def test_serve_is_killed_with_bindings_in_flight(begin):
    cluster, link = begin()
    (replica,) = cluster.sandbox.replicas
    with Storm(cluster, SEED) as storm:
        link.bindings_to_park, link.seconds_before_cut = 4, 60
        storm.burst(45)
        storm.wait_for_first_placements()
        replica.serve.kill()
        storm.churn()
        replica.serve.start()
        storm.settle()
        assert set(link.deliver_parked().values()) <= {404, 409}
        storm.finish()


def test_the_leader_freezes_with_a_binding_in_flight_and_resumes(begin):
    cluster, link = begin(replicas=2)
    frozen = cluster.sandbox.leader()
    with Storm(cluster, SEED) as storm:
        start_duel(cluster, link)
        cluster.wait_unschedulable("rival")
        storm.burst(45)
        frozen.freeze()
        storm.churn()
        assert cluster.wait_placed("rival").node == "duel"
        # `slow` is still unbound, so only the new leader's nudge stands between this Binding and the rival's card.
        assert link.deliver_parked() == {"slow": 409}
        storm.churn()
        frozen.resume()
        storm.churn()
        storm.settle()
        assert metric(frozen, "gpuslice_leader") == 0
        assert "nodeName" not in cluster.pod("slow")["spec"]
        storm.finish()


def test_the_leader_is_stopped_in_mid_burst_and_no_admission_call_fails(begin):
    cluster, _ = begin(replicas=2)
    leaving = cluster.sandbox.leader()
    with Storm(cluster, SEED) as storm, ThreadPoolExecutor() as background:
        storm.burst()
        stopped = background.submit(leaving.stop)
        for _ in range(100):
            storm.burst(2)
            storm.churn(2)
            if stopped.done():
                break
        stopped.result()
        assert "draining" in leaving.serve.log_tail(10_000)
        storm.finish()
        assert cluster.sandbox.leader() is not leaving


def test_the_leader_is_killed_between_two_bindings_of_a_gang_and_the_next_completes_it(begin):
    cluster, link = begin(replicas=2)
    with Storm(cluster, SEED) as storm:
        bind_half_of_a_gang(cluster, link)
        kill_leader(cluster)
        storm.settle()
        assert placed_names(cluster) > {f"train-{n}" for n in range(4)}
        assert set(link.deliver_parked().values()) == {409}
        storm.finish()


def test_the_leader_is_killed_in_mid_move_and_the_next_finishes_the_plan(begin):
    cluster, link = begin(replicas=2)
    web = moves.deploy(cluster, "web", CARDS, 6144)
    moves.limit_disruptions(cluster, "web", 1)
    leaving, hosts = ([pod for pod in web if pod["spec"]["nodeName"] == node] for node in ("n0", "n1"))
    on_n1 = {"nodeSelector": {"kubernetes.io/hostname": "n1"}, "priorityClassName": "first"}
    link.prefix, link.bindings_to_park, link.seconds_before_cut = "web", 1, 60
    with Storm(cluster, SEED) as storm, moves.stored(cluster, moves.emptying(*map(moves.onto, leaving, hosts))):
        # The first pod has gone, its replacement has no node, and pods ahead of it in the queue want both bookings.
        wait_for(lambda: link.parked and len(cluster.placed()) == CARDS - 1, "the first move to be half made")
        cluster.create_all(gpu_pod(f"rival-{n}", 10240, **on_n1) for n in range(2))
        cluster.wait_unschedulable("rival-1")
        kill_leader(cluster)
        ended = moves.wait_over(cluster)

        assert storm.witness.fewest_available == CARDS - 1
        assert (ended.outcome, ended.reason) == ("done", "")
        replacements = [cluster.pod(move.replacement.name) for move in ended.moves]
        assert list(map(moves.card_of, replacements)) == list(map(moves.card_of, hosts))
        assert set(link.deliver_parked().values()) == {409}
        assert len(moves.ready(cluster, "web")) == CARDS
        # No room has leaked: every MiB that the pods leave can be had.
        cluster.create_all(gpu_pod(f"whole-{n}", CARD_MIB) for n in range(2))
        cluster.create_all(gpu_pod(f"gap-{n}", 4096, **on_n1) for n in range(2))
        wait_for(lambda: len(cluster.placed()) == CARDS + 4, "the free room to be taken")
        storm.settle()


def test_a_gang_that_the_next_leader_cannot_complete_is_evicted(begin):
    cluster, link = begin(replicas=2, settings=IMPATIENT)
    with Storm(cluster, SEED) as storm:
        bind_half_of_a_gang(cluster, link)
        landed, refused = sorted(name for name in placed_names(cluster) if "train" in name), link.parked[0][0]
        with refusing_bindings(cluster, refused.split("/")[-2], dry_runs_too=False):
            kill_leader(cluster)
            storm.settle()
        assert set(storm.evicted()) >= set(landed)
        assert set(link.deliver_parked().values()) <= {404, 409}
        assert placed_names(cluster) == {f"rival-{n}" for n in range(CARDS)}


@pytest.mark.parametrize("dry_runs_too", [True, False], ids=["so is its trial", "but not its trial"])
def test_one_members_binding_is_refused_for_good(begin, dry_runs_too):
    cluster, _ = begin(settings=IMPATIENT)
    with Storm(cluster, SEED) as storm, refusing_bindings(cluster, "train-2", dry_runs_too=dry_runs_too) as denied:
        cluster.create_all(gang("train", [CARD_MIB] * 4))
        wait_for(lambda: denied, "a Binding to be refused")
        cluster.create_all(gang("next", [CARD_MIB] * CARDS))
        storm.settle()
        assert placed_names(cluster) == {f"next-{n}" for n in range(CARDS)}
        assert storm.evicted() == ([] if dry_runs_too else ["train-0", "train-1", "train-3"])
