"""`gpuslice explain POD`: says why a pod waits or failed, node by node, and what would fix it."""

from typing import Annotated

import typer
from rich.text import Text

from allocator.preemption.eviction import list_budgets
from allocator.query.device_classes import DEVICE_CLASSES
from allocator.query.listing import load_ledger
from gpuslice.cli.explain.explanation import Explanation
from gpuslice.cli.explain.gangs import note_waiting_gang, stated_gang, with_gang, with_members
from gpuslice.cli.explain.kueue import held_pod, held_workload
from gpuslice.cli.explain.moves import with_moves
from gpuslice.cli.explain.placed import explain_placed, node_of
from gpuslice.cli.explain.pools import with_last_word
from gpuslice.cli.explain.quotas import holders_named_in
from gpuslice.cli.explain.rollouts import with_stall
from gpuslice.cli.explain.waiting import explain_waiting
from gpuslice.cli.explain.workloads import (
    controller_kind,
    job_without_pods,
    of_current_controllers,
    of_kind,
    pod_of_workload,
    standing_refusal,
)
from gpuslice.cli.inspection.installs import find_install, read_settings
from gpuslice.cli.inspection.invocation import (
    AsUser,
    Format,
    Output,
    Release,
    missing_permission,
    on_cluster,
    unless_refused,
)
from gpuslice.cli.inspection.lease import why_scheduler_is_down
from gpuslice.cli.inspection.pod_state import event_time, list_events, scheduler_message, with_message
from gpuslice.cli.inspection.terminal import Page, duration, print_json, seconds_since, styled
from gpuslice.cli.options import Context, Kubeconfig
from gpuslice.core.errors import GpusliceError, listed, quoted
from gpuslice.core.names import NODE_NOT_REQUESTED, NODE_REQUESTED
from gpuslice.core.objects import Pod
from gpuslice.core.pods import is_finished
from gpuslice.core.rawjson import Json
from gpuslice.kube.client import Kube, Reply
from gpuslice.kube.errors import Refused
from gpuslice.kube.paths import object_path, pod_path

_NORMAL_NEWS = ("Preempted", "MakingRoom")
_MOST_EVENTS = 5
_MOST_NODE_LINES = 30


def explain(
    pod: Annotated[str, typer.Argument(metavar="POD", help="NAME, KIND/NAME or NAMESPACE/NAME, of a pod or workload.")],
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", metavar="NAME", help="Default: the context's namespace.")
    ] = None,
    release: Release = None,
    output: Output = Format.TEXT,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_user: AsUser = None,
) -> None:
    """Say why a pod waits or failed, and what would fix it."""
    prefix, _, name = pod.rpartition("/")
    if name in ("", ".", "..") or "/" in prefix:
        raise GpusliceError(f"{quoted(pod)} does not name a pod; write NAME, pod/NAME or NAMESPACE/NAME")
    written_kind = controller_kind(prefix)
    if prefix and not written_kind and namespace not in (None, prefix):
        raise GpusliceError(
            f"{quoted(prefix)} is no known kind, and -n names another namespace; write {quoted(name)} alone"
        )

    async def look(kube: Kube) -> Json:
        # A namespace may be called `jobs`.
        may_be_namespace = written_kind and namespace in (None, prefix)
        kind = "" if may_be_namespace and await _if_allowed(kube, pod_path(prefix)) else written_kind
        home = ("" if kind else prefix) or namespace or kube.credentials.namespace
        may_be_pod = kind in ("", "Pod")
        found = await kube.find(pod_path(home, name)) if may_be_pod else None
        explanation = None
        if found is None:
            refusals = await of_current_controllers(kube, name, await _events(kube, home, "reason=FailedCreate"))
            neighbours = await _if_allowed(kube, pod_path(home))
            refusals, pods = of_kind(kind, refusals, neighbours)
            if explanation := standing_refusal(name, refusals, pods, kind):
                explanation.details += holders_named_in(explanation.details[0], neighbours)
                note_waiting_gang(explanation, pod_of_workload(name, pods))
            explanation = await held_workload(kube, home, name, kind) or explanation
            found = None if explanation else pod_of_workload(name, pods)
            if not found and not explanation and kind in ("", "Job"):
                explanation = await job_without_pods(kube, home, name)
        about = f"uid={found['metadata']['uid']}" if found else f"name={name}"
        of_the_pod = f"involvedObject.kind=Pod,involvedObject.{about}"
        events = await _events(kube, home, of_the_pod) if found or may_be_pod else []
        if found:
            explanation = await held_pod(kube, found) or with_last_word(await _explain(kube, found, release), events)
            explanation.gang = explanation.gang or stated_gang(found)
        elif explanation is None and events:
            explanation = Explanation("absent", "no longer exists")
        if explanation is None:
            raise GpusliceError(
                f"there is no pod {quoted(name)} in namespace {quoted(home)}, and no such workload has or awaits one; "
                "check the name and -n, and that it is not scaled to 0 or waiting for its schedule"
            )
        # The explanation already holds what these say, or they are about a wait that is over.
        stale = ["FailedScheduling", "FailedCreate"]
        if not found or found["spec"].get("nodeName"):
            stale += [NODE_REQUESTED, NODE_NOT_REQUESTED, "MakingRoom"]
        news = [e for e in events if e.get("reason") not in stale][-_MOST_EVENTS:]
        return {
            "namespace": home,
            "name": found["metadata"]["name"] if found else name,
            **vars(explanation),
            "nodes": [node._asdict() for node in explanation.nodes],
            "events": [{"time": event_time(e), "reason": e.get("reason"), "message": e.get("message")} for e in news],
        }

    report = on_cluster(kubeconfig, context, look, as_user=as_user)
    if output is Format.JSON:
        print_json(report)
    else:
        _show(report)


async def _explain(kube: Kube, pod: Pod, release: str | None) -> Explanation:
    namespace = pod["metadata"]["namespace"]
    waiting = not pod["spec"].get("nodeName") and not is_finished(pod)
    try:
        install = await find_install(kube, release)
        settings = await read_settings(kube, install)
        if not waiting:
            placed = explain_placed(pod, settings, await node_of(kube, pod, settings))
            return await with_members(kube, pod, placed, settings)
        pods: dict[str, Pod] = {}
        ledger, _ = await load_ledger(kube, settings, pods)
    except Refused as refusal:
        if refusal.status != 403:
            raise
        explanation = _from_the_pod_alone(pod, waiting, refusal)
        if "ResourceQuota" in explanation.summary:
            explanation.details[:0] = holders_named_in(
                explanation.summary, await _if_allowed(kube, pod_path(namespace))
            )
        return explanation
    # For a user who may read the quotas of this namespace only.
    for quota in await _if_allowed(kube, object_path("v1", "resourcequotas", namespace=namespace)):
        ledger.observe_quota(quota)
    scheduler_trouble = await unless_refused(why_scheduler_is_down(kube, install), "")
    device_classes, budgets = await _if_allowed(kube, DEVICE_CLASSES), await unless_refused(list_budgets(kube), None)
    explanation = explain_waiting(pod, install, ledger, scheduler_trouble, device_classes, budgets)
    explanation = await with_gang(kube, pod, explanation, ledger, budgets)
    explanation = await with_stall(kube, pod, explanation, install, ledger)
    return await with_moves(kube, pod, explanation, install, ledger, pods)


def _from_the_pod_alone(pod: Pod, waiting: bool, refusal: Refused) -> Explanation:
    """Explains a pod from its status alone, for a user who may read only their own namespace."""
    if waiting:
        said = scheduler_message(pod) or f"its scheduler, {pod['spec']['schedulerName']}, has not tried it yet"
        explanation = Explanation("waiting", f"waits; {said}")
    else:
        explanation = explain_placed(pod, None)
    explanation.details.append(f"More needs wider read access: {missing_permission(refusal) or refusal}.")
    return explanation


async def _events(kube: Kube, namespace: str, selector: str) -> list[Json]:
    """Lists Warnings, the news whose type is Normal, and the last word on a new node, oldest first."""
    events = sorted(await unless_refused(list_events(kube, namespace, selector), []), key=event_time)
    on_nodes = [e for e in events if e.get("reason") in (NODE_REQUESTED, NODE_NOT_REQUESTED)]
    others = (
        e for e in events if e not in on_nodes and (e.get("type") == "Warning" or e.get("reason") in _NORMAL_NEWS)
    )
    return sorted((*others, *on_nodes[-1:]), key=event_time)


async def _if_allowed(kube: Kube, path: str) -> list[Reply]:
    return await unless_refused(kube.list_all(path), [])


def _show(report: Json) -> None:
    page = Page()
    page.paragraph(f"{report['namespace']}/{report['name']} {report['summary']}.")
    for detail in report["details"]:
        page.paragraph(detail, "  ")

    alike: dict[tuple[bool, str], list[str]] = {}
    for node in sorted(report["nodes"], key=lambda node: not node["fits"]):
        alike.setdefault((node["fits"], node["reason"]), []).append(node["name"])
    shown = list(alike.items())[:_MOST_NODE_LINES]
    leads = page.aligned([[styled(listed(nodes, 2), "green" if fits else "")] for (fits, _), nodes in shown])
    page.heading("Nodes", when=shown)
    for lead, ((_, reason), _) in zip(leads, shown, strict=True):
        page.paragraph(reason, Text("  ") + lead)
    if hidden := len(report["nodes"]) - sum(len(nodes) for _, nodes in shown):
        page.line(f"  and {hidden} more; -o json lists them all")

    page.heading("Events", when=report["events"])
    for event in report["events"]:
        page.paragraph(with_message(event), f"  {duration(seconds_since(event['time']))} ago  ")
    page.heading("What would fix it", when=report["fixes"])
    for fix in report["fixes"]:
        page.paragraph(fix, "  - ")
