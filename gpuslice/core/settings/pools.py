"""The `pools` and `consolidation` sections of the settings: the nodes that an autoscaler adds and removes."""

import re
from collections.abc import Mapping
from itertools import combinations
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, field_validator, model_validator

from gpuslice.core.errors import quoted
from gpuslice.core.inventory import MOST_CARDS
from gpuslice.core.quantity import quantity_or_none, scaled
from gpuslice.core.settings.base import Section

HOSTNAME = "kubernetes.io/hostname"
_DNS_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_WORD = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_KEY_SHAPE = rf"({_DNS_LABEL}(\.{_DNS_LABEL})*/)?{_WORD}"
_WORD_RULE = "use at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"


def _key(key: str) -> str:
    if len(key.rpartition("/")[0]) > 253 or not re.fullmatch(_KEY_SHAPE, key):
        raise ValueError(f"{quoted(key)} is not a valid key; write a name such as pool or example.com/pool")
    return key


def _value(value: object) -> object:
    if isinstance(value, bool | int | float):
        raise ValueError(f'YAML does not read this value as text; put it in quotes, as in "{str(value).lower()}"')
    if isinstance(value, str) and value and not re.fullmatch(_WORD, value):
        raise ValueError(f"{quoted(value)} is not a label value; {_WORD_RULE}")
    return value


def _quantity(value: object) -> str:
    amount = quantity_or_none(value)
    if amount is None or amount <= 0:
        raise ValueError(f"{quoted(value)} is not a quantity above zero; write one such as 8, 7500m or 60Gi")
    return str(value).strip()


# The schemas let Helm refuse what the validators would, before it has installed anything.
Name = Annotated[str, WithJsonSchema({"type": "string", "pattern": f"^{_DNS_LABEL}$"})]
Key = Annotated[str, AfterValidator(_key), WithJsonSchema({"type": "string", "pattern": f"^{_KEY_SHAPE}$"})]
Value = Annotated[str, BeforeValidator(_value), WithJsonSchema({"type": "string", "pattern": f"^({_WORD})?$"})]
_AMOUNT = r"^\+?([0-9.]*[1-9][0-9.]*)([KMGTPE]i|[eE][-+]?[0-9]+|[numkMGTPE])?$"
Quantity = Annotated[
    str,
    BeforeValidator(_quantity),
    WithJsonSchema({"type": ["string", "number"], "pattern": _AMOUNT, "exclusiveMinimum": 0}),
]


class Toleration(Section):
    """A toleration as a pod writes it. It stands for one taint of the pool's nodes."""

    key: Key
    operator: Literal["Equal", "Exists"] = "Equal"
    value: Value = ""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.operator == "Exists" and self.value:
            raise ValueError("value: the operator Exists takes none; remove the operator, or the value")
        return self


class Pool(Section):
    """Equal GPU nodes that an autoscaler can add."""

    name: Name
    # Picks the pool's nodes, and no others.
    node_selector: dict[str, Value] = Field(json_schema_extra={"minProperties": 1})
    # Other labels that every node of the pool has, for pods that select by them.
    labels: dict[str, Value] = Field(default={})
    tolerations: tuple[Toleration, ...] = ()
    # The cards of one node, as its device plugin lists them.
    gpus: int = Field(ge=1, le=MOST_CARDS)
    model: str = Field(min_length=1, max_length=256)
    memory_mib: int = Field(ge=1, le=2**24)
    # What pods can have of a new node: its allocatable amounts, less what its DaemonSets request.
    cpu: Quantity
    memory: Quantity
    resources: dict[str, Quantity] = Field(default={})
    max_nodes: int = Field(ge=1, le=5000)
    # How long a node may take to come and list its cards. The default is that of Cluster Autoscaler and Karpenter.
    provision_seconds: int = Field(default=900, ge=1, le=86_400)
    # Cluster Autoscaler takes a node with only lower pods to be empty. It would remove each one added for them.
    min_priority: int = Field(default=-10, ge=-(2**31), lt=2**31)

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def cpu_milli(self) -> int:
        return scaled(self.cpu, 1000)

    @property
    def memory_bytes(self) -> int:
        return scaled(self.memory)

    @property
    def pod_tolerations(self) -> list[dict[str, Any]]:
        """The tolerations, ready for a pod's spec."""
        return [each.model_dump(by_alias=True, exclude_defaults=True) for each in self.tolerations]

    def selects(self, labels: Mapping[str, str]) -> bool:
        return self.node_selector.items() <= labels.items()

    @field_validator("name")
    @classmethod
    def _is_dns_label(cls, name: str) -> str:
        if not re.fullmatch(_DNS_LABEL, name):
            rule = "use at most 63 lower-case letters, digits and '-', with a letter or digit at each end"
            raise ValueError(f"{quoted(name)} cannot go into the names and labels of pods; {rule}")
        return name

    @field_validator("model", mode="before")
    @classmethod
    def _has_plain_spaces(cls, model: object) -> object:
        # A name pasted from a web page may have no-break spaces, and would differ unseen from the driver's.
        return " ".join(model.split()) if isinstance(model, str) else model

    @field_validator("node_selector", "labels", "resources")
    @classmethod
    def _has_valid_keys(cls, entries: dict[str, str]) -> dict[str, str]:
        if HOSTNAME in entries:
            raise ValueError(f"{HOSTNAME} differs on each node; use a label that all nodes of the pool have")
        # In order, so that the digest does not depend on how the file was written.
        return {_key(key): entries[key] for key in sorted(entries)}

    @model_validator(mode="after")
    def _describes_a_node(self) -> Self:
        if not self.node_selector:
            example = "{karpenter.sh/nodepool: gpu}"
            raise ValueError(f"nodeSelector: an empty one selects every node; name the pool's label, as in {example}")
        if twice := sorted(self.labels.keys() & self.node_selector.keys()):
            raise ValueError(f"labels: {twice[0]} is in nodeSelector already; remove it here")
        if own_key := sorted(self.resources.keys() & {"cpu", "memory"}):
            raise ValueError(f"resources: {own_key[0]} has a key of its own in the pool; remove it here")
        if self.memory_bytes < 10**7:
            raise ValueError(f"memory: {self.memory} is only {self.memory_bytes} bytes; add a unit, as in 60Gi")
        return self


class ConsolidationSettings(Section):
    """Whether the allocator empties the least-used nodes of pools, so that an autoscaler can remove them."""

    enabled: bool = False
    interval_seconds: int = Field(default=30, ge=1, le=86_400)
    max_moves_per_hour: int = Field(default=60, ge=1, le=10_000)
    # Younger pods are not moved, and younger nodes not emptied.
    min_age_seconds: int = Field(default=600, ge=0, le=30 * 86_400)
    # How long the autoscaler may take to remove an empty node.
    removal_seconds: int = Field(default=1800, ge=1, le=86_400)


def check_apart(pools: tuple[Pool, ...]) -> None:
    """Raises ValueError if two pools have one name, or if the nodes of one would also be in another."""
    for (first, one), (second, other) in combinations(enumerate(pools), 2):
        if one.name == other.name:
            raise ValueError(f"pools[{second}].name: {one.name} is also the name of pools[{first}]; rename one")
        for position, wide, narrow in ((first, one, other), (second, other, one)):
            if wide.selects(narrow.labels | narrow.node_selector):
                raise ValueError(
                    f"pools[{position}].nodeSelector: it also selects the nodes of pool {narrow.name}; "
                    f"add a label that only those of pool {wide.name} have"
                )
