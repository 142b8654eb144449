"""Admission with no API server: our two functions over the allocator's real ledger."""

from dataclasses import replace

import jsonpatch
import orjson

from allocator.query.view import LedgerView
from allocator.scheduling.placer import Placer
from gpuslice.core.names import Install
from tests.builders import ledger_of, node
from webhook.admission import mutate, validate
from webhook.context import Context
from webhook.review import Review

ALL_DIALECTS = ["hami", "aliyun", "tencent", "volcano", "volcano-vgpu"]


def context_of(*objects, quotas=(), **settings):
    """With no objects: one node with two cards of 16384 MiB."""
    ledger = ledger_of(*(objects or [node("n1", 16384, 16384)]), **settings)
    for quota in quotas:
        ledger.observe_quota(quota)
    return Context(ledger.settings, LedgerView(ledger, Placer(ledger)), Install())


def review_of(obj, old=None, **fields):
    group = obj["apiVersion"].rpartition("/")[0]
    return Review(obj, obj["kind"], group, "UPDATE" if old else "CREATE", old_object=old or {}, **fields)


def patched(obj, patch):
    return jsonpatch.apply_patch(orjson.loads(orjson.dumps(obj)), orjson.loads(orjson.dumps(patch)), in_place=True)


def admit(obj, context=None, old=None, **fields):
    """The object as it would be stored, and the answer."""
    context = context or context_of()
    review = review_of(obj, old, **fields)
    mutation = mutate(review, context)
    if mutation.problems:
        return obj, mutation
    stored = patched(obj, mutation.patch)
    outcome = validate(replace(review, object=stored), context)
    outcome.warnings[:0] = mutation.warnings
    return stored, outcome


def denial(obj, context=None, **fields):
    outcome = admit(obj, context, **fields)[1]
    assert outcome.problems, "it was admitted"
    return outcome.denial()


def warnings(obj, context=None, **fields):
    """Of an object that is admitted, as one text."""
    outcome = admit(obj, context, **fields)[1]
    assert not outcome.problems, outcome.denial()
    return "\n".join(outcome.warning_lines())
