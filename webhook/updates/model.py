"""A change to a workload, and what its controller makes of it, in terms that are the same for every kind."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpuslice.core.cluster_view import Turnover
from gpuslice.core.errors import Finding
from gpuslice.core.objects import Object, Pod
from gpuslice.core.pods import controller_of
from gpuslice.core.rawjson import Json, mapping
from webhook.review import Present
from webhook.templates.template import PodTemplate

# No preview counts further than this.
_MOST_PLACED = 100_000


@dataclass(frozen=True, slots=True)
class Change:
    workload: Json
    # Empty when the workload is being created.
    old: Json
    template: PodTemplate
    # The template that the old workload has at the same path.
    old_template: PodTemplate | None
    present: Present

    @property
    def spec(self) -> Json:
        return mapping(self.workload, "spec")

    @property
    def status(self) -> Json:
        return mapping(self.old, "status")

    @property
    def has_new_template(self) -> bool:
        return self.spec.get("template") != mapping(self.old, "spec").get("template")

    def own(self, objects: Iterable[Object]) -> list[Object]:
        """Those of the objects that the workload controls."""
        uid = mapping(self.old, "metadata").get("uid")
        return [each for each in objects if uid and controller_of(each).get("uid") == uid]


class Stall(NamedTuple):
    """Why a rollout will not finish, and what to do about it at the field `path`."""

    path: str
    cause: str
    fix: str

    @property
    def warning(self) -> Finding:
        return Finding(self.path, f"this rollout will stall: {self.cause}; {self.fix}")


@dataclass(frozen=True, slots=True)
class Rollout:
    """How a controller gets from the pods that a workload has to those that it wants."""

    replicas: int
    # Pods that stay as they are, placed or not.
    current: Sequence[Pod] = ()
    # Pods that go whether or not a new one runs.
    leaving: Sequence[Pod] = ()
    # Pods that go as new ones start to run, in this order.
    outdated: Sequence[Pod] = ()
    # How many replicas may be missing meanwhile. None if no outdated pod goes until every new one runs.
    unavailable: int | None = None
    # The field that decides when outdated pods go, and what to do if they are in the way. In the fix,
    # `{unavailable}` stands for the least number of missing replicas that would do.
    strategy_path: str = "spec"
    fix: str = ""
    # The controller first brings the outdated pods up to `replicas`, and these take as much as the new ones.
    grows_first: bool = False
    # One pod for each node, in place of `replicas`. Takes the number of nodes, and returns `unavailable`.
    per_node: Callable[[int], int] | None = None
    # What holds the controller up, room or no room.
    blocker: Stall | None = None
    remarks: Sequence[str] = ()
    not_considered: Sequence[str] = ()
    # How many pods beyond `replicas` a rolling update may add. None where pods are replaced in place, or all at once.
    surge: int | None = None

    @property
    def placed(self) -> int:
        return sum(map(is_placed, self.current))

    @property
    def needed(self) -> int:
        """How many pods have yet to find room."""
        return max(0, self.replicas - self.placed)

    def turnover(self, unavailable: int | None) -> Turnover:
        """Which pods go when, if that many replicas may be missing."""
        leaving, outdated = uids(self.leaving), uids(self.outdated)
        waiting = uids(pod for pod in (*self.current, *self.outdated, *self.leaving) if not is_placed(pod))
        if unavailable is None or not outdated:
            return Turnover(leaving, waiting=waiting)
        spare = len(outdated) - self.needed + unavailable
        if spare >= 0:
            return Turnover(leaving + outdated[:spare], outdated[spare:], waiting=waiting)
        return Turnover(leaving, ("",) * min(-spare, _MOST_PLACED) + outdated, waiting=waiting)


class Sorted(NamedTuple):
    current: list[Pod]
    outdated: list[Pod]
    terminating: list[Pod]


def sort_pods(pods: Iterable[Pod], is_current: Callable[[Pod], bool]) -> Sorted:
    found = Sorted([], [], [])
    for pod in pods:
        terminating = "deletionTimestamp" in pod["metadata"]
        (found.terminating if terminating else found.current if is_current(pod) else found.outdated).append(pod)
    return found


def uids(pods: Iterable[Pod]) -> tuple[str, ...]:
    return tuple(pod["metadata"]["uid"] for pod in pods)


def is_placed(pod: Pod) -> bool:
    return bool(pod["spec"].get("nodeName"))


def label(pod: Pod, key: str) -> str:
    return pod["metadata"].get("labels", {}).get(key, "")


def count(value: Any, default: int, of: int = 0, *, round_up: bool = False) -> int:
    """Reads a number, or a percentage `of` another. A custom resource may hold anything, and then it is `default`."""
    text = str(value)
    digits = text.removesuffix("%")
    if not (digits.isascii() and digits.isdigit() and len(digits) <= 10):
        return default
    return int(digits) if digits == text else (int(digits) * of + 99 * round_up) // 100
