"""Gangs as victims and as preemptors, behind the real kube-scheduler."""

from functools import partial

import pytest

from gpuslice.core import names
from gpuslice.kube.errors import NotFound, Unavailable
from gpuslice.kube.evictions import request_eviction
from gpuslice.kube.paths import object_path, pod_path
from gpuslice.sandbox.nodes import Node, simulated_cards
from tests.allocator.preemption.test_on_cluster import MEMORY, event, install, let_the_ledger_catch_up, survivors
from tests.cluster import gpu_pod, wait_for
from tests.faults.proxy import FaultyLink
from tests.faults.webhook import mutating_webhook, rules

CARD = 16384
NODES = [Node(name, simulated_cards(name, [CARD]), cpu="8") for name in ("gpu-1", "gpu-2")]
TRAIN = {"train-0", "train-1", "train-2"}


@pytest.fixture
def cluster(use_cluster):
    return install(use_cluster, nodes=NODES)


def create_gang(cluster, name, priority, *limits):
    annotations = {names.GANG: name, names.GANG_SIZE: str(len(limits))}
    more = {"annotations": annotations, "labels": {"job": name}, "priorityClassName": priority}
    cluster.create_all(gpu_pod(f"{name}-{n}", each, **more) for n, each in enumerate(limits))


def train(cluster, cpu=0):
    """Two workers, which fill the cards, and a launcher."""
    create_gang(cluster, "train", "low", *[{MEMORY: CARD, "cpu": cpu}] * 2, {})
    for name in TRAIN:
        cluster.wait_running(name)


def keep_one(cluster, members):
    """Returns the path of a budget under which any member of `train` may go, but not all of them."""
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"job": "train"}}}
    cluster.create({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "b"}, "spec": spec})
    budget = object_path("policy/v1", "poddisruptionbudgets", "b", "default")
    wait_for(lambda: cluster.api.get(budget)["status"]["disruptionsAllowed"] == members - 1, "the budget to be counted")
    return budget


def test_a_gang_stays_or_goes_whole_when_kube_scheduler_wants_one_member(cluster):
    train(cluster, cpu=7)
    budget = keep_one(cluster, len(TRAIN))
    urgent = {"priorityClassName": "high", "schedulerName": "gpuslice"}
    cluster.create(gpu_pod("no-gpu", {"cpu": 4}, **urgent))
    cluster.create(gpu_pod("gpu", CARD, **urgent))
    assert "cannot be evicted whole" in event(cluster, "no-gpu", "PreemptionBlocked")
    assert "PodDisruptionBudget" in event(cluster, "gpu", "PreemptionBlocked")
    assert survivors(cluster) == TRAIN | {"no-gpu", "gpu"}

    cluster.delete("no-gpu")
    cluster.delete("gpu")
    cluster.api.delete(budget)
    cluster.plane.nodes.act(finish_deletions=False)
    cluster.create(gpu_pod("next", {"cpu": 4}, **urgent))
    cluster.wait_pod("next", lambda pod: pod["status"].get("nominatedNodeName"), "be nominated")
    assert survivors(cluster) == {"next"}
    assert "for pod next, of priority 30, as a member of gang 'train'" in event(cluster, "train-2", "Preempted")
    cluster.plane.nodes.act()
    cluster.wait_placed("next")


def test_a_budget_counts_members_that_the_watch_has_yet_to_show_running(use_cluster):
    with FaultyLink(use_cluster(replicas=0).plane) as link:
        cluster = install(partial(use_cluster, api_url=link.url), nodes=NODES)
        cluster.plane.nodes.act(start_pods=False)
        create_gang(cluster, "train", "low", *[{MEMORY: CARD - 1, "cpu": 7}] * 2)
        wait_for(lambda: len(cluster.placed()) == 2, "the gang to be placed")
        let_the_ledger_catch_up(cluster)
        link.blind = True
        cluster.plane.nodes.act()
        keep_one(cluster, 2)

        # We find the victims for the first, and kube-scheduler proposes them for the second.
        for name, wanted in (("gpu", CARD), ("no-gpu", {"cpu": 4})):
            cluster.create(gpu_pod(name, wanted, priorityClassName="high", schedulerName="gpuslice"))
            event(cluster, name, "PreemptionBlocked")

        assert survivors(cluster) == {"train-0", "train-1", "gpu", "no-gpu"}


def test_the_next_leader_finishes_an_eviction_that_stopped_half_way(cluster):
    def refusal(eviction):
        name, is_dry = eviction["metadata"]["name"], eviction["deleteOptions"].get("dryRun")
        fails = name == "probe" or (not is_dry and name in refused and bool(passed))
        passed.extend([name] * (not fails and not is_dry))
        return [{"op": "add", "path": "/no/such/field", "value": 1}] * fails

    def has_effect():
        try:
            cluster.plane.background.call(request_eviction(cluster.api.kube, "default", "probe", {"dryRun": ["All"]}))
        except (NotFound, Unavailable) as error:
            return isinstance(error, Unavailable)

    train(cluster)
    refused, passed = set(TRAIN), []
    with mutating_webhook(cluster, refusal, rules=rules("CREATE", "pods/eviction")):
        wait_for(has_effect, "the webhook to take effect")
        cluster.create(gpu_pod("urgent", CARD, priorityClassName="high"))
        event(cluster, "urgent", "Preempting")
        cluster.delete("urgent")
        replica = cluster.sandbox.leader()
        replica.serve.kill()
        assert len(survivors(cluster)) == 2
        refused.clear()
        replica.serve.start()
        wait_for(lambda: not survivors(cluster), "the rest of the gang to be evicted")
        replica.wait_until_ready()


@pytest.mark.parametrize("cpu", [0, 7], ids=["short of cards", "short of CPU too"])
def test_a_gang_evicts_another_only_once_all_of_it_fits_and_keeps_the_room(cluster, cpu):
    train(cluster, cpu)
    cluster.plane.nodes.act(finish_deletions=False)
    create_gang(cluster, "too-large", "high", *[{MEMORY: CARD, "cpu": cpu}] * 3)
    cluster.wait_unschedulable("too-large-2")
    create_gang(cluster, "urgent", "middle", *[{MEMORY: CARD, "cpu": cpu}] * 2)
    assert "Evicted 3 pods of lower priority from 2 nodes" in event(cluster, "urgent-0", "Preempting")
    assert all("for pod urgent-0" in event(cluster, name, "Preempted") for name in TRAIN)

    # One card comes free before the other, and is not given away.
    cluster.api.delete(pod_path("default", "train-0"), {"gracePeriodSeconds": 0})
    cluster.create(gpu_pod("opportunist", 1000, priorityClassName="low"))
    cluster.wait_unschedulable("opportunist")
    cluster.plane.nodes.act()
    for name in ("urgent-0", "urgent-1"):
        cluster.wait_placed(name)
    assert len(cluster.placed(selector="job!=train")) == 2
    cluster.assert_not_overbooked()
