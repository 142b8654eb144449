"""Reads the cluster's DeviceClasses. Kubernetes before 1.34 has none that answer for a resource."""

from allocator.query.view import LedgerView
from gpuslice.core.dra import API_VERSION
from gpuslice.core.objects import Object
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import NotFound
from gpuslice.kube.optional import OptionalReflector
from gpuslice.kube.paths import object_path

DEVICE_CLASSES = object_path(API_VERSION, "deviceclasses")


async def list_device_classes(kube: Kube) -> list[Object]:
    try:
        return await kube.list_all(DEVICE_CLASSES)
    except NotFound:
        return []


async def follow_device_classes(kube: Kube, view: LedgerView) -> None:
    """Watches DeviceClasses, from when the cluster serves them, which may be only after an upgrade."""
    await OptionalReflector(
        kube, [API_VERSION], "deviceclasses", view.observe_device_class, view.forget_device_class
    ).run()
