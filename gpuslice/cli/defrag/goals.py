"""Turns what the user asked for into a goal and the moves that reach it. Nothing here talks to the cluster."""

from dataclasses import dataclass, field
from typing import NamedTuple

import orjson

from allocator.moving.destinations import Destinations
from allocator.moving.movable import belongs_to_node
from allocator.moving.planning import Plan, Stay
from allocator.query.listing import Listing
from allocator.state.info import unbound_pod_info
from gpuslice.cli.inspection.installs import full_name
from gpuslice.cli.inspection.moves import planner_of, room_for, why_not_waiting_for_room
from gpuslice.core.errors import GpusliceError, counted, listed, quoted
from gpuslice.core.move_plan import Goal, GoalKind, PodRef
from gpuslice.core.objects import Pod
from gpuslice.core.pods import controller_of
from gpuslice.core.quota import granted

# With no goal, how many unlike waiting pods, and how many nodes, are planned for.
MOST_SURVEYED = 50


class Option(NamedTuple):
    """A waiting pod or a node, and what moves would do for it."""

    name: str
    plan: Plan


@dataclass
class Proposal:
    # None if a survey finds no pod to help. Its node is empty if no room can be made for its pod.
    goal: Goal | None = None
    plan: Plan = field(default_factory=Plan)
    # The pods without a card that an emptied node would still have, but for its DaemonSets' and its static ones.
    remaining: list[Pod] = field(default_factory=list)
    # From a survey.
    waiting: list[Option] = field(default_factory=list)
    nodes: list[Option] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Goals:
    def __init__(self, listing: Listing) -> None:
        self._listing, self._ledger, self._planner = listing, listing.ledger, planner_of(listing)

    def for_pod(self, pod: Pod) -> Proposal:
        return self._for_pod(pod, room_for(pod, self._listing, self._planner))

    def for_node(self, node: str) -> Proposal:
        if node not in self._ledger.nodes or not self._ledger.nodes[node].info.cards:
            raise GpusliceError(f"there is no node {quoted(node)} with cards; `gpuslice status` lists those")
        plan, notes = self._planner.empty_node(node), []
        if plan.obstacle and (wider := self._planner.empty_node(node, onto_empty=True)).reaches_goal:
            plan, notes = wider, ["These moves use a node that is empty now, so no fewer nodes will be in use."]
        leaving = {move.pod.uid for move in plan.moves} | {stay.pod.uid for stay in plan.staying}
        there = (pod for uid, pod in self._listing.pods.items() if pod["spec"].get("nodeName") == node)
        others = (p for p in there if p["metadata"]["uid"] not in leaving and "deletionTimestamp" not in p["metadata"])
        remaining = sorted((pod for pod in others if not belongs_to_node(pod)), key=full_name)
        return Proposal(Goal(GoalKind.NODE, node), plan, [] if plan.obstacle else remaining, notes=notes)

    def for_card(self, uuid: str) -> Proposal:
        """`uuid` may be just the start of one."""
        cards = [(card, name) for name, node in self._ledger.nodes.items() for card in node.info.cards]
        found = [each for each in cards if each[0].uuid == uuid] or [e for e in cards if e[0].uuid.startswith(uuid)]
        if instances := [card.uuid for card, _ in cards if card.parent == uuid]:
            raise GpusliceError(f"card {uuid} is divided; name one of its MIG instances: {listed(instances, 7)}")
        if len(found) != 1:
            which = f"{len(found)} cards have" if found else "no card has"
            raise GpusliceError(f"{which} a UUID that starts with {quoted(uuid)}; `gpuslice status` lists them")
        card, node = found[0]
        return Proposal(Goal(GoalKind.CARD, node, card=card.uuid), self._planner.empty_card(node, card.uuid))

    def survey(self, namespace: str | None) -> Proposal:
        """The plan for the first waiting pod that moves would help, or else the nodes that could be emptied."""
        pods = [pod for pod in self._listing.pods.values() if namespace in (None, pod["metadata"]["namespace"])]
        pods = sorted((pod for pod in pods if self._asks_for_a_share(pod)), key=self._turn)
        plans: dict[bytes, Plan] = {}
        waiting, proposal = [], None
        for pod in pods:
            if (kind := self._kind(pod)) not in plans:
                if len(plans) == MOST_SURVEYED:
                    break
                plan = room_for(pod, self._listing, self._planner)
                plans[kind] = plan._replace(obstacle=plan.obstacle.removeprefix(f"{full_name(pod)} "))
            waiting.append(Option(full_name(pod), plans[kind]))
            if proposal is None and plans[kind].moves:
                proposal = self._for_pod(pod, plans[kind])
        proposal = proposal or self._emptiable()
        proposal.waiting = waiting
        if namespace:
            proposal.notes.append(f"Waiting pods were looked for only in namespace {quoted(namespace)}.")
        if later := len(pods) - len(waiting):
            proposal.notes.append(f"Not looked at: {counted(later, 'later pod')}. Name one with --for.")
        return proposal

    def _for_pod(self, pod: Pod, plan: Plan) -> Proposal:
        goal = Goal(GoalKind.POD, plan.placed[0].node if plan.placed else "", PodRef.from_json(pod["metadata"]))
        if not plan.moves and not plan.staying:
            return Proposal(goal, plan)
        # The planner names those nearest in the way. Any other on the pod's nodes may be why it found no better plan.
        nodes, known = self._ledger.nodes, {stay.pod.uid for stay in plan.staying}
        usable = Destinations(self._ledger, self._listing.pods, [node.info for node in nodes.values()]).of(pod)
        tenants = (each for node in sorted(usable) for each in nodes[node].tenants.values())
        others = (each for each in tenants if each.grants and each.ends_at is None and each.uid not in known)
        kept = (Stay(each, reason) for each in others if (reason := self._planner.movable.why_stays(each)))
        return Proposal(goal, plan._replace(staying=(*plan.staying, *kept)))

    def _emptiable(self) -> Proposal:
        held = {
            name: sum(granted(pod.grants).memory_mib for pod in node.tenants.values() if pod.ends_at is None)
            for name, node in self._ledger.nodes.items()
        }
        used = sorted((name for name in held if held[name]), key=lambda name: (held[name], name))
        proposal = Proposal(nodes=[Option(name, self._planner.empty_node(name)) for name in used[:MOST_SURVEYED]])
        if fuller := len(used[MOST_SURVEYED:]):
            proposal.notes.append(f"Not looked at: {counted(fuller, 'fuller node')}. Name one with --node.")
        return proposal

    def _asks_for_a_share(self, pod: Pod) -> bool:
        if pod["spec"].get("nodeName") or "deletionTimestamp" in pod["metadata"]:
            return False
        return unbound_pod_info(pod, self._ledger.settings)[0].demand.request is not None

    def _turn(self, pod: Pod) -> tuple[int, float, str]:
        """kube-scheduler's order: the highest priority, and then the longest wait."""
        info, _ = unbound_pod_info(pod, self._ledger.settings)
        return -info.priority, info.created, info.key

    def _kind(self, pod: Pod) -> bytes:
        """Equal for replicas that one plan stands for."""
        owner = controller_of(pod)
        is_replica = owner.get("kind") == "ReplicaSet" and not why_not_waiting_for_room(pod, self._listing)
        return orjson.dumps([owner.get("uid") if is_replica else full_name(pod), pod["metadata"].get("annotations")])
