"""Finds the cards that pods hold and that their node no longer offers in good order, for doctor, status and explain."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from allocator.state.info import NodeInfo, PodInfo
from allocator.state.node_state import NodeState

_DELETE = "delete the pod, so that its replacement gets another card"
_LOOK = "Check `nvidia-smi` and the kernel log there."


class Loss(NamedTuple):
    kind: Literal["missing", "unhealthy", "withdrawn", "unidentified"]
    # Follows "card X of node Y".
    state: str
    fix: str


def loss_of(uuid: str, node: NodeInfo) -> Loss | None:
    """What has become of a card that a pod on this node holds. None if it is on offer and healthy."""
    if card := next((card for card in node.cards if card.uuid == uuid), None):
        state = f"is unhealthy: {card.reason or 'no reason is given'}"
        return None if card.healthy else Loss("unhealthy", state, f"{_LOOK} Unless the card recovers, {_DELETE}.")
    if not node.uid:
        return Loss("missing", "has gone with the node", f"Unless the node returns, {_DELETE}.")
    offer = node.offer
    if offer is None or (offer.inventory.draining and not node.cards):
        cause = "the node's inventory cannot be read" if node.problem else "no device plugin lists the node's cards"
        fix = f"Get the device plugin there to list them again. If the node has lost its GPUs, {_DELETE}."
        return Loss("missing", f"is unaccounted for: {cause}", fix)
    if skipped := next((card for card in offer.inventory.skipped if card.uuid == uuid), None):
        fix = f"The pod may still work. If it does not, mend that cause or {_DELETE}."
        return Loss("withdrawn", f"is no longer offered: {skipped.reason}", fix)
    if node.cards and offer.may_offer_again(uuid):
        fix = f"The node takes no new GPU pod until this one has gone: drain the node, or {_DELETE}."
        return Loss("unidentified", "is not one that the device plugin there can identify", fix)
    return Loss("missing", "is no longer in the node's inventory", f"{_LOOK} Unless the card returns, {_DELETE}.")


def lost_cards(node: NodeState) -> Iterator[tuple[str, Loss, list[PodInfo]]]:
    """Yields the UUID of each lost card, what has become of it, and its pods."""
    holders: dict[str, list[PodInfo]] = {}
    for pod in sorted(node.tenants.values(), key=lambda pod: pod.key):
        for grant in pod.grants:
            holders.setdefault(grant.uuid, []).append(pod)
    return ((uuid, loss, pods) for uuid, pods in sorted(holders.items()) if (loss := loss_of(uuid, node.info)))
