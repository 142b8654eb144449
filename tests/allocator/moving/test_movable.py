from datetime import UTC, datetime

import pytest

from allocator.moving.movable import SAFE_TO_EVICT, SAFE_VOLUMES, replacement_key
from allocator.preemption.budgets import Budget
from allocator.state.info import DO_NOT_DISRUPT, REQUIRED, unbound_pod_info
from allocator.state.predicates import PREFERRED
from gpuslice.core import names
from gpuslice.core.settings.install import Settings
from tests.allocator.moving.replicas import NOW, moved, owned, planner_of, replica
from tests.builders import PERCENT, ledger_of, node, pod, tenant

HOUR_AGO = datetime.fromtimestamp(NOW - 3600, UTC).isoformat()
HOST_PATH = [{"name": "data", "hostPath": {"path": "/data"}}]
TERM = {"topologyKey": "zone", "labelSelector": {}}


def running(metadata=None, status=None, **more):
    made = replica("r", "a-0", 1, **more)
    made["metadata"] |= {"creationTimestamp": HOUR_AGO, **(metadata or {})}
    made["status"] |= {"startTime": HOUR_AGO, **(status or {})}
    return made


def why_stays(pod, *others, annotations=None, **options):
    ledger = ledger_of(node("a", 10, annotations=annotations), pod, *others)
    return planner_of(pod, *others, ledger=ledger, **options).movable.why_stays(ledger.bound["uid-r"])


@pytest.mark.parametrize(
    ("pod", "reason"),
    [
        (tenant("r", "a-0", 1), "has no controller"),
        (owned(running(), "DaemonSet"), "DaemonSet"),
        (owned(running(), "Job", api_version="batch/v1"), "Job"),
        (owned(running(), "StatefulSet", api_version="example.com/v1"), "may not replace it"),
        (running({"deletionTimestamp": HOUR_AGO}), "terminating"),
        (running(status={"conditions": [{"type": "Ready", "status": "False"}]}), "not Ready"),
        (running(annotations={names.GANG: "train", names.GANG_SIZE: "2"}), "gang"),
        (running(annotations={SAFE_TO_EVICT: "false"}), SAFE_TO_EVICT),
        (running(annotations={DO_NOT_DISRUPT: "true"}), DO_NOT_DISRUPT),
        (running(annotations={DO_NOT_DISRUPT: "1h0.5m"}), DO_NOT_DISRUPT),
        (running(status={"startTime": None}, annotations={DO_NOT_DISRUPT: "1s"}), DO_NOT_DISRUPT),
        (running(schedulerName="other"), "another scheduler"),
        (running(volumes=HOST_PATH), "hostPath volume data"),
        (running(volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "c"}}]), "volume data, which"),
        (running(affinity={"podAntiAffinity": {REQUIRED: [TERM]}}), "pod affinity"),
        (running(topologySpreadConstraints=[{"whenUnsatisfiable": "DoNotSchedule"}]), "topology spread"),
        (running(volumes=[{"hostPath": {}}]), "cannot be judged"),
    ],
)
def test_what_keeps_a_pod_in_place(pod, reason):
    assert reason in why_stays(pod)


@pytest.mark.parametrize(
    "pod",
    [
        owned(running(), "StatefulSet"),
        owned(running(), "ReplicationController", api_version="v1"),
        *(running(annotations={DO_NOT_DISRUPT: value}) for value in ("false", "59m", "-2h", "2d", "9" * 5000 + "h")),
        running(annotations={names.POLICY: "spread"}),
        running(affinity={"podAntiAffinity": {PREFERRED: [{"weight": 1, "podAffinityTerm": TERM}]}}),
        running(topologySpreadConstraints=[{"whenUnsatisfiable": "ScheduleAnyway"}]),
        running(volumes=[{"name": "scratch", "emptyDir": {}}]),
        running(volumes=HOST_PATH, annotations={SAFE_VOLUMES: "logs,data"}),
        running(volumes=HOST_PATH, annotations={SAFE_TO_EVICT: "true"}),
    ],
)
def test_what_does_not(pod):
    assert why_stays(pod) == ""


@pytest.mark.parametrize("mark", [DO_NOT_DISRUPT, "cluster-autoscaler.kubernetes.io/scale-down-disabled"])
def test_a_marked_node_keeps_its_pods(mark):
    assert mark in why_stays(running(), annotations={mark: "true"})
    assert why_stays(running(), annotations={mark: "false"}) == ""


def test_a_statefulsets_pod_stays_while_one_before_it_is_not_ready():
    """The controller would not create its replacement until then."""

    def member(made, ordinal):
        made["metadata"]["name"] = f"web-{ordinal}"
        return owned(made, "StatefulSet")

    second, ailing = member(running(), 2), pod("other", 1)
    assert why_stays(second, member(ailing, 1)) == ""
    for ordinal, reason in ((1, "comes after web-1, which is not Ready, so"), (10, "")):
        member(ailing, ordinal)["status"] = {"phase": "Pending"}
        assert why_stays(second, ailing).partition(" its")[0] == reason


def test_a_rollout_keeps_its_pods():
    def of_revision(pod, deployment, revision):
        pod["metadata"]["labels"] = {"pod-template-hash": revision}
        return owned(pod, name=f"{deployment}-{revision}")

    old = of_revision(running(), "web", "old")
    assert "rolled out" in why_stays(old, of_revision(pod("new", 1), "web", "new"))
    assert why_stays(old, of_revision(pod("new", 1), "db", "new")) == ""
    stateful = owned(running(labels={"controller-revision-hash": "1"}), "StatefulSet")
    assert "rolled out" in why_stays(stateful, revisions={"uid-web": "2"})
    assert why_stays(stateful, revisions={"uid-web": "1"}) == ""


def test_a_budget_of_one_allows_every_move_in_turn_and_none_or_two_budgets_allow_none():
    one, other = Budget("default", {}, 1, name="one"), Budget("default", {}, 5, name="other")
    objects = node("a", 10), node("b", 10), *(replica(name, "a-0", 1) for name in "xyz")
    assert len(moved(planner_of(*objects, budgets=[one]).empty_node("a", onto_empty=True))) == 3
    assert "budget spent" in why_stays(running(), budgets=[Budget("default", {}, 0, name="spent")])
    assert "several disruption budgets" in why_stays(running(), budgets=[one, other])
    assert why_stays(running(), budgets=[Budget("elsewhere", {}, 0)]) == ""


def test_a_replacement_has_the_key_of_the_pod_that_it_replaces():
    def key(name, percent=50, charge="8Gi", **owner):
        made = owned(pod(name, {PERCENT: percent, names.TOTAL_MEMORY: charge}), **owner)
        return replacement_key(made, unbound_pod_info(made, Settings())[0].demand.request)

    assert key("a") == key("b") == key("a", charge="40Gi")
    assert key("a", kind="StatefulSet") == key("a", kind="StatefulSet") != key("b", kind="StatefulSet")
    assert key("a") != key("a", percent=51)
    assert key("a").startswith("uid-web/")


@pytest.mark.parametrize(("used", "stays"), [("2", False), ("2100m", True)])
def test_a_pod_stays_where_an_exceeded_quota_would_refuse_its_replacement(used, stays):
    ledger = ledger_of(node("a", 10), made := running())
    metadata = {"uid": "q", "namespace": "default", "name": "team"}
    ledger.observe_quota({"metadata": metadata, "spec": {"hard": {"cpu": "2"}}, "status": {"used": {"cpu": used}}})
    reason = planner_of(made, ledger=ledger).movable.why_stays(ledger.bound["uid-r"])
    assert reason == ("is under ResourceQuota team, whose cpu is exceeded, so may not be replaced" if stays else "")
