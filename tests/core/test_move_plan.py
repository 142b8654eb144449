from dataclasses import replace

import pytest

from gpuslice.core import names
from gpuslice.core.move_plan import (
    PLAN_KEY,
    PROGRESS_KEY,
    Asker,
    Goal,
    GoalKind,
    MovePlan,
    MoveProgress,
    Outcome,
    PlannedMove,
    PodRef,
    Progress,
    Stage,
    StoredPlan,
    stored_plan_of,
)
from gpuslice.core.names import Install
from gpuslice.core.stored import FormatError

MOVE = PlannedMove(PodRef("web", "api-1", "uid-1"), "n1", "n2", {"main": ("GPU-b",)})
PLAN = MovePlan.new(Asker.USER, Goal(GoalKind.POD, "n1", PodRef("ml", "train", "uid-0")), (MOVE,), "ops")
PROGRESS = Progress.starting(PLAN).with_move(0, MoveProgress(Stage.READY, PodRef("web", "api-2", "uid-2")))


def config_map(plan=PLAN, progress=None, release="gpuslice"):
    data = {key: value.encode() for key, value in ((PLAN_KEY, plan), (PROGRESS_KEY, progress)) if value}
    return {"metadata": {"labels": {names.MOVES: release} if release else {}}, "data": data}


@pytest.mark.parametrize("goal", [PLAN.goal, Goal(GoalKind.NODE, "n1"), Goal(GoalKind.CARD, "n1", card="GPU-a")])
def test_a_plan_and_its_progress_are_read_as_written(goal):
    plan, progress = replace(PLAN, goal=goal), replace(PROGRESS, outcome=Outcome.STOPPED, reason="not Ready")
    stored = stored_plan_of(config_map(plan, progress), Install())
    assert stored == StoredPlan(plan, progress)
    assert stored.is_over


@pytest.mark.parametrize("release", [None, "another"])
def test_a_plan_that_admission_has_not_seen_is_no_plan(release):
    assert stored_plan_of(config_map(release=release), Install()) is None


@pytest.mark.parametrize("other", [{"plan": "earlier"}, {"moves": ()}])
def test_the_progress_of_another_plan_does_not_count(other):
    stored = stored_plan_of(config_map(progress=replace(PROGRESS, outcome=Outcome.DONE, **other)), Install())
    assert stored == StoredPlan(PLAN, None)
    assert not stored.is_over


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (PLAN.encode().replace('"v":1', '"v":2'), "upgrade gpuslice"),
        (PLAN.encode().replace('"kind":"pod"', '"kind":"node"'), "exactly if its kind is pod"),
        (PLAN.encode().replace("+00:00", ""), "no time zone"),
        (PLAN.encode().replace('"uid-1"', "1"), "'uid' must be of type str"),
        (replace(PLAN, moves=()).encode(), "it has 0 moves"),
        (replace(PLAN, moves=(MOVE, MOVE)).encode(), "one pod twice"),
    ],
)
def test_a_damaged_plan_is_refused_with_the_cause(text, says):
    with pytest.raises(FormatError, match=f"^key plan.json is unreadable: .*{says}"):
        MovePlan.decode(text)
