"""`explain` and `doctor` on what Kueue holds. No Kueue runs: the Workloads have conditions that a real one wrote."""

import pytest

from gpuslice.cli.explain.kueue import _explanation
from gpuslice.core.kueue import API, QUEUE_LABEL, why_held
from tests.cli.support import run_json
from tests.cluster import gpu_pod, wait_for
from tests.webhook.objects import definition_of, manifest

QUEUED = {QUEUE_LABEL: "research"}
NO_FLAVOR = "couldn't assign flavors to pod set main: "
OVER_QUOTA = (
    f"{NO_FLAVOR}insufficient unused quota for gpuslice.io/total-memory in flavor any-card, 4294967296 more needed"
)
NO_RECIPE = f"{NO_FLAVOR}resource gpuslice.io/slot unavailable in ClusterQueue"
NO_NODE = NO_FLAVOR + 'topology "t" doesn\'t allow to fit any of 1 pod(s). Total nodes: 1; excluded: resource "{}": 1'
PERCENTAGE = f"{NO_FLAVOR}resource nvidia.com/gpumem-percentage unavailable in ClusterQueue"


def status(**conditions):
    """Each condition is true, or else false with this message."""
    return {
        "conditions": [
            {"type": kind, "status": str(said is True), "message": kind if said is True else said}
            for kind, said in conditions.items()
        ]
    }


def workload_of(owner, message):
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {k: owner["metadata"][k] for k in ("name", "uid")}
    name = f"of-{reference['name']}"
    made = manifest(API, "Workload", {"queueName": "research"}, name, namespace="default", ownerReferences=[reference])
    return made | {"status": status(QuotaReserved=message, Admitted="The workload has no reservation")}


@pytest.mark.parametrize(
    ("conditions", "reasons"),
    [
        ({}, []),
        ({"QuotaReserved": "full", "Admitted": "no reservation"}, ["full"]),
        ({"QuotaReserved": True, "Admitted": "a check is pending"}, ["a check is pending"]),
        ({"QuotaReserved": "full", "Evicted": True}, ["Evicted", "full"]),
        ({"QuotaReserved": True, "Admitted": True, "Evicted": "Previously: preempted"}, None),
        ({"QuotaReserved": "full", "Finished": True}, None),
    ],
)
def test_a_workload_is_held_until_it_is_admitted_or_ends(conditions, reasons):
    assert why_held({"status": status(**conditions)}) == reasons


@pytest.mark.parametrize(
    ("message", "fix"),
    [
        (OVER_QUOTA, "Wait for the queue"),
        ("current podset request (4503599627370496) > maximum capacity (25769803776)", "Run `gpuslice check`"),
        (PERCENTAGE, "Run `gpuslice check`"),
        (NO_NODE.format("nvidia.com/gpumem"), "Use a queue whose flavor has no topologyName"),
        (NO_NODE.format("gpuslice.io/total-memory"), "Use a queue whose flavor has no topologyName"),
        (NO_NODE.format("cpu"), "Wait for the queue"),
    ],
)
def test_explain_says_to_wait_only_where_that_can_help(message, fix):
    assert _explanation("default", "research", {"status": status(QuotaReserved=message)}).fixes[0].startswith(fix)


def test_both_commands_name_kueue_and_quote_it_where_they_can(installed, changes):
    kubeconfig = installed.plane.kubeconfig
    template = {"spec": {**gpu_pod("p", 1024)["spec"], "restartPolicy": "Never"}}
    spec = {"suspend": True, "template": template}
    job = changes.create(manifest("batch/v1", "Job", spec, "tune", namespace="default", labels=QUEUED))
    held = {"tune": (job, OVER_QUOTA)}
    if int(installed.api.get("/version")["minor"]) >= 27:
        gates = [{"name": "kueue.x-k8s.io/admission"}]
        held["embed"] = installed.create(gpu_pod("embed", 1024, labels=QUEUED, schedulingGates=gates)), PERCENTAGE

    def warnings():
        return [each for each in run_json(kubeconfig, "doctor")["findings"] if each["code"] == "kueue-resources"]

    for name in held:
        report = run_json(kubeconfig, "explain", name, "-n", "default")
        assert (report["state"], report["summary"]) == (
            "waiting",
            "waits for Kueue to admit it to the queue 'research'",
        )

    waiting = [each["reason"] for each in run_json(kubeconfig, "status")["waiting"] if each["name"] == "embed"]
    assert waiting == [report["summary"]] * ("embed" in held)

    changes.create(definition_of(workload_of(job, "")))
    wait_for(lambda: "'Workload'" in str(installed.api.find(f"/apis/{API}")), "the kind Workload")
    for name, (owner, message) in held.items():
        changes.create(workload_of(owner, message))
        assert run_json(kubeconfig, "explain", name, "-n", "default")["details"] == [f"Kueue says: {message}"]
    assert warnings() == []

    unconfigured = workload_of(job, NO_RECIPE)
    unconfigured["metadata"]["name"] = "unconfigured"
    changes.create(unconfigured)
    (warning,) = warnings()
    assert "1 Workload (default/unconfigured)" in warning["problem"]
    assert "gpuslice.io/slot" in warning["problem"]
