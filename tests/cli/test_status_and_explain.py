import json
from dataclasses import replace

import pytest

from gpuslice.cli.explain.workloads import pod_of_workload, standing_refusal
from gpuslice.core import names
from gpuslice.core.errors import GpusliceError
from gpuslice.core.inventory import SkippedCard
from gpuslice.kube.paths import node_path, pod_path
from gpuslice.sandbox.nodes import simulated_cards
from tests.cli.support import gpu_node, hooks_path, run, run_json
from tests.cluster import gpu_pod, wait_for
from tests.faults.webhook import dead_webhook

HOSTILE = "[/bold][red]\x1b]0;owned\x07\x1b[2J\u202e\nforged :warning:"


def fill(cluster, **limits):
    for name, limit in limits.items():
        cluster.create(gpu_pod(name, limit, nodeSelector={"kubernetes.io/hostname": "gpu-1"}))
        cluster.wait_running(name)


def waiting(cluster, name, limits, **more):
    cluster.create(gpu_pod(name, limits, **more))
    cluster.wait_unschedulable(name)
    return explained(cluster, name)


def explained(cluster, *arguments):
    return run_json(cluster.kubeconfig, "explain", *arguments)


def deploy(cluster, name, **more):
    template = {"metadata": {"labels": {"app": name}}, "spec": gpu_pod(name, 4096, **more)["spec"]}
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
    return cluster.create({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec})


def refusals(cluster):
    return cluster.api.list_all("/api/v1/namespaces/default/events", {"fieldSelector": "reason=FailedCreate"})


def without_webhook(changes, pod):
    for kind in ("mutating", "validating"):
        changes.delete(hooks_path(kind))

    def unchanged():
        try:
            return changes.cluster.create(pod, dry_run=True)["spec"]["schedulerName"] == "default-scheduler"
        except GpusliceError:
            return False

    wait_for(unchanged, "the API server to forget the hooks")
    changes.cluster.create(pod)
    changes.undo.close()
    changes.cluster.sandbox.wait_until_ready()


def test_status_shows_each_card_with_its_tenants_and_who_waits(changes):
    cluster = changes.cluster
    fill(cluster, a={"nvidia.com/gpumem": 12288, "nvidia.com/gpucores": 30}, b=10240)
    cluster.create(gpu_pod("plain", nodeSelector={"no": "such-node"}))
    waiting(cluster, "c", 8192)
    held = cluster.wait_placed("a").containers["main"][0].uuid

    report = run_json(cluster.kubeconfig, "status")
    (node,) = report["nodes"]
    card = next(card for card in node["cards"] if card["uuid"] == held)
    assert (card["memoryMiB"], card["grantedMiB"], card["grantedCores"]) == (16384, 12288, 30)
    assert [(t["name"], t["memoryMiB"], t["cores"]) for t in card["tenants"]] == [("a", 12288, 30)]
    reason = "needs 8192 MiB, most free on one card is 6144 MiB"
    assert [(pod["name"], pod["reason"]) for pod in report["waiting"]] == [("c", reason)]

    text = run(cluster.kubeconfig, "status").stdout
    assert f"{'█' * 15}{'░' * 5}  12288/16384 MiB   30/100 cores" in text
    assert "default/a  12288 MiB, 30 cores" in text and reason in text
    assert text.endswith("2 cards on 1 node, 22528 of 32768 MiB granted (69%), 1 pod waiting.\n")

    narrowed = run_json(cluster.kubeconfig, "status", "-n", "kube-system")
    assert not narrowed["waiting"]
    assert sorted((c["grantedMiB"], c["tenants"]) for c in narrowed["nodes"][0]["cards"]) == [(10240, []), (12288, [])]


def test_status_says_why_a_card_or_node_takes_no_pod(changes):
    first, second = simulated_cards("sick", [16384] * 2)
    inventory = {
        "cards": (replace(first, healthy=False, reason="Xid 79"), second),
        "skipped": (SkippedCard("GPU-m", 2, "A100", "MIG is enabled"),),
    }
    changes.add_nodes(
        gpu_node("sick", inventory=inventory, annotations={names.CORDONED_GPUS: "1"}),
        gpu_node("garbled", annotations={names.INVENTORY: "{"}),
    )
    text = run(changes.cluster.kubeconfig, "status").stdout
    for words in ("unhealthy: Xid 79", "cordoned:", "not offered: MIG is enabled", "inventory is unreadable"):
        assert words in text


def test_text_from_the_cluster_stays_text_on_a_terminal(changes):
    cluster = changes.cluster
    card = replace(simulated_cards("odd", [16384], HOSTILE)[0], healthy=False, reason=HOSTILE)
    changes.add_nodes(gpu_node("odd", inventory={"cards": (card,), "warnings": (HOSTILE,)}))
    fill(cluster, odd=1024)
    cluster.api.patch(pod_path("default", "odd") + "/status", {"status": {"phase": "Failed", "reason": HOSTILE}})
    for command in (["status"], ["doctor"], ["explain", "odd"]):
        for output in ("text", "json"):
            text = run(cluster.kubeconfig, *command, "-o", output, env={"FORCE_COLOR": "1", "TERM": "xterm"}).stdout
            assert "[/bold][red]" in text and ":warning:" in text
            assert not any(raw in text for raw in ("\x1b]", "\x07", "\x1b[2J", "\u202e", "\nforged"))


def test_explain_goes_node_by_node_and_its_fix_works(changes):
    cluster = changes.cluster
    fill(cluster, a=12288, b=10240)
    changes.add_nodes(
        gpu_node("tainted", taints=[{"key": "team", "value": "ml", "effect": "NoSchedule"}]),
        gpu_node("cordoned"),
        gpu_node("no-cpu", cpu="1"),
        gpu_node("stopping", inventory={"draining": True}),
    )
    cluster.api.patch(node_path("cordoned"), {"spec": {"unschedulable": True}})
    report = waiting(cluster, "c", {"nvidia.com/gpumem": 8192, "cpu": 2})
    assert {node["name"]: node["reason"] for node in report["nodes"]} == {
        "gpu-1": "needs 8192 MiB, most free on one card is 6144 MiB",
        "tainted": "has the taint team:NoSchedule, which is not tolerated; it has room",
        "cordoned": "is cordoned; it has room",
        "no-cpu": "has GPU room, but the pod needs 2000m of CPU and 1000m is free",
        "stopping": "the device plugin is stopped or stopping",
    }
    fixes = "\n".join(report["fixes"])
    for words in ("{key: team, operator: Exists, effect: NoSchedule}", "uncordon", "Request less CPU", "doctor"):
        assert words in fixes
    assert report["fixes"][0].startswith("Write at most 6144 in spec.containers[0].resources.limits[nvidia.com/gpumem]")
    cluster.create(gpu_pod("smaller", {"nvidia.com/gpumem": 6144, "cpu": 2}))
    assert cluster.wait_placed("smaller").node == "gpu-1"
    assert "What would fix it" in run(cluster.kubeconfig, "explain", "pod/c").stdout


def test_an_absurd_quantity_in_one_pod_breaks_no_command(changes):
    limits = {"nvidia.com/gpumem": 1024, "cpu": "1e2000", "memory": "1e2000"}
    report = waiting(changes.cluster, "absurd", limits, nodeSelector={"no": "such-node"})
    assert report["state"] == "waiting" and report["fixes"]
    assert [pod["name"] for pod in run_json(changes.cluster.kubeconfig, "status")["waiting"]] == ["absurd"]
    assert run(changes.cluster.kubeconfig, "doctor").exit_code == 0


def test_explain_defers_to_kube_scheduler_where_a_card_has_room(changes):
    apart = {"labelSelector": {"matchLabels": {"app": "absent"}}, "topologyKey": "kubernetes.io/hostname"}
    affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    report = waiting(changes.cluster, "picky", 1024, affinity=affinity)
    assert "although a card has room" in report["summary"]
    assert "didn't match pod affinity" in report["details"][0] and "pod affinity" in report["fixes"][0]
    assert len(report["details"]) == 1


def test_explain_says_that_room_may_be_held_for_a_preemptor(changes):
    cluster = changes.cluster
    urgent = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "explained"}}
    changes.create({**urgent, "value": 10})
    fill(cluster, first=9000, second=16000)
    cluster.plane.nodes.act(finish_deletions=False)
    changes.undo.callback(cluster.plane.nodes.act)
    beside_first = {"gpuslice.io/use-uuids": cluster.wait_placed("first").containers["main"][0].uuid}
    cluster.create(gpu_pod("urgent", 16000, priorityClassName="explained", annotations=beside_first))
    wait_for(lambda: "deletionTimestamp" in cluster.pod("first")["metadata"], "the eviction")
    report = waiting(cluster, "next", 7000)
    assert "although a card has room" in report["summary"]
    assert "terminating on gpu-1" in report["details"][-1] and "held for their preemptor" in report["details"][-1]


def test_explain_knows_a_pod_that_could_never_fit(changes):
    changes.add_nodes(gpu_node("large", [81920], taints=[{"key": "closed", "effect": "NoSchedule"}]))
    wait_for(
        lambda: (
            "denied"
            not in changes.cluster.kubectl(
                "create", "--dry-run=server", "-f-", stdin=gpu_pod("x", 40000), check=False
            ).stderr
        ),
        "serve to see the node",
    )
    waiting(changes.cluster, "huge", 40000)
    changes.undo.close()
    report = explained(changes.cluster, "huge")
    assert "even if it were empty" in report["summary"] and "write at most 16384" in report["fixes"][0]


def test_explain_a_pod_that_missed_the_webhook(changes):
    without_webhook(changes, gpu_pod("missed", 1024))
    report = explained(changes.cluster, "missed")
    assert report["summary"] == "never reached gpuslice: its scheduler is default-scheduler"
    assert "create it again" in report["fixes"][0]
    assert "never reached gpuslice" in run_json(changes.cluster.kubeconfig, "status")["waiting"][0]["reason"]


def test_explain_a_pod_whose_request_is_not_ours(changes):
    cluster = changes.cluster
    assert "wholeGpuPods: claim" in waiting(cluster, "whole", {"nvidia.com/gpu": 1})["fixes"][0]
    assert "not a matter for gpuslice" in waiting(cluster, "plain", None, nodeSelector={"no": "node"})["summary"]
    without_webhook(changes, gpu_pod("misspelt", {"nvidia.com/gpu-mem": 1024}))
    assert "write nvidia.com/gpumem" in explained(cluster, "misspelt")["fixes"][0]


def test_explain_a_pod_that_its_controller_could_not_create(changes):
    cluster = changes.cluster
    quota = {"hard": {f"requests.{names.TOTAL_MEMORY}": "1Gi"}}
    cluster.create({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "cap"}, "spec": quota})
    template = {"metadata": {"labels": {"app": "web"}}, "spec": gpu_pod("web", 4096)["spec"]}
    spec = {"selector": {"matchLabels": {"app": "web"}}, "template": template}
    wait_for(lambda: cluster.api.get("/api/v1/namespaces/default/resourcequotas/cap")["status"], "the quota")
    cluster.create({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "web"}, "spec": spec})
    wait_for(lambda: any("exceeded quota" in event["message"] for event in cluster.events("web")), "the refusal")
    report = explained(cluster, "web-0")
    assert report["summary"] == "does not exist: StatefulSet web could not create a pod"
    assert "exceeded quota" in report["details"][0] and "ResourceQuota" in report["fixes"][0]
    with pytest.raises(GpusliceError, match="there is no pod 'other' in namespace 'default'"):
        explained(cluster, "other")


@pytest.mark.parametrize(("holder", "rolling"), [("web-old", True), ("web-new", False), ("web-api-old", False)])
def test_a_rollout_whose_old_pods_hold_the_quota_is_told_to_end_them_first(holder, rolling):
    def replica_set(name):
        return {"kind": "ReplicaSet", "name": name, "uid": name, "controller": True}

    held = {"metadata": {"creationTimestamp": "2020-01-01T00:00:00Z", "ownerReferences": [replica_set(holder)]}}
    event = {"reason": "FailedCreate", "message": "exceeded quota", "lastTimestamp": "2021-01-01T00:00:00Z"}

    (fix,) = standing_refusal(
        "web", [{**event, "metadata": held["metadata"], "involvedObject": replica_set("web-new")}], [held]
    ).fixes

    assert ("maxSurge: 0" in fix) == rolling


def test_explain_a_workload_by_its_own_pods_and_by_refusals_that_still_hold(changes):
    cluster = changes.cluster

    deploy(cluster, "shop", nodeSelector={"no": "such-node"})
    deploy(cluster, "shop-api", serviceAccountName="late")
    wait_for(
        lambda: any("late" in event["message"] for event in refusals(cluster)) and cluster.pods(), "a refusal and a pod"
    )
    assert explained(cluster, "shop-api")["summary"].startswith("is short of a pod: ReplicaSet shop-api-")
    report = explained(cluster, "shop")
    assert (report["name"], report["state"]) == (cluster.pods()[0]["metadata"]["name"], "waiting")
    for written in (["deploy/shop"], ["deployment.apps/shop", "-n", "default"], ["default/shop"]):
        assert explained(cluster, *written)["name"] == report["name"]
    with pytest.raises(GpusliceError, match="-n names another namespace"):
        explained(cluster, "team/shop", "-n", "default")
    with pytest.raises(GpusliceError, match="no such workload"):
        explained(cluster, "job/shop")
    cluster.create(gpu_pod("shop", 1024))
    assert explained(cluster, "deploy/shop")["name"] == report["name"]
    cluster.delete("shop")
    # A bare pod's events say nothing of a workload.
    cluster.create(gpu_pod("bare", 1024, nodeSelector={"no": "such-node"}))
    wait_for(lambda: cluster.events("bare"), "its event")
    with pytest.raises(GpusliceError, match="no such workload"):
        explained(cluster, "deploy/bare")
    cluster.delete("bare")
    # Nor does the refusal of a neighbour with a like name.
    with pytest.raises(GpusliceError, match="no such workload"):
        explained(cluster, "deploy/shop-api-v2")

    # Timestamps have whole seconds, and a tie counts for the refusal.
    earlier = [{**event, "lastTimestamp": "2020-01-01T00:00:00Z"} for event in refusals(cluster)]
    assert standing_refusal("shop-api", earlier, cluster.pods())
    changes.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "late"}})
    wait_for(lambda: len(cluster.pods()) == 2, "the second pod")
    assert standing_refusal("shop-api", earlier, cluster.pods()) is None


def test_explain_forgets_a_refusal_once_the_template_is_corrected(changes):
    cluster = changes.cluster
    web = deploy(cluster, "web", serviceAccountName="typo")
    wait_for(lambda: refusals(cluster), "the refusal")
    assert "is short of a pod" in explained(cluster, "deploy/web")["summary"]
    cluster.api.patch(cluster.api.path_of(web), {"spec": {"template": {"spec": {"serviceAccountName": "default"}}}})
    wait_for(lambda: explained(cluster, "deploy/web")["state"] == "running", "explain to see the new pod")


def test_explain_points_at_a_webhook_that_stops_the_binding(changes):
    cluster = changes.cluster
    cluster.plane.create_namespace("hooked")
    cluster.create(gpu_pod("probe", namespace="hooked", nodeSelector={"no": "node"}))
    with dead_webhook(cluster, "probe", "pods", "pods/binding"):
        cluster.create(gpu_pod("stopped", 1024, namespace="hooked"))
        cluster.wait_pod("stopped", lambda pod: "team.example.com" in str(pod["status"]), "be refused", "hooked")
        assert explained(cluster, "hooked/stopped")["fixes"][0].startswith("Repair the webhook")


def test_explain_finds_a_pod_in_a_namespace_that_is_named_like_a_kind(changes):
    changes.cluster.plane.create_namespace("jobs")
    changes.create(gpu_pod("train", 1024, namespace="jobs"))
    assert explained(changes.cluster, "jobs/train")["namespace"] == "jobs"
    assert explained(changes.cluster, "jobs/train", "-n", "jobs")["name"] == "train"
    with pytest.raises(GpusliceError, match="in namespace 'jobs'"):
        explained(changes.cluster, "jobs/absent")


@pytest.mark.parametrize(
    ("job", "found"),
    [("nightly-29969880", True), ("nightly-2", False), ("nightly-eu", False), ("nightly-20261225", False)],
)
def test_a_cron_job_is_known_by_the_jobs_that_it_schedules(job, found):
    owner = {"kind": "Job", "name": job, "controller": True}
    pod = {"metadata": {"ownerReferences": [owner], "creationTimestamp": ""}}
    assert (pod_of_workload("nightly", [pod]) is pod) == found


def test_explain_names_the_cards_that_it_did_not_count(changes):
    fill(changes.cluster, a=12288)
    held = changes.cluster.wait_placed("a").containers["main"][0].uuid
    (spare,) = (card for card in simulated_cards("gpu-1", [16384] * 2) if card.uuid != held)
    cordon = {names.CORDONED_GPUS: spare.uuid}
    changes.edit(node_path("gpu-1"), lambda node: node["metadata"]["annotations"].update(cordon))
    changes.cluster.create(gpu_pod("c", 8192, nodeSelector={"no": "such-node"}))
    (node,) = explained(changes.cluster, "c")["nodes"]
    assert node["reason"].endswith(f"most free on one card is 4096 MiB; card {spare.index} is cordoned")


@pytest.mark.parametrize(
    ("status", "summary", "fix"),
    [
        ({"reason": "OutOfnvidia.com/gpu"}, "lists too little nvidia.com/gpu", "cleanup --former-plugins gpu-1"),
        ({"reason": "UnexpectedAdmissionError", "message": "no healthy devices"}, "device plugin on gpu-1", "again"),
    ],
)
def test_explain_a_pod_that_runs_and_one_that_kubelet_refused(changes, status, summary, fix):
    cluster = changes.cluster
    fill(cluster, a=4096)
    uuid = cluster.wait_placed("a").containers["main"][0].uuid
    assert explained(cluster, "default/a")["details"] == [f"It holds 4096 MiB of card {uuid}."]
    cluster.api.patch(pod_path("default", "a") + "/status", {"status": {"phase": "Failed", **status}})
    report = explained(cluster, "a")
    assert report["state"] == "failed" and summary in report["summary"] and fix in report["fixes"][0]


def test_a_tenant_who_may_read_only_their_namespace_still_gets_the_reason(changes):
    fill(changes.cluster, a=12288, b=10240)
    waiting(changes.cluster, "c", 8192)
    report = run_json(changes.reader("tenant", "default", ["pods"]), "explain", "c")
    assert "most free on one card is 6144 MiB" in report["summary"] and "wider read access" in report["details"][0]


def test_the_context_chooses_the_cluster_and_the_namespace(changes, tmp_path):
    cluster = changes.cluster
    cluster.create(gpu_pod("there", namespace="gpuslice-system", nodeSelector={"no": "node"}))
    config = json.loads(cluster.kubeconfig.read_text())
    config["contexts"].append(
        {"name": "ops", "context": {**config["contexts"][0]["context"], "namespace": "gpuslice-system"}}
    )
    (path := tmp_path / "config").write_text(json.dumps(config))
    assert run_json(path, "explain", "there", "--context", "ops")["namespace"] == "gpuslice-system"
    assert run_json(path, "explain", "there", "-n", "gpuslice-system")["state"] == "waiting"

    done = cluster.gpuslice("doctor", "--kubeconfig", path, "-n", "elsewhere", "--release", "other")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.endswith("this cluster has gpuslice in gpuslice-system\n")


def test_several_installs_need_a_choice(changes):
    labels = {"app.kubernetes.io/name": "gpuslice", "app.kubernetes.io/instance": "second"}
    metadata = {"name": "second-settings", "labels": labels}
    data = {"settings.yaml": "headroomMiB: 384"}
    changes.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
    with pytest.raises(GpusliceError, match=r"several installs .*--release"):
        run(changes.cluster.kubeconfig, "status")
    report = run_json(changes.cluster.kubeconfig, "status", "--release", "second")
    assert report["nodes"][0]["cards"][0]["memoryMiB"] == 16000


def test_explain_says_when_the_scheduler_is_down(changes):
    changes.cluster.sandbox.replicas[0].scheduler.stop()
    changes.cluster.create(gpu_pod("early", 1024))
    assert "the scheduler is down" in explained(changes.cluster, "early")["summary"]
    changes.cluster.sandbox.replicas[0].scheduler.start()
    changes.cluster.wait_placed("early")
