"""Reads all that a plan needs from the cluster. It only gets and lists."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from allocator.query.device_classes import list_device_classes
from allocator.query.listing import Listing, count_finished, load_gang_sizes, load_listing
from gpuslice.cli.inspection.installs import find_install, read_settings
from gpuslice.cli.inspection.visible import unless_forbidden
from gpuslice.cli.manifest_files import Manifest
from gpuslice.cli.plan.applying import as_applied
from gpuslice.core.errors import GpusliceError, quoted
from gpuslice.core.gang import Gang
from gpuslice.core.group_kinds import group_kinds
from gpuslice.core.names import Install
from gpuslice.core.objects import Object, Pod
from gpuslice.core.pods import controller_of
from gpuslice.core.rawjson import Json, mapping
from gpuslice.kube.client import REQUEST_SECONDS, Kube
from gpuslice.kube.errors import NotFound
from gpuslice.kube.paths import RESOURCE_QUOTAS, object_path
from webhook.offline import offline_context
from webhook.present import with_present
from webhook.review import Review
from webhook.templates.kinds import workload_kind

_API_VERSION = re.compile(r"([a-z0-9][-.a-z0-9]*/)?[a-z0-9]+")
_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_PRIORITY_CLASSES = "scheduling.k8s.io/v1"
# From a JobSet's or a TrainJob's pod.
_MOST_OWNERS = 4


@dataclass
class Applied:
    """A manifest, as the creation or update that applying it would be."""

    manifest: Manifest
    review: Review
    # The stored object's pods, where `review.present` does not have them.
    pods: Sequence[Pod] = ()


@dataclass
class Cluster:
    install: Install
    listing: Listing
    applied: list[Applied] = field(default_factory=list)
    priority_classes: Sequence[Json] = ()
    device_classes: Sequence[Object] = ()
    # For each waiting gang that lacks members: how many have done their work.
    succeeded: dict[Gang, int] = field(default_factory=dict)
    # The manifests' namespaces that are known to have no LimitRange.
    without_defaults: set[str] = field(default_factory=set)
    # What the user may not read.
    hidden: list[str] = field(default_factory=list)


async def read_cluster(kube: Kube, release: str | None, manifests: Sequence[Manifest], namespace: str) -> Cluster:
    """`namespace` is for the manifests that name none. Their quotas, priority classes and groups count as applied."""
    install = await find_install(kube, release)
    listing = await load_listing(kube, await read_settings(kube, install))
    cluster = Cluster(install, listing, hidden=[each for each in listing.hidden if each != "StatefulSets"])
    cluster.applied = as_created(manifests, namespace)
    await _read_quotas(kube, cluster)
    await _read_gang_sizes(kube, cluster, namespace)
    if manifests:
        classes = await unless_forbidden(kube.list_all(object_path(_PRIORITY_CLASSES, "priorityclasses")))
        cluster.hidden += ["PriorityClasses"] * (classes is None)
        cluster.priority_classes = [*_of_kind(cluster, _PRIORITY_CLASSES, "PriorityClass"), *(classes or ())]
        await _read_limit_ranges(kube, cluster)
        cluster.device_classes = await unless_forbidden(list_device_classes(kube)) or ()
    for each in cluster.applied:
        await _read_stored(kube, cluster, each)
    return cluster


def as_created(manifests: Sequence[Manifest], namespace: str) -> list[Applied]:
    """Refuses an object that is given twice, of which `kubectl apply` would silently keep the last."""
    found, first = [], dict[object, Manifest]()
    for manifest in manifests:
        value, metadata = manifest.value, mapping(manifest.value, "metadata")
        home = written if isinstance(written := metadata.get("namespace"), str) and written else namespace
        if not _NAMESPACE.fullmatch(home):
            fix = "write at most 63 lower-case letters, digits and '-'"
            raise GpusliceError(f"{manifest.title}: {quoted(home)} cannot be the name of a namespace; {fix}")
        review = Review(value, value["kind"], value["apiVersion"].rpartition("/")[0], namespace=home)
        key = review.group, review.kind, home, str(metadata.get("name"))
        if metadata.get("name") and (earlier := first.setdefault(key, manifest)) is not manifest:
            places = " and ".join(f"{each.source}:{each.line_of(())}" for each in (earlier, manifest))
            raise GpusliceError(f"{manifest.title} is given twice, at {places}; remove or rename one")
        found.append(Applied(manifest, review))
    return found


def _of_kind(cluster: Cluster, api_version: str, kind: str) -> list[Json]:
    """The manifests of this kind, each with a name, a namespace and a UID."""
    reviews = (each.review for each in cluster.applied)
    return [
        {
            **review.object,
            "metadata": {"name": name, "namespace": review.namespace, "uid": f"{review.namespace}/{name}"},
        }
        for review in reviews
        if (review.object["apiVersion"], review.kind) == (api_version, kind)
        for name in [str(mapping(review.object, "metadata").get("name"))]
    ]


async def _read_quotas(kube: Kube, cluster: Cluster) -> None:
    ledger, stored = cluster.listing.ledger, await unless_forbidden(kube.list_all(RESOURCE_QUOTAS))
    if stored is None:
        stored = []
        cluster.hidden.append("the ResourceQuotas of all namespaces")
        for namespace in sorted({each.review.namespace for each in cluster.applied}):
            own = await unless_forbidden(kube.list_all(object_path("v1", "resourcequotas", namespace=namespace)))
            cluster.hidden += [f"the ResourceQuotas of {namespace}"] * (own is None)
            stored += own or ()
    uids = {(q["metadata"]["namespace"], q["metadata"]["name"]): q["metadata"]["uid"] for q in stored}
    for quota in (*stored, *_of_kind(cluster, "v1", "ResourceQuota")):
        metadata = quota["metadata"]
        uid = uids.get((metadata["namespace"], metadata["name"]), metadata["uid"])
        ledger.observe_quota({**quota, "metadata": {**metadata, "uid": uid}})


async def _read_limit_ranges(kube: Kube, cluster: Cluster) -> None:
    written = {each["metadata"]["namespace"] for each in _of_kind(cluster, "v1", "LimitRange")}
    for namespace in {each.review.namespace for each in cluster.applied} - written:
        if await unless_forbidden(kube.list_all(object_path("v1", "limitranges", namespace=namespace))) == []:
            cluster.without_defaults.add(namespace)


async def _read_gang_sizes(kube: Kube, cluster: Cluster, namespace: str) -> None:
    ledger = cluster.listing.ledger
    known, conventions = ledger.gangs.size_elsewhere, {kind.convention for kind in group_kinds(ledger.settings)}
    # Which groups the manifests name shows only once their sizes are known, so all of their namespaces' are read.
    homes = {each.review.namespace for each in cluster.applied}
    if await load_gang_sizes(kube, ledger, [Gang(home, each, "") for home in homes for each in conventions]):
        cluster.hidden.append("pod groups")
    listed = ledger.gangs.size_elsewhere
    written = offline_context(ledger.settings, (), (each.manifest.value for each in cluster.applied), namespace).cluster
    ledger.gangs.size_elsewhere = lambda gang: written.gang_size(gang) or listed(gang) or known(gang)
    waiting = [gang for gang, state in ledger.gangs.states.items() if state.waiting]
    cluster.succeeded = await count_finished(kube, ledger, waiting)


async def _read_stored(kube: Kube, cluster: Cluster, applied: Applied) -> None:
    """Turns the creation of a workload that exists into its update."""
    review, settings = applied.review, cluster.listing.ledger.settings
    name, api_version = mapping(review.object, "metadata").get("name"), review.object["apiVersion"]
    if not isinstance(name, str) or not name.strip("."):
        return
    neighbours = (pod for pod in cluster.listing.pods.values() if pod["metadata"]["namespace"] == review.namespace)
    if (review.group, review.kind) == ("", "Pod"):
        applied.pods = [pod for pod in neighbours if pod["metadata"]["name"] == name]
        return
    kind = workload_kind(review.group, review.kind, settings)
    if kind is None or not _API_VERSION.fullmatch(api_version):
        return
    try:
        stored = await unless_forbidden(kube.get(object_path(api_version, kind.resource, name, review.namespace)))
    except NotFound:
        return
    if stored is None:
        cluster.hidden.append(f"{applied.manifest.title} in {review.namespace} (it is counted as new)")
        return
    update = replace(review, object=as_applied(review.object, stored), old_object=stored, operation="UPDATE")
    present = (await with_present(kube, replace(update, dry_run=True), settings, REQUEST_SECONDS)).present
    applied.review = replace(update, present=present)
    if present is None:
        descent = _Descent(kube, cluster, stored)
        applied.pods = [pod for pod in neighbours if await descent.has(pod)]


class _Descent:
    """Tells which objects a workload controls, through any others. Controllers name those after the workload."""

    def __init__(self, kube: Kube, cluster: Cluster, workload: Json) -> None:
        self._kube, self._hidden, self._metadata = kube, cluster.hidden, workload["metadata"]
        self._known: dict[str, bool] = {self._metadata["uid"]: True}

    async def has(self, obj: Json | Object, depth: int = 1) -> bool:
        if not (owner := controller_of(obj)):
            return False
        if owner["uid"] not in self._known:
            self._known[owner["uid"]] = False
            is_related = owner["name"].startswith(self._metadata["name"]) and depth < _MOST_OWNERS
            # The object's author wrote these, and they become part of a path.
            if is_related and _API_VERSION.fullmatch(owner["apiVersion"]) and owner["kind"].isalnum():
                plural, namespace = f"{owner['kind'].lower()}s", self._metadata["namespace"]
                try:
                    path = object_path(owner["apiVersion"], plural, owner["name"], namespace)
                    parent = await unless_forbidden(self._kube.get(path))
                except NotFound:
                    return False
                self._hidden += [f"{plural} in {namespace} (their pods may count twice)"] * (parent is None)
                self._known[owner["uid"]] = parent is not None and await self.has(parent, depth + 1)
        return self._known[owner["uid"]]
