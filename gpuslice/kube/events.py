"""Records Events on pods, nodes and our Deployment. A failure is only logged."""

import logging
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from gpuslice.kube.client import Kube
from gpuslice.kube.errors import KubeError
from gpuslice.kube.paths import object_path

log = logging.getLogger(__name__)


class Subject(NamedTuple):
    """An Event's involvedObject."""

    kind: Literal["Pod", "Node", "Deployment"]
    namespace: str
    name: str
    uid: str


async def record_event(
    kube: Kube, subject: Subject, reason: str, message: str, *, component: str, warning: bool = False
) -> bool:
    """Returns whether the Event was written."""
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    version = "apps/v1" if subject.kind == "Deployment" else "v1"
    event = {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": f"{subject.name[:200].rstrip('.-')}-"},
        "involvedObject": {"apiVersion": version, **subject._asdict()},
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message[:1024],
        "source": {"component": component},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        await kube.create(object_path("v1", "events", namespace=subject.namespace or "default"), event)
    except KubeError as error:
        log.warning("could not record the event %s on %s: %s", reason, subject.name, error)
        return False
    return True
