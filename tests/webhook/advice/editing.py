"""An object in a cluster, what admission says of it, and the edits that a user or an operator can make."""

import json
from dataclasses import dataclass, field

from gpuslice.core.settings.install import settings_from
from tests.builders import node
from tests.webhook.objects import device_class
from tests.webhook.reviews import admit, context_of
from webhook.offline import check_manifest, offline_context

# What the user is taken to want, where the advice leaves the amount to them.
WANTED_MIB = 2048
_WANTED = {"count": 1, "memoryPercent": 25, "cores": 30}
_IN_A_CONTAINER = ("resources", "env", "securityContext", "args", "command")


@dataclass
class Case:
    obj: dict
    settings: dict = field(default_factory=dict)
    # Nodes and bound pods.
    cluster: list = field(default_factory=lambda: [node("n", 16384, 16384)])
    # The extended resource of each DeviceClass.
    classes: dict = field(default_factory=dict)
    quotas: list = field(default_factory=list)
    # Further arguments of `admit`.
    review: dict = field(default_factory=dict)
    # As `gpuslice check` sees it.
    offline: bool = False
    # How many answers it takes. More than one only where a mistake hides what is wrong behind it.
    rounds: int = 1
    # Words of a warning that rightly outlasts the advice.
    stays: str | None = None
    # A node on which a DaemonSet's pod may still wait.
    waits_on: str | None = None

    def answer(self):
        if self.offline:
            pools = context_of(node("no-gpu"), **self.settings).cluster
            return check_manifest(self.obj, offline_context(settings_from(self.settings), (), pools=pools), "default")
        context = context_of(*self.cluster, quotas=self.quotas, **self.settings)
        for name, resource in self.classes.items():
            context.cluster.observe_device_class(device_class(name, resource, uid=name))
        return admit(self.obj, context, dry_run=True, **self.review)[1]

    def copy(self):
        """Through JSON, so that no two parts of the object are one."""
        own = {key: json.loads(json.dumps(getattr(self, key))) for key in ("obj", "settings", "classes", "quotas")}
        return Case(**{**vars(self), **own})


def dicts_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from dicts_in(item)


class Edit:
    """Changes a case at and around the field that one finding names."""

    def __init__(self, case, finding):
        self.case, self.message, self.keys = (
            case,
            finding.message,
            tuple(k if isinstance(k, int) else str.__str__(k) for k in finding.keys),
        )
        self.key = self.keys[-1]
        self.names = settings_from(case.settings).resources

    def at(self, keys):
        value = self.case.obj
        for key in keys:
            value = value[key] if isinstance(key, int) else value.setdefault(key, {})
        return value

    @property
    def owner(self):
        return self.at(self.keys[:-1])

    @property
    def spec(self):
        return next(each for each in dicts_in(self.case.obj) if "containers" in each)

    @property
    def annotations(self):
        pod = next(each for each in dicts_in(self.case.obj) if each.get("spec") is self.spec)
        return pod.setdefault("metadata", {}).setdefault("annotations", {})

    @property
    def container(self):
        """The container that the finding is in, or else the first."""
        ends = [n for n, key in enumerate(self.keys) if key in _IN_A_CONTAINER]
        found = self.at(self.keys[: ends[0]]) if ends else {}
        return found if "image" in found or "modelFormat" in found else self.spec["containers"][0]

    @property
    def limits(self):
        return self.container.setdefault("resources", {}).setdefault("limits", {})

    def _owners(self):
        """A resource is changed in limits and in requests alike."""
        if self.keys[-2:-1] in (("limits",), ("requests",)):
            return [amounts for amounts in self.at(self.keys[:-2]).values() if self.key in amounts]
        return [self.owner]

    def set(self, value):
        for owner in self._owners() or [self.owner]:
            owner[self.key] = value

    def remove(self):
        value = None
        for owner in self._owners():
            value = owner.pop(self.key) if isinstance(owner, list) else owner.pop(self.key, None)
        return value

    def rename(self, name):
        for owner in self._owners():
            owner[name] = owner.pop(self.key)
        self.keys, self.key = (*self.keys[:-1], name), name

    def wanted(self, name):
        """A sensible amount of a resource. It fails for a name that the install does not serve."""
        dialect, role = self.names[name]
        return WANTED_MIB // dialect.memory_unit_mib if role == "memory" else _WANTED[role]

    def ask(self, name, amount=None):
        self.limits[name] = str(amount or self.wanted(name))

    def drop(self, unwanted):
        """Removes the container's resources that `unwanted` is true of."""
        for amounts in self.container["resources"].values():
            for name in [*filter(unwanted, amounts)]:
                del amounts[name]
