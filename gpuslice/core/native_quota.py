"""The keys of a ResourceQuota that Kubernetes itself counts, and over which it refuses to create a pod."""

import re
from typing import NamedTuple

from gpuslice.core import names
from gpuslice.core.quantity import MIB, quantity_or_none
from gpuslice.core.quota import Cap, CapUse
from gpuslice.core.quota_scopes import PodScope, ScopeError, ScopeRequirement, read_scopes
from gpuslice.core.rawjson import Json, mapping

CHARGED = f"requests.{names.TOTAL_MEMORY}"
_ABOUT_PODS = re.compile(
    r"(count/)?pods|(limits\.|requests\.)?(cpu|memory|ephemeral-storage)|(requests\.)?hugepages-.*|requests\..*/.*"
)


class NativeQuota(NamedTuple):
    scopes: tuple[ScopeRequirement, ...]
    # The cap on what the webhook charges pods for GPU memory, with Kubernetes' own count.
    charged: CapUse | None
    other_keys: tuple[str, ...]
    name: str = ""
    # Those of the other keys whose amounts can be read, in thousandths.
    hard_milli: tuple[tuple[str, int], ...] = ()
    # A key of which more is used than it allows, as after it was lowered. A pod that ends is then not replaced.
    exceeded: str = ""

    def covers(self, pod: PodScope) -> bool:
        return all(requirement.matches(pod) for requirement in self.scopes)


def read_native(quota: Json) -> NativeQuota | None:
    """None if Kubernetes counts nothing of a pod against this quota, or would refuse the quota."""
    spec = mapping(quota, "spec")
    keys = [key for key in map(str, mapping(spec, "hard")) if _ABOUT_PODS.fullmatch(key)]
    try:
        scopes = read_scopes(spec)
    except ScopeError:
        return None
    charged, name = None, str(mapping(quota, "metadata").get("name") or "")
    if (hard := quantity_or_none(mapping(spec, "hard").get(CHARGED))) is not None and hard >= 0:
        used = quantity_or_none(mapping(quota, "status", "used").get(CHARGED)) or 0
        charged = CapUse(Cap(name, CHARGED, "memory", min(hard // MIB, 2**62), scopes), -(-used // MIB))
    others = {key: quantity_or_none(spec["hard"].get(key)) for key in keys if key != CHARGED}
    amounts = tuple((key, int(amount * 1000)) for key, amount in others.items() if amount is not None and amount >= 0)
    use = mapping(quota, "status", "used")
    over = (key for key in keys if (quantity_or_none(use.get(key)) or 0) > (quantity_or_none(spec["hard"][key]) or 0))
    return NativeQuota(scopes, charged, tuple(others), name, amounts, next(over, "")) if keys else None
