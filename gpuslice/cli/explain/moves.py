"""Adds to the explanation of a pod that lacks room what moving other pods would do, or is doing."""

from dataclasses import replace

from allocator.query.listing import complete_listing
from allocator.state.ledger import Ledger
from gpuslice.cli.explain.explanation import Explanation
from gpuslice.cli.inspection.installs import full_name
from gpuslice.cli.inspection.moves import planner_of, room_for, running_plan
from gpuslice.core.errors import counted, listed
from gpuslice.core.move_plan import Stage, StoredPlan
from gpuslice.core.names import Install
from gpuslice.core.objects import Pod
from gpuslice.kube.client import Kube


async def with_moves(
    kube: Kube, pod: Pod, explanation: Explanation, install: Install, ledger: Ledger, pods: dict[str, Pod]
) -> Explanation:
    """`pods` has the ledger's pods by UID."""
    if not explanation.nodes:
        return explanation
    stored = await running_plan(kube, install)
    if stored and stored.plan.goal.pod and stored.plan.goal.pod.uid == pod["metadata"]["uid"]:
        fix = "Wait for the moves. `gpuslice defrag --withdraw` ends them."
        return replace(explanation, details=[_how_far(stored), *explanation.details], fixes=[fix])
    if stored and (booked := [n.name for n in explanation.nodes if n.fits and n.name in _nodes_of(stored)]):
        kept = f"Plan {stored.plan.id} moves pods, and may hold the room that looks free on {listed(booked, 3)}."
        return replace(explanation, details=[kept, *explanation.details])
    if explanation.quota or any(node.fits for node in explanation.nodes):
        return explanation
    listing = await complete_listing(kube, ledger, pods)
    if not (moves := room_for(pod, listing, planner_of(listing)).moves):
        return explanation
    unless = f", unless {' or '.join(listing.hidden)} that you may not list keep them" if listing.hidden else ""
    command = f"gpuslice defrag --for {full_name(pod)}" + (
        f" --release {install.name}" * (install.name != Install().name)
    )
    fix = f"Make room by moving {counted(len(moves), 'other pod')}{unless}: `{command}` shows how."
    return replace(explanation, fixes=[fix, *explanation.fixes])


def _nodes_of(stored: StoredPlan) -> set[str]:
    return {node for move in stored.plan.moves for node in (move.source, move.destination)}


def _how_far(stored: StoredPlan) -> str:
    plan, progress = stored.plan, stored.progress
    if progress is None:
        return f"Plan {plan.id} is to make room for it on {plan.goal.node}, and no allocator has taken it up yet."
    made = sum(move.stage in (Stage.READY, Stage.GONE) for move in progress.moves)
    return (
        f"Plan {plan.id} is making room for it on {plan.goal.node}: {made} of {counted(len(plan.moves), 'move')} made."
    )
