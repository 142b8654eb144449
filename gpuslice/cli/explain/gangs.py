"""Explains a pod that waits for the other members of its gang, or for room for all of them."""

from collections.abc import Sequence
from dataclasses import replace

from allocator.backends.registry import ConfiguredLedger
from allocator.preemption.victims import Budget
from allocator.query.gangs import members_awaited, preview_gang
from allocator.query.listing import count_finished, load_gang_sizes
from allocator.query.nodes import judge_nodes
from allocator.scheduling.placer import Placer
from allocator.state.gangs import GangState
from allocator.state.ledger import Ledger
from gpuslice.cli.explain.explanation import Explanation
from gpuslice.cli.explain.pools import awaits_new_node, with_growth
from gpuslice.cli.explain.preemption import explain_budgets
from gpuslice.cli.explain.quotas import with_quota
from gpuslice.cli.inspection.invocation import unless_refused
from gpuslice.cli.inspection.pod_state import event_time, list_events
from gpuslice.core import names
from gpuslice.core.errors import counted, listed, quoted
from gpuslice.core.gang import (
    FIRST_COSCHEDULING_GROUP,
    FIRST_COSCHEDULING_SIZE,
    KUEUE_FAST_ADMISSION,
    KUEUE_GROUP,
    KUEUE_SIZE,
    LARGEST_GANG,
    Convention,
    Gang,
    membership_of,
    size_from,
)
from gpuslice.core.gang_preview import GangPreview
from gpuslice.core.objects import Pod
from gpuslice.core.pods import controller_of
from gpuslice.core.quota import Granted, OverQuota, granted
from gpuslice.core.rawjson import Json, annotations_of, mapping
from gpuslice.core.settings.install import Settings
from gpuslice.kube.client import Kube
from gpuslice.kube.paths import UNFINISHED, pod_path

_COUNTS = ("members", "bound", "succeeded", "missing", "gated", "unboundWithoutGpu", "notCreated", "fits", "fitting")
# These would place one pod, and leave the others waiting.
_FOR_ONE_POD = ("Wait", "Write at most", "Ask for less", "And for a card", "If later pods")


def stated_gang(pod: Pod) -> Json | None:
    """What the pod alone says of its gang, for the JSON."""
    membership = membership_of(pod, Settings())
    return _report(*membership) if membership else None


def note_waiting_gang(explanation: Explanation, pod: Pod | None) -> None:
    """Adds, to a controller's failure to create a pod, that those which it did create wait for it."""
    if pod and not pod["spec"].get("nodeName") and (report := stated_gang(pod)) and report["size"]:
        explanation.gang = report
        explanation.details.append(f"Its pods are a gang of {report['size']}, so none starts until that many exist.")


async def with_members(kube: Kube, pod: Pod, explanation: Explanation, settings: Settings) -> Explanation:
    """The explanation of a pod that has a node, with a count of its gang."""
    ledger = ConfiguredLedger(settings)
    if membership_of(pod, settings):
        for each in await unless_refused(kube.list_all(pod_path(pod["metadata"]["namespace"]), UNFINISHED), []):
            ledger.observe_pod(each)
    explanation = await with_gang(kube, pod, explanation, ledger, None)
    # This ledger has no nodes.
    return replace(explanation, gang=explanation.gang and explanation.gang | {"fits": None, "fitting": None})


async def with_gang(
    kube: Kube, pod: Pod, explanation: Explanation, ledger: Ledger, budgets: Sequence[Budget] | None
) -> Explanation:
    """The explanation of a waiting pod by itself, changed to one of its gang if that is what it waits for."""
    if (state := ledger.gangs.of(pod["metadata"]["uid"])) is None:
        return replace(explanation, details=[*explanation.details, *_unread_group(pod)])
    gang, hidden = state.gang, await load_gang_sizes(kube, ledger, [state.gang])
    if (size := ledger.gangs.size(gang)) is None:
        details = [*explanation.details, _without_size(gang, is_hidden=bool(hidden))]
        return replace(explanation, details=details, gang=_report(gang, None))

    succeeded = (await count_finished(kube, ledger, [gang])).get(gang, 0)
    found = preview_gang(ledger, Placer(ledger), gang, size, succeeded=succeeded)
    report = _report(gang, size) | _census(state, size, succeeded, found)
    details = [_count(gang, report), *_absent(report)]
    # With no verdict on nodes or pools, something else stops the pod before its gang is looked at.
    is_judged = bool(explanation.nodes) or awaits_new_node(explanation)
    if not is_judged or not (found.is_forming or report["missing"]):
        details += ["The gang has been placed, so this pod is placed alone."] * is_judged
        return replace(explanation, details=[*explanation.details, *details], gang=report)

    if report["missing"]:
        whole = await _for_members(kube, pod, report, found)
    elif found.fits:
        return replace(explanation, details=[*details, f"Now {found.room}.", *explanation.details], gang=report)
    else:
        whole = _for_room(state, found, ledger)
        if found.victims:
            allowed = preview_gang(ledger, Placer(ledger), gang, size, succeeded=succeeded, budgets=budgets or ())
            detail, unblocking = _evictions(found.victims, allowed.victims, ledger, budgets)
            whole = replace(whole, details=[*whole.details, detail], fixes=[*unblocking, *whole.fixes])
    for_pod = explanation.fixes
    if any(node.fits for node in explanation.nodes):
        # This pod needs no further node, but its gang may: one that is cordoned or tainted, say.
        request = state.waiting[pod["metadata"]["uid"]].pod.demand.request
        lacks_room = not report["missing"] and not found.over_quota
        for_pod = judge_nodes(ledger, pod["spec"], request)[1] if request and lacks_room else []
    whole.fixes += [fix for fix in for_pod if not fix.startswith(_FOR_ONE_POD)]
    details += whole.details + ["The nodes below are judged for this one pod."] * bool(explanation.nodes)
    return replace(whole, details=details, nodes=explanation.nodes, gang=report)


def _report(gang: Gang, size: int | None) -> Json:
    return {"name": gang.name, "convention": str(gang.convention), "size": size, **dict.fromkeys(_COUNTS)}


def _census(state: GangState, size: int, succeeded: int, found: GangPreview) -> Json:
    waiting = state.waiting.values()
    return {
        "members": len(state.running) + len(waiting),
        "bound": len(state.running),
        "succeeded": succeeded,
        "missing": members_awaited(state, size, succeeded),
        "gated": sorted(each.pod.name for each in waiting if each.gated),
        "unboundWithoutGpu": sorted(each.pod.name for each in waiting if not each.ours and not each.gated),
        "notCreated": found.missing,
        "fits": found.fits if found.is_forming else None,
        "fitting": found.bound + found.fitting if found.is_forming else None,
    }


def _unread_group(pod: Pod) -> list[str]:
    """Of a pod that is in no gang, although it names a group and should carry that group's size itself."""
    written = mapping(pod, "metadata", "labels") | annotations_of(pod)
    for group, size in ((KUEUE_GROUP, KUEUE_SIZE), (FIRST_COSCHEDULING_GROUP, FIRST_COSCHEDULING_SIZE)):
        if group in written and size_from(written.get(size)) is None:
            why = f"{size} is not a number from 1 to {LARGEST_GANG}"
            return [f"It names the group {quoted(written[group])}, but is placed alone: {why}."]
    if KUEUE_GROUP in written and written.get(KUEUE_FAST_ADMISSION) == "true":
        return [f"It names the group {quoted(written[KUEUE_GROUP])}, but is placed alone: Kueue admits it pod by pod."]
    return []


def _without_size(gang: Gang, *, is_hidden: bool) -> str:
    names_it = f"It names the {gang.convention} group {gang}"
    if is_hidden:
        return f"{names_it}, whose size you may not read. If that is a gang, the pod also waits for the others."
    why = "no PodGroup of that name asks for two or more pods together"
    if gang.convention is Convention.JOB_SET:
        why = "that JobSet is gone, has one pod, or creates its pods in turn"
    return f"{names_it}, but is placed alone: {why}."


def _count(gang: Gang, report: Json) -> str:
    source = names.GANG_SIZE if gang.convention is Convention.GPUSLICE else gang.convention
    done = f", {report['succeeded']} succeeded" if report["succeeded"] else ""
    members = f"{counted(report['members'], 'member')}, {report['bound']} bound{done}"
    return f"Gang {gang}, from {source}, has a size of {report['size']} and {members}."


def _absent(report: Json) -> list[str]:
    kinds = (
        ("Not yet created", report["notCreated"]),
        ("Held by a scheduling gate", listed(report["gated"])),
        ("With no GPU from gpuslice, and not yet bound", listed(report["unboundWithoutGpu"])),
    )
    return [f"{why}: {which}." for why, which in kinds if which and report["missing"]]


async def _for_members(kube: Kube, pod: Pod, report: Json, found: GangPreview) -> Explanation:
    details, fixes = [f"With all of them{', if they are alike' * bool(found.missing)}, {found.room}."], []
    if found.missing:
        more, present = counted(found.missing, "more member"), found.size - found.missing
        fixes.append(f"Create {more}, or lower the size to {present}.")
        if refusal := await _refusal(kube, pod):
            details.append(f"Its controller could not create a pod: {refusal}")
            fixes.insert(0, "Clear what keeps its controller from creating the others.")
    if gated := report["gated"]:
        fixes.append(f"Have whatever set the scheduling gates of {listed(gated, 3)} remove them.")
    if others := report["unboundWithoutGpu"]:
        command = f"kubectl -n {pod['metadata']['namespace']} describe pod {others[0]}"
        fixes.append(f"See why {others[0]} has no node: `{command}`.")
    summary = f"waits for its gang, which is missing {report['missing']} of its {report['size']} members"
    return Explanation("waiting", summary, details, fixes=fixes)


async def _refusal(kube: Kube, pod: Pod) -> str:
    """The latest reason for which the pod's controller could not create another."""
    if not (owner := controller_of(pod).get("uid")):
        return ""
    events = await unless_refused(list_events(kube, pod["metadata"]["namespace"], "reason=FailedCreate"), [])
    own = (event for event in events if event["involvedObject"].get("uid") == owner)
    return str(max(own, key=event_time, default={}).get("message", ""))


def _for_room(state: GangState, found: GangPreview, ledger: Ledger) -> Explanation:
    if found.over_quota:
        return _for_quota(state.gang, found, found.over_quota, ledger)
    summary = f"waits with its gang: {found.room}"
    if found.most_ever is not None:
        details = [f"It cannot be placed in this cluster as it is: {found.never}."]
        fixes = ["Ask for less, or add nodes that the gang may use."]
        return with_growth(Explanation("waiting", summary, details, fixes=fixes), found.growth)
    saved = sorted({ledger.saved.pods[uid].node for uid in state.waiting if uid in ledger.saved.pods})
    details = [f"Room is being saved for it on {listed(saved, 3)}."] if saved else []
    fixes = ["Wait: the gang is placed as soon as there is room for all of it."]
    if found.is_kept_out:
        fixes.append("Create it again with a higher priority than the pods that room is saved for.")
    elif ledger.settings.reserve_after_seconds is None:
        fixes.append("If smaller pods keep taking the room, have an operator set reserveAfterSeconds.")
    return with_growth(Explanation("waiting", summary, details, fixes=fixes), found.growth)


def _evictions(
    victims: Sequence[str], within_budgets: Sequence[str], ledger: Ledger, budgets: Sequence[Budget] | None
) -> tuple[str, list[str]]:
    if budgets is None:
        return f"It may preempt {listed(victims)}, if disruption budgets allow; you may not list those.", []
    if within_budgets:
        return f"It may preempt {listed(within_budgets)}.", []
    return explain_budgets([pod for pod in ledger.bound.values() if pod.key in victims], listed(victims), budgets)


def _for_quota(gang: Gang, found: GangPreview, over: OverQuota, ledger: Ledger) -> Explanation:
    """`over` is for the first member that is over the cap. The others are taken to be like that one."""
    covered = (pod for pod in ledger.bound.values() if pod.namespace == gang.namespace and over.cap.covers(pod.scope))
    used = sum(granted(pod.grants).of(over.cap.capped) for pod in covered)
    whole = over._replace(used=used, wanted=over.used - used + over.wanted * (found.size - found.bound - found.fitting))
    explanation = with_quota(Explanation("waiting", ""), [whole], Granted(), gang.namespace, ledger)
    fixes = [fix for fix in explanation.fixes if not fix.startswith("Ask for at most")]
    return replace(explanation, summary=f"waits with its gang: {whole}", fixes=fixes)
