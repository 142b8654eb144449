"""Reads what pods' volume claims are bound to, and states that in terms which a plan of moves can weigh."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from allocator.state.info import REQUIRED
from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import Json, mapping, sequence
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import Refused, Throttled
from gpuslice.kube.paths import object_path

_SHARED_MODES = {"ReadWriteMany", "ReadOnlyMany"}
# The terms of several volumes multiply.
_MOST_TERMS = 64
# An older way to hold a volume to a zone, which is not weighed here.
_ZONE_LABELS = [f"{d}.kubernetes.io/{k}" for d in ("topology", "failure-domain.beta") for k in ("zone", "region")]

# By the namespace and name of each claim that several nodes can mount: the node selector terms of its volume, if any.
SharedClaims: TypeAlias = Mapping[tuple[str, str], list[Json]]


async def shared_claims(kube: Kube, pods: Iterable[Pod]) -> SharedClaims:
    """Those that these pods use. One that may not be read is left out. Pods without claims cost no call."""
    wanted = {_claim_of(pod, volume) for pod in pods for volume in sequence(pod, "spec", "volumes")}
    found = {}
    for namespace in {namespace for namespace, name in wanted if name}:
        try:
            for claim in await kube.list_all(object_path("v1", "persistentvolumeclaims", namespace=namespace)):
                if (key := (namespace, claim["metadata"]["name"])) in wanted and _is_shared(claim):
                    volume = await kube.find(object_path("v1", "persistentvolumes", claim["spec"]["volumeName"]))
                    if volume and _is_on_network(volume):
                        found[key] = list(sequence(volume, "spec", "nodeAffinity", "required", "nodeSelectorTerms"))
        except Throttled:
            raise
        except Refused:
            continue
    return found


def with_claims_resolved(pods: Mapping[str, Pod], claims: SharedClaims) -> dict[str, Pod]:
    """The pods, with each shared claim replaced by its volume's node affinity. Any other claim keeps a pod in place."""
    return {uid: _resolved(pod, claims) for uid, pod in pods.items()} if claims else dict(pods)


def _resolved(pod: Pod, claims: SharedClaims) -> Pod:
    terms, kept = sequence(pod, "spec", "affinity", "nodeAffinity", REQUIRED, "nodeSelectorTerms"), []
    for volume in (volumes := sequence(pod, "spec", "volumes")):
        more = claims.get(_claim_of(pod, volume))
        if more is None or len(more) * len(terms) > _MOST_TERMS:
            kept.append(volume)
        elif more:
            terms = [_both(one, other) for one in terms for other in more] if terms else more
    if len(kept) == len(volumes):
        return pod
    affinity = dict(mapping(pod, "spec", "affinity"))
    if terms:
        affinity["nodeAffinity"] = {**mapping(affinity, "nodeAffinity"), REQUIRED: {"nodeSelectorTerms": terms}}
    return {**pod, "spec": {**pod["spec"], "volumes": kept, "affinity": affinity}}


def _both(one: Json, other: Json) -> Json:
    """The term that matches where both do. An empty one matches no node."""
    parts = ("matchExpressions", "matchFields")
    return {part: [*sequence(one, part), *sequence(other, part)] for part in parts} if one and other else {}


def _claim_of(pod: Pod, volume: object) -> tuple[str, str]:
    return pod["metadata"].get("namespace", ""), mapping(volume, "persistentVolumeClaim").get("claimName", "")


def _is_shared(claim: Json) -> bool:
    """No new pod can use a claim that is being deleted."""
    is_bound = mapping(claim, "status").get("phase") == "Bound" and "deletionTimestamp" not in claim["metadata"]
    return is_bound and not _SHARED_MODES.isdisjoint(sequence(claim, "spec", "accessModes"))


def _is_on_network(volume: Json) -> bool:
    by_label = mapping(volume, "metadata", "labels").keys() & _ZONE_LABELS
    return not by_label and not volume["spec"].keys() & {"hostPath", "local"}
