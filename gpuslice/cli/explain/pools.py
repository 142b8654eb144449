"""Adds to the explanation of a waiting pod or gang what pools would do for it."""

from collections.abc import Sequence
from dataclasses import replace

from gpuslice.cli.explain.explanation import Explanation
from gpuslice.core.errors import RUN_DOCTOR
from gpuslice.core.growth import Growth
from gpuslice.core.names import NODE_NOT_REQUESTED
from gpuslice.core.rawjson import Json

_WAIT = "Wait for the autoscaler. If no node comes, see its logs and the Events of the pool's placeholder pods."
_UNTIL_THEN = "Until then, it"
_SUIT_A_POOL = "Change the pod so that a new node would take it, or have an operator change the setting pools."


def with_growth(explanation: Explanation, growth: Growth | None) -> Explanation:
    if growth is None or growth.over_quota:
        return explanation
    if not growth.is_enough:
        details = [*explanation.details, f"No new node would help: {growth.shortfall}."]
        fixes = [_SUIT_A_POOL if fix == RUN_DOCTOR else fix for fix in explanation.fixes]
        return replace(explanation, details=details, fixes=fixes)
    details = [f"{_UNTIL_THEN} {explanation.summary}.", *explanation.details]
    fixes = [_WAIT, *(fix for fix in explanation.fixes if fix != RUN_DOCTOR and not fix.startswith("Wait"))]
    return replace(explanation, summary=f"waits for {growth.new_nodes}", details=details, fixes=fixes)


def awaits_new_node(explanation: Explanation) -> bool:
    return _WAIT in explanation.fixes


def with_last_word(explanation: Explanation, events: Sequence[Json]) -> Explanation:
    """Corrects the promise of a node by the allocator's Event. Only that knows of other waiting pods, and of rests."""
    refusal = next((event for event in events if event.get("reason") == NODE_NOT_REQUESTED), None)
    if refusal is None or not awaits_new_node(explanation):
        return explanation
    cause = str(refusal.get("message")).partition(": ")[2]
    fixes = [f"{cause[:1].upper()}{cause[1:]}." if fix == _WAIT else fix for fix in explanation.fixes]
    details = [detail.replace(_UNTIL_THEN, "It", 1) for detail in explanation.details]
    return replace(explanation, summary="needs a new node, but none is asked for it", details=details, fixes=fixes)
