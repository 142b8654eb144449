"""Asks the planner whether moves would make room for a waiting pod, for `defrag` and `explain` alike."""

import time
from contextlib import suppress

from allocator.moving.planning import Plan, Planner
from allocator.preemption.members import waits_for_gang
from allocator.query.listing import Listing
from allocator.scheduling.uncharged import why_uncovered
from allocator.state.info import unbound_pod_info
from gpuslice.cli.inspection.installs import full_name
from gpuslice.cli.inspection.invocation import unless_refused
from gpuslice.cli.inspection.pod_state import gates_of
from gpuslice.core.move_plan import StoredPlan, stored_plan_of
from gpuslice.core.names import Install
from gpuslice.core.objects import Pod
from gpuslice.core.stored import FormatError
from gpuslice.kube.client import Kube
from gpuslice.kube.move_plans import moves_path


def planner_of(listing: Listing) -> Planner:
    ledger, placer, pods, budgets = listing.ledger, listing.placer, listing.pods, listing.budgets
    return Planner(ledger, placer, pods, budgets, time.time(), revisions=listing.revisions)


def why_not_waiting_for_room(pod: Pod, listing: Listing) -> str:
    """Words that follow the name of a pod that no room would get placed. Empty if room might."""
    ledger, spec = listing.ledger, pod["spec"]
    if node := spec.get("nodeName"):
        return f"has a node already, {node}"
    if "deletionTimestamp" in pod["metadata"]:
        return "is being deleted"
    info, problems = unbound_pod_info(pod, ledger.settings)
    if problems or info.demand.request is None or spec.get("schedulerName") not in ledger.settings.our_schedulers:
        return "does not wait for a share from this install"
    if gates_of(pod):
        return "is held by a scheduling gate"
    if waits_for_gang(info, ledger):
        return "waits with its gang, and room is made for single pods only"
    return "is not covered by its namespace's quota" if why_uncovered(info, ledger) else ""


def room_for(pod: Pod, listing: Listing, planner: Planner) -> Plan:
    if reason := why_not_waiting_for_room(pod, listing):
        return Plan(obstacle=f"{full_name(pod)} {reason}")
    return planner.make_room(pod)


async def running_plan(kube: Kube, install: Install) -> StoredPlan | None:
    """The plan that is not over, if there is one and the user may read it."""
    with suppress(FormatError):
        stored = stored_plan_of(await unless_refused(kube.find(moves_path(install)), None), install)
        return None if stored is None or stored.is_over else stored
    return None
