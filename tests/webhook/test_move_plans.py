"""Who may write the ConfigMap of moves. test_move_plans_on_cluster.py has the rights."""

import asyncio
import json
from dataclasses import replace

import pytest

from gpuslice.core.move_plan import Asker, Outcome
from gpuslice.core.names import Install
from tests.core.test_move_plan import PLAN, PROGRESS, config_map
from webhook.move_plans import MovePlanGuard, access_question, check_write
from webhook.review import API_VERSION, Review, parse_review

INSTALL = Install()
OVER = replace(PROGRESS, outcome=Outcome.STOPPED)
NEXT = replace(PLAN, id="next")


def review(old, new, user="ops", name=INSTALL.moves_config_map):
    new = {**new, "metadata": {**new["metadata"], "name": name}}
    return Review(new, "ConfigMap", old_object=old or {}, namespace=INSTALL.namespace, user=user)


@pytest.mark.parametrize(
    ("old", "plan"),
    [
        (None, PLAN),
        (None, replace(PLAN, user="")),
        (config_map(PLAN, OVER), NEXT),
        (config_map(release=None), PLAN),
        ({**config_map(), "data": {"plan.json": "{"}}, PLAN),
    ],
    ids=["the first", "with no name", "after another", "the label is added later", "over an unreadable one"],
)
def test_a_new_plan_has_its_pods_asked_about(old, plan):
    assert check_write(review(old, config_map(plan)), INSTALL) == ([], plan)


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        (config_map(), config_map(PLAN, PROGRESS), "data[progress.json]: only gpuslice's allocator"),
        (config_map(PLAN, OVER), config_map(PLAN, PROGRESS), "data[progress.json]: only"),
        (config_map(PLAN, OVER), config_map(), "data[progress.json]: only"),
        (config_map(PLAN, OVER), config_map(NEXT, OVER), "data[progress.json]: only"),
        (None, config_map(PLAN, PROGRESS), "data[progress.json]: only"),
        (config_map(PLAN, PROGRESS, release=None), config_map(PLAN, PROGRESS), "data[progress.json]: only"),
        (config_map(PLAN, OVER), config_map(None, OVER), "data[plan.json]: only"),
        (None, {**config_map(), "data": {"plan.json": PLAN.encode(), "more": ""}}, "data[more]: only"),
        (config_map(PLAN, PROGRESS), config_map(NEXT), "of ops, to make room"),
        (config_map(PLAN, OVER), config_map(replace(PLAN, user="")), "cannot be changed"),
        (None, config_map(replace(PLAN, user="boss")), "someone else's name"),
        (None, config_map(replace(PLAN, asker=Asker.CONSOLIDATION)), "someone else's name"),
        (None, {**config_map(), "data": {"plan.json": "[]"}}, "key plan.json is unreadable"),
    ],
)
def test_a_user_writes_nothing_but_a_new_plan_of_their_own(old, new, says):
    problems, plan = check_write(review(old, new), INSTALL)

    assert plan is None
    assert says in str(*problems)
    assert check_write(review(old, new, INSTALL.allocator_user), INSTALL) == ([], None)


def test_a_write_that_starts_no_move_is_let_through():
    running = config_map(PLAN, PROGRESS)
    for new in (running, config_map(None), config_map(NEXT, PROGRESS, release=None)):
        assert check_write(review(running, new), INSTALL) == ([], None)
    assert check_write(review(None, running, name="another"), INSTALL) == ([], None)


def test_a_plan_is_denied_when_nobody_can_be_asked():
    outcome = asyncio.run(MovePlanGuard(None, INSTALL).validate(review(None, config_map())))

    assert "cannot tell who may evict" in outcome.denial()


def test_the_question_has_all_that_an_authorizer_may_know_the_writer_by():
    known_by = {"uid": "7", "groups": ["ops"], "extra": {"scopes": ["read-only"]}}
    request = {"uid": "r", "kind": {"kind": "ConfigMap"}, "operation": "CREATE", "object": {}}
    body = {"apiVersion": API_VERSION, "request": {**request, "userInfo": {"username": "ana", **known_by}}}

    question = access_question(parse_review(json.dumps(body).encode()).user_info, PLAN.moves[0].pod)

    assert question.items() >= {"user": "ana", **known_by}.items()
