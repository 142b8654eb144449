"""Adds to the explanation of a waiting pod or gang what pools would do for it."""

from dataclasses import replace

from gpuslice.cli.explain.explanation import Explanation
from gpuslice.core.errors import RUN_DOCTOR
from gpuslice.core.growth import Growth

_WAIT = "Wait for the autoscaler. If no node comes, see its logs and the Events of the pool's placeholder pods."


def with_growth(explanation: Explanation, growth: Growth | None) -> Explanation:
    if growth is None or growth.over_quota:
        return explanation
    if not growth.is_enough:
        return replace(explanation, details=[*explanation.details, f"No new node would help: {growth.shortfall}."])
    details = [f"Until then, it {explanation.summary}.", *explanation.details]
    fixes = [_WAIT, *(fix for fix in explanation.fixes if fix != RUN_DOCTOR and not fix.startswith("Wait"))]
    return replace(explanation, summary=f"waits for {growth.new_nodes}", details=details, fixes=fixes)
