"""A proposal as JSON, and that JSON as text."""

import time
from collections.abc import Sequence

from allocator.moving.movable import unready_siblings, why_marked
from allocator.moving.planning import Move, Plan
from allocator.query.listing import Listing
from gpuslice.cli.defrag.goals import Option, Proposal
from gpuslice.cli.inspection.terminal import Page, sentence
from gpuslice.core import names
from gpuslice.core.errors import counted, listed
from gpuslice.core.move_plan import Goal, GoalKind
from gpuslice.core.quota import granted
from gpuslice.core.rawjson import Json

_MOST_LINES = 20


def report_of(proposal: Proposal, listing: Listing) -> Json:
    goal, plan, notes = proposal.goal, proposal.plan, [*proposal.notes]
    if not plan.proven:
        doubt = "a plan may exist after all" if plan.obstacle else "fewer moves may do"
        notes.append(f"The search was cut short, so {doubt}.")
    if plan.not_considered:
        notes.append(f"Not considered, and kube-scheduler may refuse the pod for: {', '.join(plan.not_considered)}.")
    if listing.hidden:
        notes.append(f"You may not list {listed(listing.hidden)}, so this ignores them. The allocator does not.")
    if unready := unready_siblings((listing.pods[move.pod.uid] for move in plan.moves), listing.pods.values()):
        notes.append(
            f"Not Ready, so the moves take a replica from a workload that is short already: {listed(unready)}."
        )
    if goal and goal.kind is not GoalKind.POD and plan.reaches_goal:
        notes.append(_not_cordoned(goal, listing))
    return {
        "goal": goal.to_json() if goal else None,
        **_plan_json(plan, listing),
        "remaining": [
            {"namespace": p["metadata"]["namespace"], "name": p["metadata"]["name"], "mark": why_marked(p, time.time())}
            for p in proposal.remaining
        ],
        "waiting": [_option_json(option, listing) for option in proposal.waiting],
        "nodes": [_option_json(option, listing) for option in proposal.nodes],
        "notes": notes,
        "applied": None,
    }


def _not_cordoned(goal: Goal, listing: Listing) -> str:
    what, command = f"Node {goal.node}", f"kubectl cordon {goal.node}"
    if goal.card:
        info = listing.ledger.nodes[goal.node].info
        if goal.card in info.cordoned:
            return "The card is cordoned, so it stays empty."
        cards = ",".join([*sorted(dict(info.cordons).get(names.CORDONED_GPUS, ())), goal.card])
        what, command = "The card", f"kubectl annotate --overwrite node {goal.node} {names.CORDONED_GPUS}={cards}"
    elif listing.ledger.nodes[goal.node].info.unschedulable:
        return f"{what} is cordoned, so it stays empty."
    return f"{what} is not cordoned, so new pods may land on it. To keep it empty: `{command}`."


def _option_json(option: Option, listing: Listing) -> Json:
    return {"name": option.name, **_plan_json(option.plan, listing)}


def _plan_json(plan: Plan, listing: Listing) -> Json:
    kept = [{"namespace": p.namespace, "name": p.name, "node": p.node, "reason": why} for p, why in plan.staying]
    moves = [_move_json(move, listing) for move in plan.moves]
    return {"moves": moves, "obstacle": plan.obstacle or None, "proven": plan.proven, "kept": kept}


def _move_json(move: Move, listing: Listing) -> Json:
    def place(node: str, uuids: set[str]) -> Json:
        cards = [card for card in listing.ledger.nodes[node].info.cards if card.uuid in uuids]
        return {"node": node, "cards": [{"index": card.index, "uuid": card.uuid} for card in cards]}

    pod, new = move.pod, move.allocation.containers.values()
    return {
        "namespace": pod.namespace,
        "name": pod.name,
        "memoryMiB": granted(pod.grants).memory_mib,
        "from": place(pod.node, {grant.uuid for grant in pod.grants}),
        "to": place(move.node, {grant.uuid for grants in new for grant in grants}),
    }


def show(report: Json, goal: Goal | None, *, applying: bool) -> None:
    page, moves = Page(), report["moves"]
    page.paragraph(_headline(report, goal))
    rows = [[_key(m), f"{m['memoryMiB']} MiB", _place(m["from"]), "->", _place(m["to"])] for m in moves]
    page.table(rows, "  ")
    _section(page, "Kept in place", [f"{_key(pod)} on {pod['node']} {pod['reason']}" for pod in report["kept"]])
    remaining = [f"{_key(pod)} {pod['mark']}".rstrip() for pod in report["remaining"]]
    _section(page, "Pods with no GPU that remain, besides DaemonSets' and static ones", remaining)
    _section(page, "Waiting pods, in the scheduler's order", [_option(each) for each in report["waiting"]])
    nodes = sorted(report["nodes"], key=lambda node: bool(node["obstacle"]))
    _section(page, "Nodes, each by itself", [_option(each) for each in nodes])

    notes = [*report["notes"]]
    if nodes and not nodes[0]["obstacle"]:
        notes.append(f"To empty one, name it: `gpuslice defrag --node {nodes[0]['name']}`.")
    if goal and goal.pod and report["obstacle"]:
        notes.append(f"`gpuslice explain -n {goal.pod.namespace} {goal.pod.name}` says more of the pod.")
    if moves and not applying:
        notes.append("Nothing was changed. Add --apply to make these moves; each pod is evicted, and starts anew.")
    if notes:
        page.line()
    for note in notes:
        page.paragraph(note)


def _headline(report: Json, goal: Goal | None) -> str:
    moves, obstacle = report["moves"], report["obstacle"]
    if goal is None:
        pods = "No moves would help a waiting pod" if report["waiting"] else "No GPU pod waits"
        emptiable = sum(not node["obstacle"] for node in report["nodes"])
        return f"{pods}. {counted(emptiable, 'node') if emptiable else 'No node'} could be emptied."
    if obstacle:
        return f"No moves {f'make room for {goal.pod}' if goal.pod else goal}: {obstacle}."
    if moves:
        return f"{counted(len(moves), 'move')} would {goal}:"
    if goal.pod:
        return f"No move is needed: {goal.pod} has room on {goal.node}, once any terminating pods have gone."
    return sentence(f"no move is needed to {goal}: no GPU pod stays there")


def _option(option: Json) -> str:
    if not (obstacle := option["obstacle"]):
        return f"{option['name']}: {counted(len(option['moves']), 'move') if option['moves'] else 'has room already'}"
    kept = [f"{_key(pod)} {pod['reason']}" for pod in option["kept"]]
    return f"{option['name']}: {obstacle}" + (f"{'; the first' * (len(kept) > 1)}: {kept[0]}" if kept else "")


def _section(page: Page, title: str, lines: Sequence[str]) -> None:
    page.heading(title, when=lines)
    for line in lines[:_MOST_LINES]:
        page.paragraph(line, "  ")
    if hidden := len(lines[_MOST_LINES:]):
        page.line(f"  and {hidden} more; -o json lists them all")


def _key(pod: Json) -> str:
    return f"{pod['namespace']}/{pod['name']}"


def _place(place: Json) -> str:
    indexes = [str(card["index"]) for card in place["cards"]]
    return f"{place['node']} {'card' if len(indexes) == 1 else 'cards'} {','.join(indexes)}"
