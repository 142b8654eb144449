"""Objects that draw each of admission's denials and warnings."""

from dataclasses import replace

from gpuslice.core import names
from gpuslice.core.inventory import Card
from gpuslice.core.kueue import QUEUE_LABEL
from gpuslice.core.native_quota import CHARGED
from gpuslice.core.pods import MIRROR
from gpuslice.core.settings.dialects import presets
from gpuslice.core.settings.install import settings_from
from tests.allocator.binding.handshake.players import PLAYERS
from tests.builders import CORES, COUNT, MEMORY, PERCENT, instances, node, pool, tenant
from tests.cluster import container, gpu_pod
from tests.webhook.advice.editing import WANTED_MIB, Case
from tests.webhook.advice.gangs import gangs
from tests.webhook.objects import deployment, inference_service, manifest, quota
from tests.webhook.updates.test_rollouts import changed, own, replica_set_of, stored
from webhook.review import Present

SEES_ALL = [{"name": names.VISIBLE_DEVICES_ENV, "value": "all"}]
CLAIMS = {"resourceClaims": [{"name": "nic", "resourceClaimName": "nic"}]}
NIC = "example.com/nic"
MIG = {"plugin": {"mig": True}}


def pod(limits, annotations=None, labels=None, **spec):
    return gpu_pod("p", limits, annotations=annotations, labels=labels, **spec)


def pod_of(*containers, **spec):
    """Each container is its limits, or a pair of those and further fields."""
    pairs = (each if isinstance(each, tuple) else (each, {}) for each in containers)
    return gpu_pod(
        "p", containers=[container(f"c{n}", limits, **more) for n, (limits, more) in enumerate(pairs)], **spec
    )


def of_models(*models):
    return [node("n", *(Card(f"n-{n}", n, model, 16384) for n, model in enumerate(models)))]


def installs():
    """Pairs of a name and settings. The last dialect is the one that the pod is written in."""
    for base, preset in presets().items():
        renamed = {"base": base, **{role: f"lab.example/{base}-{n}" for n, role in enumerate(preset.resources)}}
        others = [other for other in presets() if other != base]
        yield base, {"dialects": [base]}
        yield f"{base} renamed", {"dialects": [renamed], "schedulerName": "shares", "wholeGpuPods": "claim"}
        yield f"{base} among all", {"dialects": [*others, base]}


def plugin_installs():
    """Triples of a name, settings and a node, for each other system's device plugin."""
    for player in (kind() for kind in PLAYERS):
        written = player.node("n").manifest()
        written["metadata"]["uid"] = "uid-n"
        other = "aliyun" if player.name == "hami" else "hami"
        settings = {**player.settings, "dialects": [other, *player.settings["dialects"]]}
        yield f"{player.name}'s plugin", settings, written


def share_in(dialect, mib=WANTED_MIB):
    cores = {dialect.resources["cores"]: 30} if dialect.base == "tencent" else {}
    return {dialect.resources["memory"]: mib // dialect.memory_unit_mib, **cores}


def naming_mistakes(settings):
    """Mistakes whose advice names a resource, which must be one that this pod can use under these settings."""
    served = settings_from(settings)
    dialect = served.served_dialects[-1]
    share = share_in(dialect)
    wrong = {
        "aliyun.com/gpu-count": 1,
        "nvidia.com/gpu-mem": 2048,
        "nvidia.com/gpu-core": 30,
        "nvidia.com/gpumem-percent": 25,
        "nvidia.com/prioritty": 1,
        "aliyun.com/gpumem": 2,
        "tencent.com/vcuda-mem": 8,
        "koordinator.sh/gpu": 25,
    }
    for name, amount in wrong.items():
        yield pod({name: amount})
        yield pod({**share, name: amount})
        yield pod_of(share, {name: amount})
    for other in presets().values():
        if other.resources["memory"] not in served.resources:
            yield pod(share_in(other))
    yield pod({"aliyun.com/gpumem": 2, "aliyun.com/gpu-count": 1})
    yield pod({"tencent.com/vcuda-cores": 200})
    yield pod({"koordinator.sh/gpu.shared": 1, "koordinator.sh/gpu-memory": 2048, "koordinator.sh/gpu-core": 30})
    yield pod({COUNT: 1, "nvidia.com/gpu-mem": 2048})
    if served.device_plugin in ("gpuslice", "hami"):
        yield pod({COUNT: "0.5"})
    yield pod({"nvidia.com/gpu.shared": 1})
    if not (COUNT in served.resources and served.claims_whole_gpus) and served.device_plugin != "hami":
        yield pod({COUNT: 1})
    for mistake in (({}, {"env": SEES_ALL}), {names.SLOT: 1}):
        yield pod_of(mistake)
        yield pod_of(share, mistake)
    yield pod({**share, "gpuslice.io/memory": 1})
    for key, value in (("gpu-fraction", "0.25"), ("gpu-memory", "2048"), ("gpuslice.io/memory", "2048")):
        yield pod({}, {key: value})
        yield pod(share, {key: value})


def amount_mistakes(settings):
    served = settings_from(settings)
    dialect = served.served_dialects[-1]
    share, unit = share_in(dialect), dialect.memory_unit_mib
    count, memory, percent, cores, priority = map(
        dialect.resources.get, ("count", "memory", "memoryPercent", "cores", "priority")
    )
    for amount in (
        f"-{share[memory]}",
        "1.5",
        "2048.5" if unit == 1 else "2.5",
        "1.1Gi",
        20480 // unit,
        "9000000Gi",
        "lots",
    ):
        yield pod({**share, memory: amount})
    yield pod_of(({}, {"resources": {"limits": share, "requests": {**share, memory: 1}}}))
    yield pod_of(*[share_in(dialect, 12288)] * 3)
    yield deployment(share, schedulerName="elsewhere")
    if unit == 1:
        yield pod({**share, memory: 8})
    if count:
        yield pod({count: "0.5"}) if dialect.base == "volcano" else pod({**share, count: "1.5"})
        yield pod({**share, count: 3})
        yield pod({count: 1, "nvidia.com/gpu-mem": 2048})
        if not served.claims_whole_gpus:
            yield pod({count: 1})
            yield pod({count: 1}, {names.POLICY: "spread"})
    if percent:
        for more in ({count: 0}, {percent: 25}, {cores: 130}, {cores: "0.3"}, {cores: "30.5"}):
            yield pod({**share, **more})
        yield from (pod({percent: 130}), pod({cores: 30}), pod({count: 1, memory: 0, cores: 30}))
        yield pod_of(*[{**share, cores: 80}] * 3)
    if priority:
        yield from (pod({priority: 1}), pod({**share, priority: 0}), pod({**share, priority: 2}))
    if dialect.base == "tencent":
        yield from (pod({cores: 150}), pod({cores: 30}), pod({memory: 8}), pod({cores: 300}))
    if len(served.served_dialects) > 1:
        stranger = share_in(served.served_dialects[0])
        yield pod({**share, **stranger})
        if dialect.base in ("aliyun", "volcano"):
            yield pod_of(share, stranger)


def plugin_mistakes(settings):
    served = settings_from(settings)
    stranger, dialect = served.served_dialects
    share = share_in(dialect)
    yield pod(share_in(stranger))
    if dialect.base != "hami":
        yield pod({**share, dialect.resources["memory"]: "2Gi"})
        yield pod({}, initContainers=[container("first", share)])
    if dialect.base not in ("hami", "tencent"):
        yield pod_of(share, share)
    if dialect.base == "aliyun":
        yield from (pod({"aliyun.com/gpu-count": 1}), pod({**share, "aliyun.com/gpu-count": 2}))
    if dialect.base == "volcano-vgpu":
        yield pod(share, {"volcano.sh/devices-to-allocate": "a,b"})
    if dialect.base == "volcano":
        yield pod(share, os={"name": "linux"})


def sizes():
    uneven = [node("large", 32768), node("small", 16384, 16384)]
    divided = [node("n", *instances("n", 4864, 9984))]
    yield Case(pod(20000), cluster=[node("n", 16384)])
    yield Case(pod(90000))
    pools = {"pools": [pool("large", memoryMiB=40000)]}
    yield Case(pod(90000), pools)
    yield Case(pod(90000), pools, offline=True)
    yield Case(pod({COUNT: 2, MEMORY: 40000}), cluster=uneven)
    yield Case(pod({COUNT: 2, MEMORY: 20000}), cluster=uneven)
    yield Case(pod(20000), {"neverFits": "warn", "headroomMiB": 500})
    yield Case(pod(20000, {names.USE_MODELS: "T4"}))
    yield Case(pod({MEMORY: 1000, COUNT: 65}), rounds=2)
    yield Case(pod({"tencent.com/vcuda-core": 9900}), {"dialects": ["tencent"]}, rounds=2)
    yield Case(pod_of({PERCENT: 60}, 12000, 12000))
    yield Case(pod_of(*[100] * 65))
    yield Case(pod_of(1000, *[{}] * 1000))
    yield Case(deployment(20000, replicas=0), review={"old": deployment(20000, replicas=0)})
    yield Case(pod(20000), MIG, divided)
    yield Case(pod({MEMORY: 1000, COUNT: 2}), MIG, divided)
    yield Case(pod_of(6000, 6000), MIG, divided)
    yield Case(pod({"nvidia.com/mig-4864": 1}), MIG, divided)


def annotations():
    mixed = [node("n", 16384), node("m", *instances("m", 4864))]
    for written in (
        {names.USE_MODELS: "H100"},
        {names.USE_MODELS: "T4", names.AVOID_UUIDS: "n-0,n-1"},
        {names.USE_MODELS: "T4", "nvidia.com/use-gputype": "L4"},
        {names.USE_MODELS: ",".join(["T4", *map(str, range(40))])},
        {names.USE_UUIDS: ",".join(f"n-{n}" for n in range(300))},
        {names.USE_UUIDS: " ".join(f"n-{n}" for n in range(30))},
        {names.USE_MODELS: ["T4"]},
        {"gpuslice.io/use-model": "T4"},
        {"nvidia.com/use-gpu-type": "T4"},
        {names.POLICY: "tight"},
        {"hami.io/gpu-scheduler-policy": "topology-aware"},
        {"nvidia.com/vgpu-mode": "mps"},
        {"nvidia.com/numa-bind": "true"},
        {"hami.io/device-scoring-weights": "a"},
        {"volcano.sh/vgpu-podgroup-policy": "spread"},
        {"tencent.com/vcuda-core-limit": "50"},
        {"kai.scheduler/queue": "a"},
        {"scheduling.koordinator.sh/device-allocate-hint": "{}"},
        {"koordinator.sh/gpu-isolation-provider": "a"},
        {"gpu-fraction-container-name": "main"},
        {"gpu-fraction-limit": "0.5"},
        {names.SETTINGS_DIGEST: "stale"},
    ):
        yield Case(pod(1000, written))
    yield Case(pod({}, {MEMORY: "1000"}))
    yield Case(pod({COUNT: 2, MEMORY: 1000}, {"gpu-fraction-num-devices": "2"}))
    yield Case(pod({}, {names.USE_MODELS: "T4"}))
    yield Case(pod(1000, labels={"hami.io/webhook": "ignore"}))
    yield Case(pod(1000, labels={names.POLICY: "pack"}))
    yield Case(pod(1000, {names.MIG: "yes"}), MIG, mixed)
    yield Case(pod(1000, {names.MIG: "avoid", "nvidia.com/vgpu-mode": "mig"}), MIG, mixed)
    yield Case(pod(1000, {names.MIG: "require"}), cluster=mixed)
    yield Case(pod(1000, {"nvidia.com/vgpu-mode": "mig"}), cluster=mixed)
    models = of_models("NVIDIA L4", "NVIDIA L40S", "Tesla T4")
    for key in (names.USE_MODELS, names.AVOID_MODELS):
        yield Case(pod(1000, {key: "L4"}), cluster=models)
        yield Case(pod(1000, {key: "NVIDIA-Tesla T4"}), cluster=models)
    # Whoever confirms a name that matches no card is still denied.
    yield Case(pod(1000, {names.USE_MODELS: "L4"}), cluster=of_models("NVIDIA L40S"), rounds=2)
    misplaced = deployment(1000)
    misplaced["metadata"]["annotations"] = {names.POLICY: "pack"}
    yield Case(misplaced)


def pod_fields():
    for scheduler in ("batch", "hub-user-scheduler"):
        yield Case(pod(1000, schedulerName=scheduler))
        yield Case(pod(1000, schedulerName=scheduler), {"ignoredSchedulers": [scheduler], "schedulerName": "shares"})
    for written in ({}, {"runtimeClassName": "runc"}):
        yield Case(pod(1000, **written), {"admission": {"requiredRuntimeClass": "nvidia"}})
    yield Case(pod_of((1000, {"securityContext": {"privileged": True}})))
    yield Case(pod_of((1000, {"env": SEES_ALL})))
    yield Case(pod(1000, nodeName="n"), stays="becomes required node affinity")
    yield Case(pod(1000, resources={"limits": {MEMORY: 1000}}), offline=True)
    for wrong in ({"schedulerName": 1}, {"affinity": []}, {"initContainers": True}, {"initContainers": [None]}):
        yield Case(pod(1000, **wrong), offline=True)

    taints = [{"key": COUNT, "value": "present", "effect": "NoSchedule"}, {"key": "on", "effect": "NoExecute"}]
    tainted = [node("n", 16384, spec={"taints": taints})]
    yield Case(pod(1000), cluster=tainted)
    yield Case(pod(1000, schedulingGates=[{"name": "queue"}]), cluster=tainted)
    yield Case(deployment(1000, runtimeClassName="nvidia"), cluster=tainted)
    yield Case(inference_service(1000), cluster=tainted)

    debugged = pod({}, ephemeralContainers=[container("shell", env=SEES_ALL)])
    yield Case(debugged, review={"old": pod({}), "subresource": "ephemeralcontainers"})
    placed, forged = (pod({}, {names.ALLOCATION: record}) for record in ("ours", "forged"))
    yield from (Case(new, review={"old": old}) for old, new in ((pod({}), forged), (placed, forged), (placed, pod({}))))


def gang_names():
    def pair(annotations, limits=1000):
        template = {"metadata": {"annotations": annotations}, "spec": pod(limits, restartPolicy="Never")["spec"]}
        return manifest("batch/v1", "Job", {"parallelism": 2, "template": template})

    for size in ("two", "0", "-1", "99999", ""):
        yield Case(pair({names.GANG_SIZE: size}))
    for written in ({names.GANG: "a"}, {names.GANG: "", names.GANG_SIZE: "2"}):
        yield Case(pair(written))
    yield Case(pod({}, {names.GANG_SIZE: "2"}))
    for key in ("gpuslice.io/gangsize", "gang-size", "scheduling.volcano.sh/group-min-member", "pod-group-name"):
        yield Case(pair({key: "2"}))
    for section, key in (("annotations", names.GANG_SIZE), ("labels", names.GANG_SIZE), ("annotations", "gangSize")):
        misplaced = pair({})
        misplaced["metadata"][section] = {key: "2"}
        yield Case(misplaced)
    yield Case(pair({names.GANG_SIZE: "2"}, {}))
    workers = {"Worker": {"replicas": 2, "template": {"spec": pod(1000)["spec"]}}}
    job = {"pytorchReplicaSpecs": workers, "runPolicy": {"schedulingPolicy": {"minAvailable": 2}}}
    yield Case(manifest("kubeflow.org/v1", "PyTorchJob", job))
    placed, edited = (pod({}, {names.GANG: "a", names.GANG_SIZE: size}, nodeName="n") for size in "23")
    yield Case(edited, review={"old": placed}, stays="is placed already")


def copies():
    """Pods from `kubectl get -o yaml`, applied after the install's names have changed."""
    amounts = {MEMORY: "2048", names.SLOT: "1", names.TOTAL_MEMORY: "2Gi"}
    copy = pod_of(({}, {"resources": {"limits": amounts, "requests": amounts}}), schedulerName="gpuslice")
    yield Case(copy, {"schedulerName": "shares"})
    yield Case(copy, {"dialects": [{"base": "hami", "memory": "lab.example/vram"}]})
    yield Case(copy, {"dialects": ["aliyun"], "schedulerName": "shares"})


def devices():
    beside = Case({}, cluster=[node("n", 16384, 16384, allocatable={NIC: "2"})], classes={"gpus": COUNT})
    yield replace(beside, obj=pod({COUNT: 1, MEMORY: 1000}, **CLAIMS))
    yield replace(beside, obj=pod({COUNT: 1, MEMORY: 1000}, schedulerName="gpuslice-dra"))
    yield replace(beside, obj=pod(1000, **CLAIMS), classes={"memory": MEMORY})
    yield Case(pod({MEMORY: 1000, NIC: 1}), classes={"nics": NIC})
    yield Case(pod(1000, schedulerName="gpuslice", **CLAIMS))


def servers():
    def vllm(limits, *args):
        return pod_of((limits, {"image": "vllm/vllm-openai", "command": None, "args": ["--model=m", *args]}))

    yield Case(inference_service(1000, "tensorflow"))
    yield Case(inference_service({"aliyun.com/gpu-mem": 4}, "tensorflow"), {"dialects": ["aliyun"]})
    yield Case(inference_service({COUNT: 1, MEMORY: 8000}, "huggingface"))
    for limits in (8000, {PERCENT: 50}):
        for args in ((), ("--config=a.yaml",), ("--gpu-memory-utilization=0.95",)):
            yield Case(vllm(limits, *args))
            yield Case(vllm(limits, *args), offline=True)
    yield Case(vllm(8000), cluster=[node("n", 16384, 32768)])
    yield Case(vllm(8000, "--gpu-memory-utilization=0.4", "--kv-cache-memory-bytes=10G"))
    _, settings, theirs = next(each for each in plugin_installs() if each[1]["devicePlugin"] == "hami")
    yield Case(vllm(8000), {**settings, "movingToOwnPlugin": True}, [theirs])
    tasks = [{"replicas": 2, "template": {"spec": pod(1000)["spec"]}}]
    for policy in ({"queue": "a", "minAvailable": 2}, {}):
        job = {"schedulerName": "volcano", "tasks": tasks, **policy}
        yield Case(manifest("batch.volcano.sh/v1alpha1", "Job", job), {"schedulerAliases": ["volcano"]})


def rollouts():
    def update(before, pods, after=None, nodes=(), rounds=1):
        old = stored(before)
        cluster = [node("n", 16384, labels={"room": "yes"}), *nodes, *pods]
        review = {"old": old, "present": Present(pods, [replica_set_of(old)])}
        return Case(changed(after or before), cluster=cluster, review=review, rounds=rounds)

    def as_kind(kind, mib=12000, version="apps/v1", **spec):
        return manifest(version, kind, {**deployment(mib)["spec"], **spec})

    replicated, direct = [own("p", 12000, "set")], [own("sample-0", 12000)]
    yield update(deployment(12000), replicated)
    # With fewer replicas, the strategy is still in the way.
    yield update(
        deployment(6000, replicas=2), [own(name, 6000, "set") for name in "pq"], deployment(12000, replicas=2), rounds=2
    )
    recreated = as_kind("Deployment", strategy={"type": "Recreate"})
    yield update(deployment(4000), [own("p", 4000, "set"), own("q", 8000, "other")], recreated)
    for strategy in ({"canary": {}}, {"blueGreen": {"activeService": "a"}}):
        yield update(as_kind("Rollout", version="argoproj.io/v1alpha1", strategy=strategy), replicated)
    yield update(as_kind("Service", version="serving.knative.dev/v1"), direct)
    yield update(as_kind("StatefulSet"), [own("sample-0", 12000, card=None)])
    surging = {"updateStrategy": {"rollingUpdate": {"maxSurge": 1}}}
    yield update(as_kind("DaemonSet", **surging), direct)
    yield update(
        as_kind("DaemonSet", 4000, **surging),
        [own("p", 4000), own("q", 8000, "other")],
        as_kind("DaemonSet", **surging),
    )
    yield replace(update(as_kind("DaemonSet"), direct, nodes=[node("small", 4096)]), waits_on="small")


def quota_keys(settings):
    """Each name in each spelling that is wrong whatever the dialects."""
    served = settings_from(settings).resources
    known = {name: role for preset in presets().values() for role, name in preset.resources.items()}
    for name in (*known, *served, names.SLOT, names.TOTAL_MEMORY, "gpuslice.io/memory", "nvidia.com/mig-1g.5gb"):
        yield from (quota({f"{prefix}{name}": "200"}) for prefix in ("", "limit."))
    yield quota({f"limits.{name}": "2" for name in known} | {names.TOTAL_MEMORY: "8Gi"})


def quotas():
    cap = f"limits.{MEMORY}"
    for hard in ({CHARGED: "8000"}, {CHARGED: "30000Gi"}, {cap: "40"}, {f"limits.{CORES}": "200Mi"}):
        yield Case(quota(hard))
    for name in presets()["hami"].resources.values():
        yield Case(quota({f"requests.{name}": "150"}), {"dialects": ["hami", "aliyun"], **MIG})
    yield Case(quota({f"requests.{COUNT}": "2Mi", cap: "8000", f"requests.{MEMORY}": "8000"}))
    yield Case(quota({f"requests.{names.SLOT}": "2"}), {"devicePlugin": "hami"})
    yield Case(quota({cap: "8000"}, scopes=["NotBestEffort"]))
    selector = {"matchExpressions": [{"scopeName": "VolumeAttributesClass", "operator": "Exists"}]}
    yield Case(quota({CHARGED: "8Gi"}, scopeSelector=selector))
    held = [node("n", 16384, 16384), tenant("held", "n-0", 6000)]
    yield Case(quota({cap: "4000"}), cluster=held, stays="already hold")

    old, replaced = stored(deployment(6000)), [own("p", 6000, "set", charged=True)]
    update = {"old": old, "present": Present(replaced, [replica_set_of(old)])}
    for each in (quota({cap: "8000"}), quota({CHARGED: "8000Mi", "pods": "9"}, used={CHARGED: "6000Mi"})):
        for obj in (pod(8001), deployment(8001), deployment(4000), *(deployment(n, replicas=3) for n in (900, 2400))):
            yield Case(obj, cluster=held, quotas=[each], rounds=2)
        yield Case(changed(deployment(6000)), cluster=[held[0], *replaced], quotas=[each], review=update)
        yield Case(changed(deployment(9000)), cluster=[held[0], *replaced], quotas=[each], review=update, rounds=2)
    yield Case(pod(4000), cluster=held, quotas=[quota({cap: "8000"})])
    large_is_full = [node("small", 16000, 16000), node("large", 40000), tenant("held", "large-0", 40000)]
    apps = [container(name, 12000) for name in "ab"]
    staged = gpu_pod("p", initContainers=[container("i", 16000)], containers=apps)
    yield Case(staged, cluster=large_is_full, quotas=[quota({cap: "65000"})])
    suspended = {"suspend": True, "parallelism": 3, "template": deployment(4000)["spec"]["template"]}
    yield Case(manifest("batch/v1", "Job", suspended), quotas=[quota({cap: "8000"})])


def queues():
    queued = {QUEUE_LABEL: "research"}
    counted_twice = {COUNT: 1, MEMORY: 2048}
    for containers in (
        [{MEMORY: "2Gi"}],
        [{PERCENT: 25}],
        [{"nvidia.com/gpucores": 100}],
        [{MEMORY: 2048, "nvidia.com/gpucores": 100}],
        [counted_twice, counted_twice],
        [{COUNT: 2, MEMORY: 2048}, {MEMORY: 1024}],
    ):
        yield Case(pod_of(*containers, labels=queued))
    yield Case(pod({COUNT: 2, MEMORY: 2048}, labels=queued, initContainers=[container("first", 4096)]))
    yield Case(pod(2048, {names.MIG: "require"}, queued), MIG, [node("n", *instances("n", 9984))])
    by_topology = {"kueue.x-k8s.io/podset-required-topology": "kubernetes.io/hostname"}
    yield Case(pod(2048, by_topology, queued))
    listing = node("n", 16384, allocatable={names.SLOT: "256", COUNT: "256"})
    yield Case(pod({COUNT: 1}, by_topology, queued), {"wholeGpuPods": "claim"}, [listing])
    tainted = {**node("n", 16384), "spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}}
    yield Case(pod(2048, labels=queued), cluster=[tainted])


def files():
    for obj in (
        {**deployment(1000), "kind": "Deploymet"},
        {**deployment(1000), "apiVersion": "v1"},
        deployment({}, containers=[{**container("main"), "resources": {"requests": {MEMORY: 1000}}}]),
        quota({f"limits.{MEMORY}": "-8000"}),
        manifest("example.com/v1", "Pipeline", {"pod": pod(1000)["spec"]}),
        manifest("argoproj.io/v1alpha1", "Rollout", {**deployment({})["spec"], "resources": {MEMORY: 1000}}),
        manifest("apps/v1", "Deployment", {**deployment(1000)["spec"], "annotations": {names.POLICY: "spread"}}),
        pod(1000, {MIRROR: "a"}),
    ):
        yield Case(obj, offline=True)


def groups():
    """The cases, by the name of their test."""
    kinds = (sizes, annotations, gang_names, pod_fields, copies, devices, servers, rollouts, quotas, queues, files)
    found = {each.__name__: [*each()] for each in (*kinds, gangs)}
    for name, settings in installs():
        found[name] = [Case(obj, settings) for obj in (*naming_mistakes(settings), *amount_mistakes(settings))]
        found[name] += [Case(obj, settings) for obj in quota_keys(settings)]
    for name, settings, theirs in plugin_installs():
        offered = theirs["status"]["allocatable"].keys() - settings_from(settings).resources
        # Only once a second container's request reads is it found that most of these plugins serve one.
        found[name] = [
            Case(obj, settings, [theirs], rounds=len(obj["spec"]["containers"]))
            for obj in naming_mistakes(settings)
            if not any(offered & each["resources"]["limits"].keys() for each in obj["spec"]["containers"])
        ]
        found[name] += [Case(obj, settings, [theirs]) for obj in plugin_mistakes(settings)]
    return found
