"""The settings file: the one source of names for the webhook, the scheduler and the plugin."""

import difflib
import hashlib
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, Field, StringConstraints, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from gpuslice.core import names
from gpuslice.core.documents import load_documents
from gpuslice.core.errors import GpusliceError, quoted
from gpuslice.core.settings.admission import AdmissionSettings
from gpuslice.core.settings.base import Section
from gpuslice.core.settings.dialects import Dialect, Preset, Role, presets
from gpuslice.core.settings.plugin import PluginSettings
from gpuslice.core.settings.pools import ConsolidationSettings, Pool, check_apart

_DNS_NAME = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*"
_RESOURCE_NAME = rf"^{_DNS_NAME}/[A-Za-z0-9]([-A-Za-z0-9_.]{{0,61}}[A-Za-z0-9])?$"

SchedulerName = Annotated[str, StringConstraints(pattern=f"^{_DNS_NAME}$", max_length=253)]
ResourceName = Annotated[str, StringConstraints(pattern=_RESOURCE_NAME)]


class SettingsError(GpusliceError):
    """The settings are invalid. Each line of the message names a key and its fix."""


class DialectSettings(Section):
    base: Preset
    count: ResourceName | None = None
    memory: ResourceName | None = None
    memory_percent: ResourceName | None = None
    cores: ResourceName | None = None
    priority: ResourceName | None = None
    memory_unit_mib: int | None = Field(default=None, ge=1, le=1024)

    @model_validator(mode="before")
    @classmethod
    def _preset_by_name(cls, value: Any) -> Any:
        return {"base": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _renames_are_usable(self) -> Self:
        roles = presets()[self.base].resources
        for role, name in self._renames().items():
            if role not in roles:
                raise ValueError(f"{role}: the {self.base} dialect has no such resource; it has {', '.join(roles)}")
            if name.startswith((names.PREFIX, "requests.")) or "kubernetes.io/" in name:
                raise ValueError(f"{role}: {name} is a reserved name; use a domain of your own")
        return self

    def _renames(self) -> dict[Role, str]:
        written = self.model_dump(by_alias=True, exclude_none=True)
        return {role: written[role] for role in get_args(Role) if role in written}

    def resolve(self) -> Dialect:
        preset = presets()[self.base]
        unit = self.memory_unit_mib or preset.memory_unit_mib
        return Dialect(self.base, {**preset.resources, **self._renames()}, unit)


class NominationSettings(Section):
    enabled: bool = True
    # On fewer nodes, kube-scheduler's scan costs less than the write that would spare it.
    min_nodes: int = Field(default=500, ge=1)


class Settings(Section):
    scheduler_name: SchedulerName = "gpuslice"
    dialects: tuple[DialectSettings, ...] = Field(default=(DialectSettings(base="hami"),))
    whole_gpu_pods: Literal["ignore", "claim"] = "ignore"
    scheduler_aliases: tuple[SchedulerName, ...] = ()
    ignored_schedulers: tuple[SchedulerName, ...] = ()
    never_fits: Literal["deny", "warn"] = "deny"
    max_pods_per_gpu: int = Field(default=32, ge=1, le=1024)
    headroom_mib: int = Field(default=0, ge=0)
    # What quota charges for a percentage or a whole card while no eligible card is known.
    assumed_card_mib: int = Field(default=81920, ge=1, le=2**24)
    policy: Literal["pack", "spread"] = "pack"
    preemption: bool = True
    # Room is saved for the pod or gang that has waited longest, once that is this long. With null, never.
    reserve_after_seconds: int | None = Field(default=None, ge=0, le=31_536_000)
    # Kinds whose pods form gangs with no annotation. Some create workers only once the leader runs, so it is a choice.
    gangs_from: tuple[Literal["LeaderWorkerSet", "JobSet"], ...] = ()
    # The bound members of a gang are evicted when the others could not be bound for this long.
    partial_gang_seconds: int = Field(default=30, ge=1, le=3600)
    # A plan of moves stops when a replacement takes longer than this to be placed, or then to be Ready.
    move_timeout_seconds: int = Field(default=600, ge=1, le=86_400)
    device_plugin: Literal["gpuslice", Preset] = "gpuslice"
    # With another system's plugin: nodes may also run ours, so a cluster can change over one node at a time.
    moving_to_own_plugin: bool = False
    # With another system's plugin: a pod that kubelet has not admitted this long after its Binding is evicted.
    handover_seconds: int = Field(default=30, ge=1, le=3600)
    nomination: NominationSettings = NominationSettings()
    admission: AdmissionSettings = AdmissionSettings()
    plugin: PluginSettings = PluginSettings()
    pools: tuple[Pool, ...] = ()
    consolidation: ConsolidationSettings = ConsolidationSettings()

    @field_validator("dialects")
    @classmethod
    def _each_name_has_one_meaning(cls, dialects: tuple[DialectSettings, ...]) -> tuple[DialectSettings, ...]:
        if not dialects:
            raise ValueError("list at least one dialect, such as [hami]")
        seen: dict[str, str] = {}
        for position, dialect in enumerate(dialects):
            for role, name in dialect.resolve().resources.items():
                key = f"dialects[{position}].{role}"
                if seen.setdefault(name, key) != key:
                    raise ValueError(f"{name} is both {seen[name]} and {key}; rename or remove one")
        return dialects

    @model_validator(mode="after")
    def _nothing_clashes(self) -> Self:
        seen = {"default-scheduler": "Kubernetes' own scheduler"}
        for key, schedulers in (
            ("schedulerName", (self.scheduler_name, self.dra_scheduler_name)),
            ("schedulerAliases", self.scheduler_aliases),
            ("ignoredSchedulers", self.ignored_schedulers),
        ):
            for name in schedulers:
                if name in seen:
                    raise ValueError(f"{key}: {name} is already {seen[name]}; use another name or remove it")
                seen[name] = "ours, for pods with claims" if name == self.dra_scheduler_name else f"given in {key}"
        if self.device_plugin == "gpuslice":
            if self.moving_to_own_plugin:
                raise ValueError("movingToOwnPlugin: it needs devicePlugin to name the plugin being replaced")
        elif all(dialect.base != self.device_plugin for dialect in self.dialects):
            raise ValueError(f"devicePlugin: {self.device_plugin} serves only its own dialect; add it to dialects")
        if self.plugin.enforce and not self.uses_own_plugin:
            fix = "remove this key, or set movingToOwnPlugin"
            raise ValueError(f"plugin.enforce: only our own device plugin enforces; {fix}")
        return self

    @model_validator(mode="after")
    def _pools_are_usable(self) -> Self:
        check_apart(self.pools)
        if self.consolidation.enabled and not self.pools:
            raise ValueError("consolidation.enabled: it empties only the nodes of pools; declare one under pools")
        for position, pool in enumerate(self.pools):
            if pool.memory_mib <= self.headroom_mib:
                cause = f"headroomMiB leaves nothing of {pool.memory_mib} MiB; write the size of one card in MiB"
                raise ValueError(f"pools[{position}].memoryMiB: {cause}")
            if ours := sorted(pool.resources.keys() & self.managed_resources):
                raise ValueError(f"pools[{position}].resources: {ours[0]} follows from gpus and memoryMiB; remove it")
        return self

    @cached_property
    def served_dialects(self) -> tuple[Dialect, ...]:
        return tuple(dialect.resolve() for dialect in self.dialects)

    @cached_property
    def resources(self) -> Mapping[str, tuple[Dialect, Role]]:
        """Every resource name that users of this install may write, with its meaning."""
        return {name: (d, role) for d in self.served_dialects for role, name in d.resources.items()}

    @cached_property
    def managed_resources(self) -> frozenset[str]:
        """The resources that kube-scheduler leaves to the allocator."""
        return frozenset((*self.resources, names.SLOT, names.TOTAL_MEMORY))

    @property
    def dra_scheduler_name(self) -> str:
        """The one profile of our kube-scheduler that allocates DRA devices; see gpuslice.core.dra."""
        return f"{self.scheduler_name}-dra"

    @cached_property
    def our_schedulers(self) -> frozenset[str]:
        return frozenset((self.scheduler_name, self.dra_scheduler_name, *self.scheduler_aliases))

    @property
    def claims_whole_gpus(self) -> bool:
        # Another system's plugin would hand a pod that bypassed us the card meant for a pod that did not.
        return self.whole_gpu_pods == "claim" or self.device_plugin != "gpuslice"

    @property
    def uses_own_plugin(self) -> bool:
        return self.device_plugin == "gpuslice" or self.moving_to_own_plugin

    @property
    def lists_whole_gpus(self) -> bool:
        """Whether our device plugin registers nvidia.com/gpu. That is safe only if every pod that names it is ours."""
        is_served = self.whole_gpu_pods == "claim" and names.WHOLE_GPU in self.resources
        return is_served and self.device_plugin == "gpuslice" and self.plugin.list_whole_gpus

    @property
    def offers_mig(self) -> bool:
        return self.plugin.mig and self.uses_own_plugin

    @cached_property
    def digest(self) -> str:
        """A short hash that is equal for equal settings, however the file was written."""
        return self._digest_without(set())

    @cached_property
    def plugin_digest(self) -> str:
        """`digest` without the settings of scaling. The chart restarts no device plugin for those."""
        return self._digest_without({"pools", "consolidation", "move_timeout_seconds"})

    def _digest_without(self, fields: set[str]) -> str:
        return hashlib.sha256(self.model_dump_json(exclude=fields, exclude_defaults=True).encode()).hexdigest()[:12]


def parse_settings(data: bytes, source: str) -> Settings:
    """Reads a settings file's bytes. `source` names the file in errors."""
    documents = load_documents(data, source)
    if len(documents) > 1:
        raise SettingsError(f"{source}:{documents[1].line}: settings are one YAML document; merge this one into it")
    if not documents:
        return Settings()
    return _validated(documents[0].value, lambda location: f"{source}:{documents[0].line_of(location)}")


def settings_from(value: object, source: str = "settings") -> Settings:
    return _validated(value, lambda _: source)


def _validated(value: object, where: Callable[[tuple[int | str, ...]], str]) -> Settings:
    try:
        return Settings.model_validate(value)
    except ValidationError as error:
        raise SettingsError("\n".join(f"{where(d['loc'])}: {_explain(d)}" for d in error.errors())) from None


def _explain(detail: ErrorDetails) -> str:
    location = detail["loc"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{quoted(part)[1:-1]}" for part in location).lstrip(".")
    if detail["type"] == "extra_forbidden":
        known = _keys_at(location[:-1])
        close = difflib.get_close_matches(str(location[-1]), known, n=1)
        cause = f"unknown key; did you mean {close[0]}?" if close else f"unknown key; the keys are {', '.join(known)}"
    elif detail["type"] == "value_error":
        cause = detail["msg"].removeprefix("Value error, ")
    elif detail["type"] == "missing":
        cause = "this key is required"
    else:
        cause = f"{quoted(detail['input'])} is not valid; {_expectation(detail)}"
    return f"{key}: {cause}" if key else cause


def _expectation(detail: ErrorDetails) -> str:
    if detail["type"] == "string_pattern_mismatch" and detail["ctx"]["pattern"] == _RESOURCE_NAME:
        return "write a resource name with a domain, such as example.com/gpu-memory"
    if detail["type"] == "string_pattern_mismatch" and _DNS_NAME in detail["ctx"]["pattern"]:
        return "use lower-case letters, digits, '-' and '.'"
    plainly = {"tuple_type": "write a list, such as [a, b]", "model_type": "write keys and values"}
    plainly["dict_type"] = plainly["model_type"]
    return plainly.get(detail["type"], detail["msg"].replace("Input", "it"))


def _keys_at(location: tuple[int | str, ...]) -> list[str]:
    section: type[BaseModel] = Settings
    for key in location:
        for field in section.model_fields.values():
            if field.alias == key:
                kinds = (field.annotation, *get_args(field.annotation))
                section = next((k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)), section)
                break
    return [str(field.alias) for field in section.model_fields.values()]
