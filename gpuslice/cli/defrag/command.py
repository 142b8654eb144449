"""The command's options, and its steps: read, plan, print, and with --apply store and follow."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from allocator.query.listing import Listing, load_listing
from gpuslice.cli.defrag.applying import Applying, lacking_role, one_at_a_time, user_name
from gpuslice.cli.defrag.goals import Goals, Proposal
from gpuslice.cli.defrag.naming import named_pod
from gpuslice.cli.defrag.report import report_of, show
from gpuslice.cli.inspection.installs import find_install, read_settings
from gpuslice.cli.inspection.invocation import AsUser, Format, InstallNamespaceInFull, Output, Release, on_cluster
from gpuslice.cli.inspection.moves import running_plan
from gpuslice.cli.inspection.terminal import Page, print_json, sentence
from gpuslice.cli.options import Context, Kubeconfig
from gpuslice.core.errors import GpusliceError, counted, printable
from gpuslice.core.move_plan import MOST_MOVES, Asker, MovePlan, Outcome, Stage
from gpuslice.core.names import Install
from gpuslice.core.rawjson import Json
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import Refused
from gpuslice.kube.move_plans import AnotherPlanRuns, withdraw_plan

_INTERRUPTED = 130
_IF_FORBIDDEN = "planning moves takes the right to list nodes and every namespace's pods; ask an operator"


def defrag(
    for_pod: Annotated[
        str | None, typer.Option("--for", metavar="POD", help="Make room for NAME, KIND/NAME or NAMESPACE/NAME.")
    ] = None,
    node: Annotated[str | None, typer.Option("--node", metavar="NAME", help="Empty this node of GPU pods.")] = None,
    card: Annotated[str | None, typer.Option("--card", metavar="UUID", help="Empty this card.")] = None,
    apply: Annotated[bool, typer.Option("--apply", help="Make the moves. Ctrl-C withdraws the plan.")] = False,
    withdraw: Annotated[bool, typer.Option("--withdraw", help="End the plan that runs, whoever asked.")] = False,
    timeout: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help="How long --apply waits while no allocator acts.")
    ] = 60,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", metavar="NAME", help="The namespace of the waiting pods.")
    ] = None,
    release: Release = None,
    install_namespace: InstallNamespaceInFull = None,
    output: Output = Format.TEXT,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_user: AsUser = None,
) -> None:
    """Find the fewest moves that make room for a waiting pod, or that empty a node or a card."""
    goals = {
        flag: value for flag, value in (("--for", for_pod), ("--node", node), ("--card", card)) if value is not None
    }
    if len(goals) > 1:
        raise GpusliceError(f"a plan has one goal; choose between {' and '.join(goals)}")
    if "" in goals.values():
        raise GpusliceError(f"{next(iter(goals))} is empty; give it a value")
    if withdraw and (goals or apply):
        raise GpusliceError("--withdraw ends whichever plan runs, so it takes no goal and no --apply")

    def propose(listing: Listing, own_namespace: str) -> Proposal:
        if for_pod:
            return Goals(listing).for_pod(named_pod(for_pod, namespace, own_namespace, listing.pods.values()))
        if node:
            return Goals(listing).for_node(node)
        return Goals(listing).for_card(card) if card else Goals(listing).survey(namespace)

    def say(line: str) -> None:
        if output is Format.JSON:
            print(printable(line), file=sys.stderr)
        else:
            Page().paragraph(line)

    async def work(kube: Kube) -> tuple[Json, int]:
        install = await find_install(kube, release, install_namespace)
        if withdraw:
            return await _withdraw(kube, install, say), 0
        if (running := await running_plan(kube, install)) and apply:
            raise one_at_a_time(AnotherPlanRuns(running))
        listing = await load_listing(kube, await read_settings(kube, install))
        proposal = propose(listing, kube.credentials.namespace)
        if running:
            proposal.notes.append(sentence(f"{running.plan}, runs now, and the room that it holds is not counted here"))
        report = report_of(proposal, listing)
        if output is Format.TEXT:
            show(report, proposal.goal, applying=apply)
        if apply and proposal.plan.moves:
            return report, await _apply(kube, install, proposal, report, say, timeout)
        return report, 1 if proposal.plan.obstacle else 0

    report, status = on_cluster(kubeconfig, context, work, _IF_FORBIDDEN, as_user)
    if output is Format.JSON:
        print_json(report)
    raise typer.Exit(status)


async def _apply(
    kube: Kube, install: Install, proposal: Proposal, report: Json, say: Callable[[str], None], patience: int
) -> int:
    """Adds the outcome to the report, and returns the exit status."""
    assert proposal.goal is not None
    moves = tuple(move.planned() for move in proposal.plan.moves)
    if len(moves) > MOST_MOVES:
        raise GpusliceError(f"a plan may have {MOST_MOVES} moves, and this has {len(moves)}; use --card for each card")
    plan = MovePlan.new(Asker.USER, proposal.goal, moves, await user_name(kube))
    say("")
    applying = Applying(kube, install, plan, say, patience)
    await applying.run()
    progress = applying.progress
    steps = [{"stage": m.stage, "replacement": m.replacement and m.replacement.to_json()} for m in progress.moves]
    report["applied"] = {"id": plan.id, "outcome": progress.outcome, "reason": progress.reason or None, "moves": steps}
    made = sum(move.stage is Stage.READY for move in progress.moves)
    if progress.outcome is Outcome.DONE:
        say(f"Done: {counted(made, 'move')} to {plan.goal}.")
        return 0
    lines = [f"gpuslice: stopped after {made} of {counted(len(moves), 'move')}: {progress.reason}"]
    for move, step in zip(moves, progress.moves, strict=True):
        if step.stage in (Stage.EVICTED, Stage.REPLACED):
            lines.append(f"{move.pod} was evicted, and its replacement was not Ready yet.")
    print(*map(printable, lines), sep="\n", file=sys.stderr)
    return _INTERRUPTED if applying.was_interrupted else 1


async def _withdraw(kube: Kube, install: Install, say: Callable[[str], None]) -> Json:
    try:
        withdrawn = await withdraw_plan(kube, install)
    except Refused as error:
        raise lacking_role(error, install) from None
    say(f"Withdrew {withdrawn}. No further pod is evicted." if withdrawn else "No plan runs.")
    return {"withdrawn": withdrawn or None}
