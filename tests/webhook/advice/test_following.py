"""Following any denial's or warning's advice, in any of the ways that it offers, ends with a pod that is placed.

A new message needs a case in cases.py that draws it, and a step in following.py for any new phrase of advice.
"""

import ast
import json
import re
from functools import cache
from pathlib import Path

import pytest

import gpuslice.core.request
import webhook
from tests.webhook.advice.cases import groups
from tests.webhook.advice.following import alternatives, follow

GROUPS = groups()
# Modules whose text is no denial or warning about an object.
OTHER_TEXT = {"metrics.py", "outcome.py", "review.py", "server.py", "previews.py", "vllm_servers.py"}
# About no pod or workload. test_move_plans.py and test_move_plans_on_cluster.py draw its denials.
OTHER_TEXT.add("move_plans.py")
_ONLY_IN_PREVIEWS = (
    *("no node offers a GPU yet", "the node offers no GPU", "what parameters set", "the room that "),
    *("this is for a run", "its present pods keep", "the pods of the old template", "it is paused", "the canary's"),
    *("how the change of replicas", "this counts only", " that it asks for now", "present pods that wait"),
    *("nothing to wait for", "it would have no pod", "it needs no new pod", " already ", "nodes after the first"),
    *("it asks for no pod yet", "as its ", "the quota that its"),
)
# Text that no case draws, with the reason.
NOT_DRAWN = {
    **dict.fromkeys(_ONLY_IN_PREVIEWS, "a preview"),
    "cannot read a workload's pods": "a line of the log",
    "job-name in": "a label selector",
    " unless it preempts others": "it adds no advice",
    "this GPU pod is not as": "it takes another webhook; see test_reinvocation_on_cluster.py",
    "another type": "JSON has no other type",
    # These say that a check comes later, and ask for no change.
    "this object is large": "a notice",
    ", so it is not checked until": "a notice",
    "a parameter sets this": "a notice",
    "a template's patches and defaults": "a notice",
    "gpuslice does not follow $patch": "a notice",
    "this is not a pod spec": "a notice",
    ", as it is not written as": "a notice of `check`; see test_unchecked.py",
    "not checked, because ": "a notice of `check`; see test_unchecked.py",
}


def findings_of(case, outcome):
    findings = [*outcome.problems, *outcome.warnings] if outcome else []
    return [finding for finding in findings if not (case.stays and case.stays in finding.message)]


@cache
def answers(group):
    return [case.answer() for case in GROUPS[group]]


def failures(case, outcome, rounds):
    """What is still wrong at the end of each way to follow the advice."""
    if not (findings := findings_of(case, outcome)):
        asks = re.search(r'"limits": \{[^}]*/', json.dumps(case.obj)) and not case.offline
        lines = [line for line in (outcome.preview if asks else ()) if f"on {case.waits_on} it would wait" not in line]
        # The autoscaler is taken to add the nodes that a preview counts on.
        grows = any(re.search(r"would wait for \d+ new node", line) for line in lines)
        if asks and not grows and (not lines or any(re.search("would wait| 0 of ", line) for line in lines)):
            yield f"not placed: {outcome.preview}"
    elif not rounds:
        yield f"still: {[*map(str, findings)]}"
    else:
        for choice in range(max(1, *(len(alternatives(finding.message)) for finding in findings))):
            changed = follow(case, findings, choice)
            for failure in failures(changed, changed.answer(), rounds - 1):
                yield f"way {choice + 1} of {[*map(str, findings)]}\n    {failure}"


@pytest.mark.parametrize("group", GROUPS)
def test_the_advice_works(group):
    found = []
    for case, outcome in zip(GROUPS[group], answers(group), strict=True):
        assert outcome.problems or outcome.warnings, f"nothing is said of {case.obj}"
        found += failures(case, outcome, case.rounds)

    assert not found, "\n".join(found)


def phrases():
    """Each piece of prose in the source of admission, with where it is."""
    for package in (webhook, gpuslice.core.request):
        for path in sorted(Path(package.__file__).parent.rglob("*.py")):
            nodes = [] if path.name in OTHER_TEXT else [*ast.walk(ast.parse(path.read_text()))]
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            for node in nodes:
                if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                    for text in re.split(r"\{\w*\}", node.value):
                        if re.search(r"[a-z]{2},? [a-z]", text):
                            yield text, f"{path.name}:{node.lineno}"


def test_every_message_in_the_source_is_drawn_by_a_case():
    outcomes = [outcome for group in GROUPS for outcome in answers(group)]
    said = "\n".join({finding.message for each in outcomes for finding in (*each.problems, *each.warnings)})
    said += "\n".join({line for each in outcomes for line in each.preview})

    undrawn = {text: at for text, at in phrases() if text not in said}

    new = [f"{at}: {text}" for text, at in undrawn.items() if not text.startswith(tuple(NOT_DRAWN))]
    assert not new, "add a case to cases.py that draws:\n" + "\n".join(new)
    assert [start for start in NOT_DRAWN if not any(text.startswith(start) for text in undrawn)] == []
