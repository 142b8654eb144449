"""Checks a ResourceQuota on GPU memory. Only `gpuslice check` sees one."""

from collections.abc import Iterator

from gpuslice.core import names
from gpuslice.core.errors import Finding
from gpuslice.core.rawjson import Json
from gpuslice.core.request.shares import BYTES_FROM
from gpuslice.core.settings.install import Settings
from webhook.mutation.quota import amount_of


def quota_warnings(hard: Json, settings: Settings) -> Iterator[Finding]:
    """Warns of ResourceQuota mistakes that Kubernetes accepts: an ignored key, or memory without a unit."""
    counted = f"requests.{names.TOTAL_MEMORY}"
    for key, value in hard.items():
        name = key.removeprefix("limits.")
        if name == names.TOTAL_MEMORY or name in settings.resources:
            # HAMi reads limits.nvidia.com/gpumem itself, so such quotas come along from there.
            is_memory = name == names.TOTAL_MEMORY or settings.resources[name][1] in ("memory", "memoryPercent")
            instead = f"{counted}, with a unit" if is_memory else f"requests.{name}"
            yield Finding(f"spec.hard[{key}]", f"Kubernetes ignores this key, so it caps nothing; write {instead}")
        elif key == counted and (amount := amount_of(value)) and amount < BYTES_FROM:
            yield Finding(f"spec.hard[{key}]", f"this is {amount} bytes; add a unit, such as {amount}Mi")
