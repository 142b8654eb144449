"""Finds another GPU-sharing system's schedulers and webhooks, and device plugins too old for today's pods."""

import re
from collections.abc import AsyncIterator, Iterator

from gpuslice.cli.doctor.cluster_state import ClusterState
from gpuslice.cli.doctor.diagnosis import Diagnosis
from gpuslice.cli.inspection.installs import ADMISSION_API, full_name
from gpuslice.cli.inspection.invocation import unless_refused
from gpuslice.cli.inspection.lease import LEASE_API, looks_held
from gpuslice.core.errors import listed
from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import Json, mapping, sequence
from gpuslice.kube.paths import object_path

_OLD_HOOKS = ("vgpu.hami.io", "vgpu.4pd.io")
# HAMi's extender shares its image with its plugin, so it is known by its container's name.
_OLD_SCHEDULER_CONTAINERS = ("vgpu-scheduler-extender",)
_OLD_SCHEDULER_IMAGES = re.compile(r"(^|/)(k8s-gpushare-schd-extender|gpu-quota-admission|gpu-admission)([:@]|$)")
# Both send whole pods back through API types from 2020 or before, which drop every field added since.
_REWRITING_IMAGES = re.compile(r"(^|/)(k8s-gpushare-plugin:v2-1\.11-aff8a23|volcano-device-plugin([:@]|$))")
_REFUSED_REWRITE = "pod updates may not change fields"
_REPLACE_PLUGIN = (
    "Run a build of that plugin that patches pods (Aliyun's does since May 2021), or move to gpuslice's own plugin."
)


async def check_old_systems(survey: ClusterState) -> AsyncIterator[Diagnosis]:
    others = [p for p in survey.live_pods() if p["status"].get("phase") == "Running" and not survey.is_ours(p)]
    aliased = {
        alias: _owners(p for p in others if _answers_to(p, alias)) for alias in survey.settings.scheduler_aliases
    }
    for diagnosis in (*_old_schedulers(survey, others, aliased), *_rewriting_plugins(survey, others)):
        yield diagnosis

    for alias, owners in aliased.items():
        leases = await survey.kube.list_all(
            object_path(LEASE_API, "leases"), {"fieldSelector": f"metadata.name={alias}"}
        )
        ours = (survey.install.namespace, survey.install.scheduler)
        held = [
            f"{lease['spec']['holderIdentity'].rpartition('_')[0] or 'a process'} holds Lease {full_name(lease)}"
            for lease in leases
            if looks_held(lease) and (lease["metadata"]["namespace"], alias) != ours
        ]
        if evidence := [*(f"{owner} runs" for owner in owners), *held]:
            problem = f"Two schedulers answer to the alias {alias}, and race for its pods: {listed(evidence)}."
            fix = f"Remove the old scheduler, or take {alias} out of the setting schedulerAliases until you do."
            yield Diagnosis("alias-still-served", problem, fix)

    for configuration in await survey.kube.list_all(object_path(ADMISSION_API, "mutatingwebhookconfigurations")):
        name = configuration["metadata"]["name"]
        if hooks := [hook["name"] for hook in sequence(configuration, "webhooks") if hook["name"] in _OLD_HOOKS]:
            problem = f"HAMi's webhook {hooks[0]} is still registered, and gives GPU pods to HAMi's scheduler."
            fix = f"Run `kubectl delete mutatingwebhookconfiguration {name}`, and turn it off in HAMi's chart."
            yield Diagnosis("old-webhook", problem, fix)

    # Admission warns of this label on a pod, but is not shown the pod's namespace.
    labelled = survey.kube.list_all(object_path("v1", "namespaces"), {"labelSelector": "hami.io/webhook=ignore"})
    if namespaces := [namespace["metadata"]["name"] for namespace in await unless_refused(labelled, [])]:
        problem = f"The label hami.io/webhook=ignore has no effect: gpuslice places GPU pods in {listed(namespaces)}."
        fix = "Once HAMi is gone for good, run `kubectl label namespace -l hami.io/webhook=ignore hami.io/webhook-`."
        yield Diagnosis("ignored-opt-out", problem, fix, only_a_warning=True)


def _old_schedulers(survey: ClusterState, others: list[Pod], aliased: dict[str, list[str]]) -> Iterator[Diagnosis]:
    def is_old_scheduler(container: Json) -> bool:
        return container["name"] in _OLD_SCHEDULER_CONTAINERS or bool(_OLD_SCHEDULER_IMAGES.search(container["image"]))

    # A scheduler in ignoredSchedulers was left running on purpose.
    kept = survey.settings.ignored_schedulers
    pods = (pod for pod in others if any(map(is_old_scheduler, pod["spec"]["containers"])))
    for owner in _owners(pod for pod in pods if not any(_answers_to(pod, name) for name in kept)):
        if not any(owner in owners for owners in aliased.values()):
            problem = f"Another GPU scheduler still runs, and could book the same cards: {owner}."
            fix = "Remove it or scale it to 0. If kube-scheduler lists it as an extender, remove that too."
            yield Diagnosis("old-scheduler", problem, fix)


def _rewriting_plugins(survey: ClusterState, others: list[Pod]) -> Iterator[Diagnosis]:
    failed = [pod for pod in survey.pods if _REFUSED_REWRITE in pod["status"].get("message", "")]
    if failed:
        problem = (
            "The device plugin writes back whole pods without the fields that it does not know, and the API server "
            f"refuses that: {listed([full_name(pod) for pod in failed], 3)} failed so."
        )
        nodes = tuple(sorted({pod["spec"].get("nodeName", "") for pod in failed}))
        yield Diagnosis("plugin-rewrites-pods", problem, f"{_REPLACE_PLUGIN} Then delete the failed pods.", nodes)
        return
    for pod in others:
        for container in pod["spec"]["containers"]:
            # Volcano's image also carries its vgpu plugin, which patches.
            runs_vgpu = "vgpu" in " ".join(sequence(container, "command"))
            if _REWRITING_IMAGES.search(container["image"]) and not runs_vgpu:
                problem = (
                    f"The device plugin {container['image']} writes back whole pods without the fields that it does "
                    "not know. The API server refuses that for a pod that has one, and the pod fails."
                )
                yield Diagnosis("plugin-rewrites-pods", problem, _REPLACE_PLUGIN, (pod["spec"]["nodeName"],), True)


def _answers_to(pod: Pod, scheduler: str) -> bool:
    words = " ".join(
        word for c in pod["spec"]["containers"] for key in ("command", "args") for word in sequence(c, key)
    )
    flagged = re.search(rf"--(scheduler-name|leader-elect-resource-name)[= ]{re.escape(scheduler)}(\s|$)", words)
    return bool(flagged) or _owner(pod) == f"Deployment {pod['metadata']['namespace']}/{scheduler}"


def _owners(pods: Iterator[Pod]) -> list[str]:
    return sorted(set(map(_owner, pods)))


def _owner(pod: Pod) -> str:
    """Names the workload that owns the pod, or the pod itself if none does."""
    metadata = pod["metadata"]
    owner = mapping(next(iter(sequence(metadata, "ownerReferences")), None))
    kind, name = owner.get("kind"), owner.get("name", "")
    if kind == "ReplicaSet" and "-" in name:
        kind, name = "Deployment", name.rpartition("-")[0]
    elif kind in (None, "Node"):
        kind, name = "static pod" if kind else "pod", metadata["name"]
    return f"{kind} {metadata['namespace']}/{name}"
