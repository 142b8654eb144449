"""Lets only someone who could evict its pods store a plan of moves, as the allocator evicts in its own name."""

import asyncio
from contextlib import suppress

from gpuslice.core.errors import Finding, listed, quoted
from gpuslice.core.move_plan import PLAN_KEY, PROGRESS_KEY, Asker, MovePlan, PodRef, guarded_data, stored_plan_of
from gpuslice.core.names import Install
from gpuslice.core.rawjson import Json, mapping
from gpuslice.core.stored import FormatError
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import KubeError
from gpuslice.kube.paths import object_path
from webhook.outcome import Outcome
from webhook.review import Review

_ACCESS_REVIEWS = object_path("authorization.k8s.io/v1", "subjectaccessreviews")
_AT_ONCE = 16
# The hook waits 30 seconds.
_SECONDS = 25
_PLAN = f"data[{PLAN_KEY}]"


def check_write(review: Review, install: Install) -> tuple[list[Finding], MovePlan | None]:
    """What is wrong with the write whoever makes it, and the new plan, whose pods the writer must be able to evict."""
    metadata = mapping(review.object, "metadata")
    is_ours = (review.namespace, metadata.get("name")) == (install.namespace, install.moves_config_map)
    # An object that gains the label is as good as new, and one that loses it is withdrawn.
    before, after = guarded_data(review.old_object, install), guarded_data(review.object, install)
    if not is_ours or review.user == install.allocator_user or not after or after == before:
        return [], None

    is_new = PLAN_KEY in after and after[PLAN_KEY] != before.get(PLAN_KEY)
    expected = {**before, PLAN_KEY: after[PLAN_KEY], PROGRESS_KEY: None} if is_new else before
    if changed := sorted(key for key in {*after, *expected} if after.get(key) != expected.get(key)):
        fix = "write a new plan with `gpuslice defrag --apply`, or withdraw this one with `gpuslice defrag --withdraw`"
        return [Finding(f"data[{key}]", f"only gpuslice's allocator may write this; {fix}") for key in changed], None
    try:
        plan = MovePlan.decode(after[PLAN_KEY])
    except FormatError as error:
        return [Finding(_PLAN, str(error))], None
    with suppress(FormatError):
        if (stored := stored_plan_of(review.old_object, install)) and (not stored.is_over or stored.plan.id == plan.id):
            fix = "withdraw it with `gpuslice defrag --withdraw`"
            return [Finding(_PLAN, f"{stored.plan}, cannot be changed; {fix}")], None
    if plan.asker is not Asker.USER or plan.user not in ("", review.user):
        fix = f"set 'asker' to 'user', and 'user' to {quoted(review.user)}"
        return [Finding(_PLAN, f"this plan is in someone else's name; {fix}")], None
    return [], plan


def access_question(user: Json, pod: PodRef) -> Json:
    """The spec of a SubjectAccessReview that asks what the API server would if this user evicted the pod."""
    eviction = {"verb": "create", "version": "v1", "resource": "pods", "subresource": "eviction"}
    return {
        "user": user.get("username"),
        **{key: user.get(key) for key in ("uid", "groups", "extra")},
        "resourceAttributes": {**eviction, "namespace": pod.namespace, "name": pod.name},
    }


class MovePlanGuard:
    def __init__(self, kube: Kube | None, install: Install) -> None:
        self._kube, self._install = kube, install
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def validate(self, review: Review) -> Outcome:
        problems, plan = check_write(review, self._install)
        if plan is None:
            return Outcome(problems)
        pods = [move.pod for move in plan.moves]
        try:
            async with asyncio.timeout(_SECONDS), asyncio.TaskGroup() as tasks:
                answers = [tasks.create_task(self._may_evict(review.user_info, pod)) for pod in pods]
        except* (KubeError, TimeoutError) as errors:
            cause = str(errors.exceptions[0]) or "the API server did not answer in time"
            problems = [Finding("", f"gpuslice cannot tell who may evict these pods: {cause}; run `gpuslice doctor`")]
        else:
            denied: dict[str, list[str]] = {}
            for pod in (pod for pod, answer in zip(pods, answers, strict=True) if not answer.result()):
                denied.setdefault(pod.namespace, []).append(str(pod))
            problems = [_denial(review.user, *each) for each in denied.items()]
        return Outcome(problems)

    async def _may_evict(self, user: Json, pod: PodRef) -> bool:
        if self._kube is None:
            raise KubeError("it has no connection to the API server")
        async with self._turns:
            answer = await self._kube.create(_ACCESS_REVIEWS, {"spec": access_question(user, pod)})
        return mapping(answer, "status").get("allowed") is True


def _denial(user: str, namespace: str, pods: list[str]) -> Finding:
    fix = f"ask for `create` on pods/eviction in namespace {namespace}, or have someone who has it apply the plan"
    return Finding("", f"user {quoted(user)} may not evict pod{'s' * (len(pods) > 1)} {listed(pods)}; {fix}")
