"""Stores and withdraws the one plan of moves. Of two writers at once, exactly one succeeds."""

from collections.abc import Callable

from gpuslice.core import names
from gpuslice.core.errors import GpusliceError
from gpuslice.core.move_plan import PLAN_KEY, PROGRESS_KEY, MovePlan, StoredPlan, stored_plan_of
from gpuslice.core.names import Install
from gpuslice.core.rawjson import Json
from gpuslice.core.stored import FormatError
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import Conflict, NotFound

APPLY_PATCH = "application/apply-patch+yaml"
_ATTEMPTS = 5


class AnotherPlanRuns(GpusliceError):
    def __init__(self, stored: StoredPlan) -> None:
        super().__init__(f"{stored.plan}, is not over, and only one plan runs at a time")
        self.stored = stored


def config_maps_path(install: Install) -> str:
    return f"/api/v1/namespaces/{install.namespace}/configmaps"


def moves_path(install: Install) -> str:
    return f"{config_maps_path(install)}/{install.moves_config_map}"


async def owned_by_install(kube: Kube, install: Install) -> list[Json]:
    """The owners of an object that the chart does not ship, so that nothing reverts it and an uninstall removes it."""
    owner = (await kube.get(f"{config_maps_path(install)}/{install.settings_config_map}"))["metadata"]
    return [{"apiVersion": "v1", "kind": "ConfigMap", "name": owner["name"], "uid": owner["uid"]}]


async def store_plan(kube: Kube, install: Install, plan: MovePlan) -> Json:
    """Writes the plan in place of one that is over, and returns the ConfigMap. Raises AnotherPlanRuns."""
    for _ in range(_ATTEMPTS - 1):
        try:
            return await _store(kube, install, plan)
        except (Conflict, NotFound):
            continue
    return await _store(kube, install, plan)


async def _store(kube: Kube, install: Install, plan: MovePlan) -> Json:
    current = await kube.find(moves_path(install))
    if (stored := stored_plan_of(current, install)) and not stored.is_over:
        raise AnotherPlanRuns(stored)
    metadata: Json = {
        "name": install.moves_config_map,
        "labels": {names.MOVES: install.name},
        "ownerReferences": await owned_by_install(kube, install),
    }
    if current is None:
        # RBAC can limit an apply to one name, unlike a POST. As each plan has its own manager, a second one conflicts.
        body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {PLAN_KEY: plan.encode()}}
        patch = kube.patch(moves_path(install), body, APPLY_PATCH, {"fieldManager": f"gpuslice-{plan.id}"})
    else:
        metadata["resourceVersion"] = current["metadata"]["resourceVersion"]
        # What is in an object that admission has not seen must not come to count along with the label.
        unchecked = {} if stored else dict.fromkeys(current.get("data") or ())
        data = {**unchecked, PLAN_KEY: plan.encode(), PROGRESS_KEY: None}
        patch = kube.patch(moves_path(install), {"metadata": metadata, "data": data})
    written: Json = await patch
    return written


async def withdraw_plan(kube: Kube, install: Install, is_meant: Callable[[StoredPlan], bool] | None = None) -> str:
    """Deletes the plan unless it is over or is not the one meant. Returns what it was, or "" if nothing was deleted."""
    while current := await kube.find(moves_path(install)):
        try:
            stored = stored_plan_of(current, install)
        except FormatError:
            what = "" if is_meant else "a plan that cannot be read"
        else:
            what = str(stored.plan) if stored and not stored.is_over and (not is_meant or is_meant(stored)) else ""
        unchanged = {"preconditions": {"resourceVersion": current["metadata"]["resourceVersion"]}}
        try:
            if what:
                await kube.delete(moves_path(install), unchanged)
            return what
        except (Conflict, NotFound):
            continue
    return ""
