"""The result of `gpuslice explain`: a pod's state, the cause, and what would fix it."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from allocator.query.nodes import NodeVerdict
from gpuslice.core.rawjson import Json

State: TypeAlias = Literal["absent", "waiting", "starting", "running", "finished", "failed"]

OR_RUN_DOCTOR = "If that does not help, run `gpuslice doctor`."


@dataclass
class Explanation:
    state: State
    # Completes a sentence that starts with the pod's name.
    summary: str
    details: list[str] = field(default_factory=list)
    nodes: list[NodeVerdict] = field(default_factory=list)
    fixes: list[str] = field(default_factory=list)
    # The cap that the pod waits for, with the numbers.
    quota: Json | None = None
    # The group that the pod names. While the pod waits, with its members and whether they fit.
    gang: Json | None = None
