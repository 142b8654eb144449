"""Explains a Pending pod that has no node yet."""

from collections.abc import Iterable, Sequence

from allocator.preemption.victims import Budget
from allocator.query.nodes import NodeVerdict, judge_nodes, nodes_saved_from
from allocator.query.unweighed import PREFERENCES
from allocator.query.view import LedgerView
from allocator.scheduling.over_quota import granted_now
from allocator.scheduling.placer import Placer
from allocator.scheduling.rejections import ROOM_IS_SAVED, why_kept_out
from allocator.scheduling.uncharged import why_uncovered
from allocator.state.demand import demand_of
from allocator.state.info import REQUIRED, PodInfo, unbound_pod_info
from allocator.state.ledger import Ledger
from gpuslice.cli.explain.explanation import OR_RUN_DOCTOR, Explanation
from gpuslice.cli.explain.pools import with_growth
from gpuslice.cli.explain.preemption import explain_preemption
from gpuslice.cli.explain.quotas import with_quota
from gpuslice.cli.explain.renames import fixes_after_rename
from gpuslice.cli.inspection.pod_state import gates_of, scheduler_message
from gpuslice.core.dra import extended_resources
from gpuslice.core.errors import RUN_DOCTOR, listed
from gpuslice.core.names import Install
from gpuslice.core.objects import Object, Pod
from gpuslice.core.pods import controller_of
from gpuslice.core.quota import Granted, OverQuota, least_granted, over_quota
from gpuslice.core.quota_scopes import pod_scope
from gpuslice.core.rawjson import annotations_of, sequence
from gpuslice.core.request.model import PodRequest
from webhook.context import Context
from webhook.mutation.dra import needs_dra
from webhook.templates.template import PodTemplate
from webhook.validation.dra import device_class_problems
from webhook.validation.pod import check_template

_CREATE_AGAIN = "Delete the pod and create it again; a controller does the second step for its own pods."
_SEE_ITS_LOGS = "If that scheduler is meant to place it, look at its logs."


def explain_waiting(
    pod: Pod,
    install: Install,
    ledger: Ledger,
    scheduler_trouble: str,
    device_classes: Iterable[Object] = (),
    budgets: Sequence[Budget] | None = None,
) -> Explanation:
    """`budgets` is None for a user who may not list PodDisruptionBudgets."""
    view = LedgerView(ledger, Placer(ledger))
    for device_class in device_classes:
        view.observe_device_class(device_class)
    explanation = _explain(pod, install, ledger, view, scheduler_trouble, budgets)
    for name in sorted({name for _, name in extended_resources(pod["spec"])}):
        if class_name := view.device_class_of(name):
            explanation.details.append(f"DeviceClass {class_name} answers for {name}, which this pod names.")
    return explanation


def _explain(
    pod: Pod,
    install: Install,
    ledger: Ledger,
    view: LedgerView,
    scheduler_trouble: str,
    budgets: Sequence[Budget] | None,
) -> Explanation:
    spec, settings = pod["spec"], ledger.settings
    scheduler = spec["schedulerName"]
    if "deletionTimestamp" in pod["metadata"]:
        return Explanation("waiting", "is being deleted, so it will not be placed")
    if gates := gates_of(pod):
        fix = "Whatever set the gate, such as a queue manager, must remove it from spec.schedulingGates."
        return Explanation("waiting", f"is held by the scheduling gate {', '.join(gates)}", fixes=[fix])
    said = [message] if (message := scheduler_message(pod)) else []
    template, context = PodTemplate(spec, annotations_of(pod)), Context(settings, view, install)
    namespace = pod["metadata"]["namespace"]
    outcome, request = check_template(template, namespace, context)
    if scheduler in settings.ignored_schedulers:
        summary = f"never reached gpuslice: it names the scheduler {scheduler}, which is in ignoredSchedulers"
        return Explanation("waiting", summary, said, fixes=[*map(str, outcome.warnings), _SEE_ITS_LOGS])

    if (fixes := fixes_after_rename(template, namespace, context)) is not None:
        summary = "waits because it was admitted under settings that have changed since"
        return Explanation("waiting", summary, said, fixes=[*fixes, _CREATE_AGAIN])
    corrections = [str(problem) for problem in outcome.problems]
    if scheduler not in settings.our_schedulers:
        return _never_reached_us(scheduler, request, said, corrections or [str(w) for w in outcome.warnings], pod)
    if scheduler_trouble:
        return Explanation("waiting", f"waits because the scheduler is down: {scheduler_trouble}", fixes=[RUN_DOCTOR])
    if request is not None and (clashes := [str(problem) for problem in device_class_problems(template, context)]):
        return Explanation("waiting", "waits because it names a resource of a DeviceClass", said, fixes=clashes)
    if scheduler != settings.dra_scheduler_name and needs_dra(spec, context, asks_us=request is not None):
        summary = f"waits because it needs DRA devices, which {scheduler} does not allocate"
        fix = f"{_CREATE_AGAIN} If it is not given the schedulerName {settings.dra_scheduler_name} then, write that."
        return Explanation("waiting", summary, said, fixes=[fix])
    if request is None:
        summary = "waits because its GPU request is not valid" if corrections else "waits, and asks for no GPU"
        return Explanation("waiting", summary, said, fixes=corrections)
    if uncovered := why_uncovered(unbound_pod_info(pod, settings)[0], ledger):
        return Explanation("waiting", "waits because its namespace's quota does not cover it", fixes=[uncovered])
    explanation = _against_nodes(pod, request, ledger, view, said, corrections, budgets)
    with_room = [node.name for node in explanation.nodes if node.fits]
    if settings.pools and not with_room and not _node_of_daemon(pod):
        explanation = with_growth(explanation, view.in_namespace(namespace).preview(spec, request).growth)
    demand = demand_of(spec, request, settings)
    takes = filter(
        None, (granted_now(demand, room) for room in set(ledger.snapshot().rooms_seen_by(demand, with_room)))
    )
    needed = min(takes, default=None) or least_granted(request, view.card_sizes(spec, request))
    if not (over := _over_quota(pod, request, view, needed)):
        return explanation
    if with_room:
        explanation = Explanation("waiting", "", nodes=explanation.nodes)
    return with_quota(explanation, over, needed, namespace, ledger)


def _over_quota(pod: Pod, request: PodRequest, view: LedgerView, needed: Granted) -> list[OverQuota]:
    """The cap that the allocator names, and then the others that do not allow `needed`."""
    spec, namespace = pod["spec"], pod["metadata"]["namespace"]
    if not (uses := [use for use in view.quota_uses(namespace) if use.cap.covers(pod_scope(spec))]):
        return []
    first = view.in_namespace(namespace).preview(spec, request).over_quota
    others = (over_quota([use], needed) for use in uses if not first or use.cap != first.cap)
    return [each for each in (first, *others) if each]


def _never_reached_us(
    scheduler: str, request: PodRequest | None, said: list[str], corrections: list[str], pod: Pod
) -> Explanation:
    if request is None and not corrections:
        summary = f"is not a matter for gpuslice: it asks for no share of a GPU, and its scheduler is {scheduler}"
        return Explanation("waiting", summary, said, fixes=["`kubectl describe pod` shows what it waits for."])
    if request is None:
        summary = "never reached gpuslice, because of how its request is written"
        return Explanation("waiting", summary, said, fixes=corrections)
    created = pod["metadata"]["creationTimestamp"]
    cause = f"When it was created, at {created}, the webhook was down, not installed, or had other settings."
    fixes = [*corrections, _CREATE_AGAIN, OR_RUN_DOCTOR]
    return Explanation("waiting", f"never reached gpuslice: its scheduler is {scheduler}", [cause, *said], fixes=fixes)


def _against_nodes(
    pod: Pod,
    request: PodRequest,
    ledger: Ledger,
    view: LedgerView,
    said: list[str],
    corrections: list[str],
    budgets: Sequence[Budget] | None,
) -> Explanation:
    own_node = _node_of_daemon(pod)
    info, _ = unbound_pod_info(pod, ledger.settings)
    nodes, fixes = judge_nodes(ledger, pod["spec"], request, own_node, nodes_saved_from(info, ledger))
    if own_node and not nodes:
        summary = f"waits because its DaemonSet made it for {own_node}, which offers no GPU"
        fixes = [
            "Give the DaemonSet a node selector that only GPU nodes match.",
            f"If {own_node} has a GPU: {RUN_DOCTOR}",
        ]
        return Explanation("waiting", summary, [], [NodeVerdict(own_node, False, "offers no GPU")], fixes)
    if not nodes:
        return Explanation("waiting", "waits because no node offers a GPU", fixes=[RUN_DOCTOR])
    preview = view.preview(pod["spec"], request)
    unweighed = [each for each in preview.not_considered if each not in PREFERENCES]
    if any(node.fits for node in nodes):
        if any('webhook "' in message for message in said):
            fix = "Repair the webhook that this message names, or have it allow the pod's Binding."
        elif unweighed:
            fix = f"Check what only kube-scheduler weighs: {', '.join(unweighed)}."
        elif said:
            fix = (
                "Clear what kube-scheduler names, if it still says so in five minutes, the longest that it waits to "
                f"try again. It also holds room for pods that have preempted others. {OR_RUN_DOCTOR}"
            )
        else:
            fix = f"Wait a few seconds. {OR_RUN_DOCTOR}"
        details = [*said, *_possible_claims(ledger, [node.name for node in nodes if node.fits])]
        return Explanation("waiting", "waits although a card has room for it", details, nodes, [fix])
    if view.never_fits(request) is not None:
        summary = "waits, and no node could hold it even if it were empty"
        fixes = [*corrections, "Ask for less, or add a node with larger or more cards."]
        return Explanation("waiting", summary, [], nodes, fixes)
    if any(node.reason == ROOM_IS_SAVED for node in nodes):
        return Explanation("waiting", f"waits: {why_kept_out(ledger.saved_from(info))}", [], nodes, fixes)
    details = []
    if own := ledger.saved.pods.get(info.uid):
        cards = listed([grant.uuid for grant in own.grants], 3)
        details.append(f"Room is being saved for it on {own.node}, on {cards}. It takes any other that comes first.")
    if preview.preemption:
        detail, unblocking = explain_preemption(pod, request, ledger, preview.preemption, budgets)
        details, fixes = [*details, detail], [*unblocking, *fixes]
    if unweighed:
        details.append(f"Not considered here, and kube-scheduler may refuse it for these too: {', '.join(unweighed)}.")
    waits_for_room = any(fix.startswith("Wait") for fix in fixes)
    if ledger.settings.reserve_after_seconds is None and waits_for_room and _is_overtaken(info, ledger):
        fixes = [*fixes, "If later pods keep overtaking it, have an operator set reserveAfterSeconds."]
    fixes = [*corrections, *fixes]
    return Explanation("waiting", f"waits: {preview.shortfall or 'no node takes it'}", details, nodes, fixes)


def _is_overtaken(pod: PodInfo, ledger: Ledger) -> bool:
    """Whether a younger pod that saved room would have kept out holds a card."""
    return any(
        each.grants and each.created > pod.created and each.priority <= pod.priority for each in ledger.bound.values()
    )


def _node_of_daemon(pod: Pod) -> str:
    """The one node that a DaemonSet made the pod for, whatever its labels. Empty for another pod."""
    if controller_of(pod).get("kind") != "DaemonSet":
        return ""
    terms = sequence(pod, "spec", "affinity", "nodeAffinity", REQUIRED, "nodeSelectorTerms")
    fields = (field for term in terms for field in sequence(term, "matchFields"))
    return next((str(name) for field in fields for name in sequence(field, "values")), "")


def _possible_claims(ledger: Ledger, with_room: list[str]) -> list[str]:
    """Notes that free room may be reserved for a preemptor. Only the leader knows, but terminating pods hint at it."""
    if not all(ledger.nodes[name].terminating_gpu_pods() for name in with_room):
        return []
    where = listed(with_room, 3)
    return [f"GPU pods are terminating on {where}. If they were preempted, the room is held for their preemptor."]
