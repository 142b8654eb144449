"""On generated clusters, previews and `explain` agree with what the real kube-scheduler does next.

GPUSLICE_TEST_SEEDS=0:200 tries more clusters than the usual few, and `pytest -s` shows the counts.
"""

import os
import random
import re
from collections import Counter
from copy import deepcopy

import pytest

from gpuslice.core.allocation import allocation_of
from gpuslice.core.pods import containers_of
from gpuslice.core.rawjson import sequence
from gpuslice.kube.paths import node_path, pod_path
from gpuslice.sandbox.nodes import Node, simulated_cards
from tests.allocator.query.generated import HOSTNAME, REQUIRED, RUNTIME_CLASS, UNITS, Generator
from tests.builders import MEMORY
from tests.cli.support import run_json
from tests.cluster import gpu_pod, metric, wait_for

SEEDS = range(*map(int, os.environ.get("GPUSLICE_TEST_SEEDS", "0:10").split(":")))
PODS_PER_CLUSTER, REPLICAS = 8, 5
URGENT = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "agreed"}, "value": 7}
# What a preview may leave out, and kube-scheduler's words when that keeps a pod waiting.
EXCUSES = {
    "host ports": "free ports",
    "pod affinity": "match pod (anti-)?affinity",
    "other pods' anti-affinity": "existing pods anti-affinity",
}
# How kube-scheduler and `explain` say that a node lacks each resource.
SHORTAGES = {name: (f"Insufficient {name}", f" of {name} and") for name in UNITS} | {
    "cpu": ("Insufficient cpu", " of CPU and"),
    "memory": ("Insufficient memory", " of host memory and"),
    "pods": ("Too many pods", "is reached"),
}
EXCLUDED = "does not match the pod's|is cordoned|not tolerated"
WAIT = "Wait: it is placed as soon as room frees up."


class Trial:
    """One generated cluster. Each method asks gpuslice, lets kube-scheduler decide, and counts what was shown."""

    def __init__(self, cluster, seed, counts):
        self.cluster, self.counts, self.name = cluster, counts, f"s{seed}"
        self.generate = generate = Generator(random.Random(seed))
        self.nodes = generate.nodes(self.name)
        cluster.reset()
        cluster.create(RUNTIME_CLASS)
        cluster.plane.nodes.replace(self.nodes)
        for node in self.nodes:
            if generate.one_in(10):
                cluster.api.patch(node_path(node.name), {"spec": {"unschedulable": True}})
        residents = [generate.resident(f"resident-{n}", generate.chance.choice(self.nodes)) for n in range(4)]
        if seed % 10 == 6:
            term = {"labelSelector": {"matchLabels": {"colour": "red"}}, "topologyKey": "kubernetes.io/os"}
            residents[0]["spec"]["affinity"] = {"podAntiAffinity": {REQUIRED: [term]}}
        if cluster.plane.binaries.minor >= 30:
            cluster.create_all(residents)
        else:
            self.admit_without_overfilling(residents)
        self.catch_up()

    def admit_without_overfilling(self, pods):
        """An older kube-scheduler refuses an overfilled node even to a pod that asks for none of that resource."""
        self.catch_up()
        for pod in pods:
            spec = pod["spec"]
            spec |= {"nodeSelector": {HOSTNAME: spec.pop("nodeName")}, "schedulerName": "gpuslice"}
            if isinstance(self.schedule(pod), str):
                self.remove(pod["metadata"]["name"])

    def catch_up(self):
        """Returns once kube-scheduler and `serve` have seen every node and pod so far: watches keep their order."""
        cluster, name = self.cluster, f"{self.name}-last"
        cluster.plane.nodes.add([Node(name, simulated_cards(name, [1]), taints=[{"key": name, "effect": "NoExecute"}])])
        cluster.create(gpu_pod(name, 1, nodeSelector={HOSTNAME: name}, tolerations=[{"operator": "Exists"}]))
        cluster.wait_placed(name)
        self.remove(name)
        wait_for(lambda: not metric(cluster.sandbox.replicas[0], "gpuslice_card_pods", node=name), "serve to see that")
        cluster.plane.nodes.remove([name])

    def remove(self, name):
        self.cluster.api.delete(pod_path("default", name), params={"gracePeriodSeconds": "0"})

    def preview(self, obj):
        """Its text, and what it says that it did not consider. An older API server drops the fields that it lacks."""
        text = self.cluster.kubectl("create", "--dry-run=server", "--validate=false", "-f-", stdin=obj).stderr
        return text, text.partition("not considered: ")[2].strip()

    def schedule(self, pod):
        """The pod as placed, or kube-scheduler's reason."""
        name = self.cluster.create(pod)["metadata"]["name"]
        return self.cluster.wait_pod(name, outcome, "be tried")

    def pod(self, name):
        pod = self.generate.gpu_pod(name, self.nodes)
        text, unweighed = self.preview(pod)
        result = self.schedule(pod)
        context = f"\n{self.name}: {pod}\n{text}\n{result}"
        foreseen = set(re.findall(r"would run on node (\S+), container (\S+) on card .*?(GPU-[-\w]+)", text))
        assert foreseen or "would wait" in text, context
        self.counts["pods"] += 1
        self.counts["pods with no caveat"] += not unweighed

        if not isinstance(result, str):
            record = allocation_of(result)
            cards = {(record.node, c, grant.uuid) for c, grants in record.containers.items() for grant in grants}
            assert cards == foreseen or (foreseen and unweighed), context
            self.counts["placed as foreseen" if cards == foreseen else "excused"] += 1
            return
        report = run_json(self.cluster.kubeconfig, "explain", name)
        context += f"\n{report}"
        self.remove(name)
        assert not any("few seconds" in fix for fix in report["fixes"]), context
        assert any(node["fits"] for node in report["nodes"]) == bool(foreseen), context
        if foreseen:
            causes = [name for name, words in EXCUSES.items() if re.search(words, result)]
            assert causes and all(name in unweighed and name in report["fixes"][0] for name in causes), context
            self.counts.update(["excused", *(f"excused by {name}" for name in causes)])
            return
        self.counts["waited as foreseen"] += 1
        # kube-scheduler looks at a node's resources only if its ports are free.
        if "host ports" not in unweighed:
            self.compare_shortages(result, report, context)
        if not unweighed:
            self.follow_a_fix(pod, report["fixes"], context)

    def compare_shortages(self, message, report, context):
        # 1.25 goes on to a node's resources after its taints or labels have ruled it out.
        all_count = self.cluster.plane.binaries.minor == 25
        reasons = [node["reason"] for node in report["nodes"] if all_count or not re.search(EXCLUDED, node["reason"])]
        for resource, (theirs, ours) in SHORTAGES.items():
            found = re.search(rf"(\d+) {theirs}", message.partition("preemption:")[0])
            assert sum(ours in reason for reason in reasons) == int(found[1] if found else 0), f"{resource}{context}"
            self.counts[f"short of {resource}"] += bool(found)

    def follow_a_fix(self, pod, fixes, context):
        assert set(fixes) - {WAIT}, context
        mended = (each for fix in fixes if (each := with_fix(pod, fix)))
        if each := next(mended, None):
            each["metadata"]["name"] += "-mended"
            result = self.schedule(each)
            if isinstance(result, str):
                # The fix may open a node where something else applies, and then that must be named.
                _, unweighed = self.preview({**each, "metadata": {**each["metadata"], "name": "again"}})
                assert any(n in unweighed and re.search(w, result) for n, w in EXCUSES.items()), f"{result}{context}"
                self.remove(each["metadata"]["name"])
            self.counts["excused fixes" if isinstance(result, str) else "fixes that worked"] += 1

    def deployment(self):
        """A template lacks the defaults that the API server gives a pod."""
        pod = self.generate.gpu_pod("web", self.nodes)
        labels = pod["metadata"]["labels"] | {"app": "web"}
        template = {"metadata": {"labels": labels, "annotations": pod["metadata"]["annotations"]}, "spec": pod["spec"]}
        spec = {"replicas": REPLICAS, "selector": {"matchLabels": labels}, "template": template}
        workload = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": spec}
        text, unweighed = self.preview(workload)
        self.cluster.create(workload)

        def outcomes():
            found = [outcome(pod) for pod in self.cluster.pods(selector="app=web")]
            return len(found) == REPLICAS and all(found) and found

        placed = sum(not isinstance(each, str) for each in wait_for(outcomes, "every replica to be tried"))
        foreseen = int(re.search(rf"(\d+) of {REPLICAS} replicas fit now", text)[1])
        excused = any(name in unweighed for name in (*EXCUSES, "RuntimeClass"))
        assert placed == foreseen or (placed < foreseen and excused), f"{self.name}: {placed}\n{workload}\n{text}"
        self.counts["replicas as foreseen" if placed == foreseen else "excused replicas"] += 1

    def preemptor(self):
        pod = self.generate.gpu_pod("urgent", self.nodes)
        pod["spec"]["priorityClassName"] = URGENT["metadata"]["name"]
        text, unweighed = self.preview(pod)
        if unweighed or "would run" in text:
            return
        before = self.survivors()
        self.cluster.create(pod)
        if found := re.search(r"could preempt (\d+) .* on node (\S+),", text):
            node = self.cluster.wait_pod("urgent", self.node_made_free, "have room made for it")
            self.counts["preempted"] += 1
            # kube-scheduler spares pods that started in the same second in no fixed order, so this is only counted.
            evicted = len(before - self.survivors())
            self.counts["preempted where and as many as foreseen"] += (evicted, node) == (int(found[1]), found[2])
        else:
            # kube-scheduler has tried its own preemption by the time that it says this.
            self.cluster.wait_unschedulable("urgent", saying="preemption:")
            assert "may preempt" not in str(run_json(self.cluster.kubeconfig, "explain", "urgent"))
            assert before <= self.survivors(), f"{self.name}: {pod}\n{text}"
            self.counts["could not preempt, as foreseen"] += 1

    def node_made_free(self, pod):
        """When victims end at once, kube-scheduler can miss that and leave their preemptor nominated for minutes."""
        if nominated := not pod["spec"].get("nodeName") and pod["status"].get("nominatedNodeName"):
            nodes = run_json(self.cluster.kubeconfig, "explain", pod["metadata"]["name"])["nodes"]
            return any(node["name"] == nominated and node["fits"] for node in nodes) and nominated
        return pod["spec"].get("nodeName")

    def survivors(self):
        return {pod["metadata"]["name"] for pod in self.cluster.pods() if "deletionTimestamp" not in pod["metadata"]}


def outcome(pod):
    refusals = (c["message"] for c in sequence(pod, "status", "conditions") if c.get("reason") == "Unschedulable")
    return pod if pod["spec"].get("nodeName") else next(refusals, None)


def with_fix(pod, fix):
    """The pod, changed as the fix says. None if the fix has a step that is not a change to the pod."""
    pod = deepcopy(pod)
    spec = pod["spec"]
    main = spec["containers"][0]["resources"]["limits"]

    def remove(title):
        name = {"CPU": "cpu", "host memory": "memory"}.get(title, title)
        for each in (spec, *(container.raw for container in containers_of(spec))):
            for amounts in each.get("resources", {}).values():
                amounts.pop(name, None)
        return name

    for step in re.split(r"(?<=\.) ", fix.removeprefix("Do all of this. ")):
        if found := re.match(r"Add \{key: (\S+), operator: Exists, effect: (\w+)\}", step):
            spec.setdefault("tolerations", []).append({"key": found[1], "operator": "Exists", "effect": found[2]})
        elif step.startswith("Widen the pod's node selector"):
            spec["nodeSelector"] = spec["affinity"] = None
        elif found := re.match(r"Write at most (\d+) in spec.containers\[0\]", step):
            main[MEMORY] = found[1]
        elif found := re.match(r"Remove (.+?) from the pod's resources", step):
            remove(found[1])
            if "and its runtimeClassName" in step:
                spec.pop("runtimeClassName", None)
        elif found := re.match(r"Request less (.+?), at most (\d+)", step):
            name = remove(found[1])
            main[name] = f"{found[2]}{UNITS[name][1]}"
        else:
            return None
    for limits in (container.limits for container in containers_of(spec)):
        if "hugepages-2Mi" in limits and not limits.keys() & {"cpu", "memory"}:
            limits["cpu"] = "0"
    return pod


@pytest.fixture
def cluster(use_cluster):
    cluster = use_cluster(nodes=())
    cluster.api.apply(URGENT)
    yield cluster
    cluster.reset()
    cluster.plane.nodes.replace(())


@pytest.mark.timeout(50 * len(SEEDS))
def test_previews_and_explain_agree_with_kube_scheduler(cluster):
    counts = Counter()
    for seed in SEEDS:
        trial = Trial(cluster, seed, counts)
        for number in range(PODS_PER_CLUSTER):
            trial.pod(f"pod-{number}")
        trial.preemptor() if seed % 2 else trial.deployment()
    print(dict(counts))

    # Naming something as not considered must not be a way to pass.
    assert counts["pods with no caveat"] > 0.6 * counts["pods"] and counts["excused"] < 0.15 * counts["pods"]
    assert min(counts["placed as foreseen"], counts["waited as foreseen"]) > 0.2 * counts["pods"]
    shown = [*(f"short of {name}" for name in SHORTAGES), "fixes that worked", "replicas as foreseen"]
    assert all(counts[each] for each in (*shown, "preempted", "excused by other pods' anti-affinity"))


def test_a_pod_that_cannot_be_resized_is_counted_at_its_old_size(cluster):
    if cluster.plane.binaries.minor < 33:
        pytest.skip("pods are not resized before Kubernetes 1.33")
    trial = Trial(cluster, 0, Counter())
    cluster.plane.nodes.add([Node("roomy", simulated_cards("roomy", [16000]), cpu="100")])
    cluster.create(gpu_pod("stuck", {"cpu": 1000}, nodeName="roomy"))
    status = cluster.wait_running("stuck")["status"]
    status["containerStatuses"][0]["resources"] = {"requests": {"cpu": "10"}}
    status["conditions"].append({"type": "PodResizePending", "status": "True", "reason": "Infeasible"})
    cluster.api.patch(pod_path("default", "stuck") + "/status", {"status": status})
    trial.catch_up()
    for cpu, fits in ((91, False), (90, True)):
        pod = gpu_pod(f"needs-{cpu}", {MEMORY: 1, "cpu": cpu})
        assert ("would run" in trial.preview(pod)[0]) == fits == isinstance(trial.schedule(pod), dict)
