"""Reads from the API server what the review of an update does not hold: the workload's pods, or the workload itself."""

import asyncio
import logging
from dataclasses import replace

from gpuslice.core.objects import Object
from gpuslice.core.rawjson import mapping
from gpuslice.core.settings.install import Settings
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import KubeError
from gpuslice.kube.paths import UNFINISHED, object_path, pod_path
from webhook.review import Present, Review
from webhook.updates.rollouts import controller_to_follow

# The hook waits 5 seconds, and an answer without the pods is better than none.
_SECONDS = 2.0
_MOST_OBJECTS = 1000
_SCALABLE = {
    ("apps/v1", "deployments"),
    ("apps/v1", "replicasets"),
    ("apps/v1", "statefulsets"),
    ("v1", "replicationcontrollers"),
}

log = logging.getLogger(__name__)


class _TooMany(Exception):
    pass


async def with_present(kube: Kube, review: Review, settings: Settings, seconds: float = _SECONDS) -> Review:
    """The review with the workload's pods, where it needs them and they can be read in time.

    The dry run of a Scale becomes that of its workload.
    """
    try:
        async with asyncio.timeout(seconds):
            if review.subresource == "scale" and review.dry_run and review.resource and review.resource in _SCALABLE:
                review = await _of_workload(kube, review, *review.resource)
            if (controller := controller_to_follow(review, settings)) is None:
                return review
            if not (selector := controller.selector(review.old_object)):
                return replace(review, present=Present())
            pods = await _list(kube, pod_path(review.namespace), labelSelector=selector, **UNFINISHED)
            path = object_path("apps/v1", "replicasets", namespace=review.namespace)
            replica_sets = await _list(kube, path, labelSelector=selector) if controller.has_replica_sets else []
            return replace(review, present=Present(pods, replica_sets))
    except (KubeError, TimeoutError, _TooMany) as error:
        log.info("cannot read a workload's pods", extra={"review": review.uid, "reason": repr(error)[:300]})
        return review


async def _of_workload(kube: Kube, scale: Review, api_version: str, plural: str) -> Review:
    name = str(mapping(scale.object, "metadata").get("name"))
    old = await kube.get(object_path(api_version, plural, name, scale.namespace))
    # Anyone who reaches our port can send a review, and only those who may read the workload know its UID.
    if old["metadata"]["uid"] != mapping(scale.old_object, "metadata").get("uid"):
        return scale
    new = {**old, "spec": {**old["spec"], "replicas": mapping(scale.object, "spec").get("replicas", 0)}}
    group = api_version.rpartition("/")[0]
    return replace(scale, object=new, old_object=old, kind=old["kind"], group=group, subresource="")


async def _list(kube: Kube, path: str, **selectors: str) -> list[Object]:
    found: list[Object] = []
    async for page in kube.pages(path, selectors):
        found += page["items"]
        if len(found) > _MOST_OBJECTS:
            raise _TooMany(f"more than {_MOST_OBJECTS} in {path}")
    return found
