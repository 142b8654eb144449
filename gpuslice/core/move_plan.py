"""The ConfigMap `<release>-moves`: the one plan that is being carried out, and how far it has come.

Whoever asks writes the plan. Only the allocator writes the progress. Deleting the object withdraws the plan.
"""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from enum import StrEnum

from gpuslice.core import names
from gpuslice.core.allocation import Grant
from gpuslice.core.names import Install
from gpuslice.core.rawjson import Json, mapping
from gpuslice.core.stored import Format, take

PLAN_FORMAT = Format(version=1)
PROGRESS_FORMAT = Format(version=1)
PLAN_KEY = "plan.json"
PROGRESS_KEY = "progress.json"
# Admission asks the API server about each of them, within one request.
MOST_MOVES = 500


class Asker(StrEnum):
    USER = "user"
    CONSOLIDATION = "consolidation"


class GoalKind(StrEnum):
    POD = "pod"
    NODE = "node"
    CARD = "card"


@dataclass(frozen=True, slots=True)
class PodRef:
    namespace: str
    name: str
    uid: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    def to_json(self) -> Json:
        return {"namespace": self.namespace, "name": self.name, "uid": self.uid}

    @classmethod
    def from_json(cls, value: object) -> "PodRef":
        """Reads a stored reference, or a pod's metadata."""
        return cls(take(value, "namespace", str), take(value, "name", str), take(value, "uid", str))


@dataclass(frozen=True, slots=True)
class Goal:
    """What the moves are for: room for `pod` on `node`, an empty `node`, or an empty `card` of it."""

    kind: GoalKind
    node: str
    pod: PodRef | None = None
    card: str = ""

    def __post_init__(self) -> None:
        if (self.kind is GoalKind.POD) != bool(self.pod) or (self.kind is GoalKind.CARD) != bool(self.card):
            raise ValueError("a goal has 'pod' exactly if its kind is pod, and 'card' exactly if its kind is card")

    def __str__(self) -> str:
        if self.pod:
            return f"make room for {self.pod} on {self.node}"
        return f"empty card {self.card} of {self.node}" if self.card else f"empty node {self.node}"

    def to_json(self) -> Json:
        pod = {"pod": self.pod.to_json()} if self.pod else {}
        return {"kind": self.kind, "node": self.node, **pod, **({"card": self.card} if self.card else {})}

    @classmethod
    def from_json(cls, value: object) -> "Goal":
        pod = take(value, "pod", dict, {})
        kind, node = GoalKind(take(value, "kind", str)), take(value, "node", str)
        return cls(kind, node, PodRef.from_json(pod) if pod else None, take(value, "card", str, ""))


@dataclass(frozen=True, slots=True)
class PlannedMove:
    """A pod to evict from the node `source`, and where its replacement is to land."""

    pod: PodRef
    source: str
    destination: str
    # The UUIDs of the destination's cards, by container.
    cards: Mapping[str, tuple[str, ...]]

    def to_json(self) -> Json:
        cards = {name: list(uuids) for name, uuids in self.cards.items()}
        return {"pod": self.pod.to_json(), "source": self.source, "destination": self.destination, "cards": cards}

    @classmethod
    def from_json(cls, value: object) -> "PlannedMove":
        written = take(value, "cards", dict)
        cards = {name: tuple(map(str, take(written, name, list))) for name in written}
        pod = PodRef.from_json(take(value, "pod", dict))
        return cls(pod, take(value, "source", str), take(value, "destination", str), cards)


@dataclass(frozen=True, slots=True)
class MovePlan:
    """Moves in the order in which they are made. It never changes once it is stored."""

    id: str
    created: datetime
    asker: Asker
    goal: Goal
    moves: tuple[PlannedMove, ...]
    # The user who asked, or "" where the API server would not say. Admission refuses anyone else's name.
    user: str = ""

    @classmethod
    def new(cls, asker: Asker, goal: Goal, moves: tuple[PlannedMove, ...], user: str = "") -> "MovePlan":
        return cls(uuid.uuid4().hex[:12], datetime.now(UTC).replace(microsecond=0), asker, goal, moves, user)

    def __str__(self) -> str:
        who = self.user or ("a user" if self.asker is Asker.USER else self.asker)
        return f"plan {self.id} of {who}, to {self.goal}"

    def to_json(self) -> Json:
        return {
            "id": self.id,
            "created": self.created.isoformat(),
            "asker": self.asker,
            "user": self.user,
            "goal": self.goal.to_json(),
            "moves": [move.to_json() for move in self.moves],
        }

    def encode(self) -> str:
        return PLAN_FORMAT.encode(self.to_json())

    @classmethod
    def decode(cls, text: str) -> "MovePlan":
        with PLAN_FORMAT.decoding(text, PLAN_KEY, kind="key") as value:
            moves = tuple(map(PlannedMove.from_json, take(value, "moves", list)))
            if not 1 <= len(moves) <= MOST_MOVES:
                raise ValueError(f"it has {len(moves)} moves, and must have 1 to {MOST_MOVES}")
            if len({move.pod.uid for move in moves}) < len(moves):
                raise ValueError("it moves one pod twice")
            created = datetime.fromisoformat(take(value, "created", str))
            if created.tzinfo is None:
                raise ValueError("'created' has no time zone")
            asker, goal = Asker(take(value, "asker", str)), Goal.from_json(take(value, "goal", dict))
            return cls(take(value, "id", str), created, asker, goal, moves, take(value, "user", str, ""))


class Stage(StrEnum):
    WAITING = "waiting"
    # Written before the eviction is sent, so that the next leader knows that it may have been.
    EVICTING = "evicting"
    EVICTED = "evicted"
    REPLACED = "replaced"
    READY = "ready"
    # The pod ended by itself before its turn.
    GONE = "gone"


class Outcome(StrEnum):
    RUNNING = "running"
    DONE = "done"
    STOPPED = "stopped"


@dataclass(frozen=True, slots=True)
class Awaited:
    """What the next leader needs to keep an evicted pod's destination, and to know its replacement."""

    # Equal for the pod and its replacement.
    key: str
    # The first characters of the UIDs of the other pods that had this key at the eviction.
    siblings: tuple[str, ...]
    grants: tuple[Grant, ...]
    priority: int
    # What the evicted pod held.
    held: tuple[Grant, ...] = ()

    def to_json(self) -> Json:
        room = {"grants": [each.to_json() for each in self.grants], "held": [each.to_json() for each in self.held]}
        return {"key": self.key, "siblings": list(self.siblings), **room, "priority": self.priority}

    @classmethod
    def from_json(cls, value: object) -> "Awaited":
        siblings = tuple(map(str, take(value, "siblings", list)))
        grants = tuple(map(Grant.from_json, take(value, "grants", list)))
        held = tuple(map(Grant.from_json, take(value, "held", list, [])))
        return cls(take(value, "key", str), siblings, grants, take(value, "priority", int), held)


@dataclass(frozen=True, slots=True)
class Emptied:
    """Cards that a plan has emptied. Until that Unix time, pods go there only if nothing else fits."""

    node: str
    cards: tuple[str, ...]
    until: int

    def to_json(self) -> Json:
        return {"node": self.node, "cards": list(self.cards), "until": self.until}

    @classmethod
    def from_json(cls, value: object) -> "Emptied":
        return cls(take(value, "node", str), tuple(map(str, take(value, "cards", list))), take(value, "until", int))


@dataclass(frozen=True, slots=True)
class MoveProgress:
    stage: Stage = Stage.WAITING
    replacement: PodRef | None = None
    # Set from just before the eviction until the replacement is Ready.
    awaited: Awaited | None = None

    def to_json(self) -> Json:
        parts = {"replacement": self.replacement, "awaited": self.awaited}
        return {"stage": self.stage, **{name: part.to_json() for name, part in parts.items() if part}}

    @classmethod
    def from_json(cls, value: object) -> "MoveProgress":
        stage = Stage(take(value, "stage", str))
        replacement, awaited = take(value, "replacement", dict, {}), take(value, "awaited", dict, {})
        pod = PodRef.from_json(replacement) if replacement else None
        return cls(stage, pod, Awaited.from_json(awaited) if awaited else None)


@dataclass(frozen=True, slots=True)
class Progress:
    """How far the plan with the id `plan` has come. `moves` is in the order of the plan's."""

    plan: str
    moves: tuple[MoveProgress, ...]
    outcome: Outcome = Outcome.RUNNING
    # Why it stopped.
    reason: str = ""
    # The term of the leader that wrote this.
    leader: str = ""
    # By this plan and by recent ones.
    emptied: tuple[Emptied, ...] = ()

    @classmethod
    def starting(cls, plan: MovePlan) -> "Progress":
        return cls(plan.id, (MoveProgress(),) * len(plan.moves))

    def with_move(self, index: int, move: MoveProgress) -> "Progress":
        return replace(self, moves=(*self.moves[:index], move, *self.moves[index + 1 :]))

    def to_json(self) -> Json:
        moves = [move.to_json() for move in self.moves]
        kept = {"leader": self.leader, "emptied": [each.to_json() for each in self.emptied]}
        return {"plan": self.plan, "moves": moves, "outcome": self.outcome, "reason": self.reason, **kept}

    def encode(self) -> str:
        return PROGRESS_FORMAT.encode(self.to_json())

    @classmethod
    def decode(cls, text: str) -> "Progress":
        with PROGRESS_FORMAT.decoding(text, PROGRESS_KEY, kind="key") as value:
            moves = tuple(map(MoveProgress.from_json, take(value, "moves", list)))
            outcome = Outcome(take(value, "outcome", str))
            emptied = tuple(map(Emptied.from_json, take(value, "emptied", list, [])))
            reason, leader = take(value, "reason", str, ""), take(value, "leader", str, "")
            return cls(take(value, "plan", str), moves, outcome, reason, leader, emptied)


@dataclass(frozen=True, slots=True)
class StoredPlan:
    plan: MovePlan
    # None until an allocator has taken the plan up.
    progress: Progress | None

    @property
    def is_over(self) -> bool:
        return self.progress is not None and self.progress.outcome is not Outcome.RUNNING


def guarded_data(config_map: object, install: Install) -> Json:
    """The ConfigMap's data if it has the label by which admission sees it, and is not being deleted."""
    metadata = mapping(config_map, "metadata")
    guarded = mapping(metadata, "labels").get(names.MOVES) == install.name and "deletionTimestamp" not in metadata
    return mapping(config_map, "data") if guarded else {}


def stored_plan_of(config_map: object, install: Install) -> StoredPlan | None:
    """The plan in the ConfigMap, if any, and its progress. Raises FormatError."""
    data = guarded_data(config_map, install)
    if PLAN_KEY not in data:
        return None
    plan = MovePlan.decode(data[PLAN_KEY])
    progress = Progress.decode(data[PROGRESS_KEY]) if PROGRESS_KEY in data else None
    matches = progress is not None and progress.plan == plan.id and len(progress.moves) == len(plan.moves)
    return StoredPlan(plan, progress if matches else None)
