"""Writes one of a pod's conditions, and leaves the others as they are."""

from contextlib import suppress

from gpuslice.core.rawjson import Json
from gpuslice.kube.client import STRATEGIC_PATCH, Kube
from gpuslice.kube.errors import NotFound
from gpuslice.kube.paths import pod_path


async def set_condition(kube: Kube, namespace: str, name: str, uid: str, kind: str, fields: Json | None) -> None:
    """Makes the condition true with these fields, or with None removes it. A pod that has gone is no error."""
    written = {"status": "True", **fields} if fields else {"$patch": "delete"}
    patch = {"metadata": {"uid": uid}, "status": {"conditions": [{"type": kind, **written}]}}
    with suppress(NotFound):
        await kube.patch(f"{pod_path(namespace, name)}/status", patch, STRATEGIC_PATCH)
