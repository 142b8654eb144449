"""Chooses the nodes to verify, and gives a result for those where no trial pod can run."""

from collections.abc import Collection, Sequence

from allocator.state.info import NodeInfo
from allocator.state.ledger import Ledger
from allocator.state.room import NodeRoom
from gpuslice.cli.doctor.plugin import is_meant_for_us
from gpuslice.cli.verify.result import NodeResult, failure
from gpuslice.core import names
from gpuslice.core.errors import RUN_DOCTOR, GpusliceError, quoted

# A CUDA context alone takes some hundreds of MiB, and must not eat into a neighbour's share.
_TRIAL_MIB = 1024
# Where the share is a limit, the context must fit in it with room to spare.
_ENFORCED_TRIAL_MIB = 2048


def nodes_to_verify(ledger: Ledger, named: Sequence[str]) -> list[str]:
    """Returns the named nodes, or else every GPU node that is not simulated."""
    if unknown := [name for name in named if name not in ledger.rooms]:
        raise GpusliceError(f"there is no node {quoted(unknown[0])}; `gpuslice status` lists the GPU nodes")
    gpu_nodes = [name for name in sorted(ledger.rooms) if is_meant_for_us(ledger.nodes[name].info)]
    if chosen := list(dict.fromkeys(named)) or [n for n in gpu_nodes if not _is_simulated(ledger.nodes[n].info)]:
        return chosen
    if gpu_nodes:
        raise GpusliceError("every GPU node here is simulated, and runs no container; start the sandbox with --kubelet")
    raise GpusliceError("no node offers a card, or is labelled as having GPUs; `gpuslice doctor` names the fix")


def enforced_on(node: NodeInfo) -> tuple[str, ...]:
    return node.offer.inventory.enforces if node.offer else ()


def trial_mib(room: NodeRoom, enforces: Collection[str] = ()) -> int:
    wanted = _ENFORCED_TRIAL_MIB if "memory" in enforces else _TRIAL_MIB
    return min(wanted, max(card.size_mib for card in room.cards if card.usable))


def needs_an_instance(room: NodeRoom, mib: int) -> bool:
    """Whether only MIG instances have room. A pod that does not require one may be charged too little for them."""
    return all(card.mig for card in room.cards if card.takes_pods and card.free_mib >= mib)


def result_without_a_pod(node: NodeInfo, room: NodeRoom) -> NodeResult | None:
    """Returns the node's result, or None if a trial pod should run. A full node is skipped, so nothing is preempted."""
    if _is_simulated(node):
        return NodeResult("skipped", "the node is simulated, and runs no container")
    if room.closed or node.offer is None:
        return NodeResult("failed", room.closed or "no device plugin offers a card here", RUN_DOCTOR)
    if not node.cards:
        inventory = node.offer.inventory
        reason = next(iter((*(card.reason for card in inventory.skipped), *inventory.warnings)), "it finds none")
        return failure("no card is offered", reason)
    if not any(card.healthy for card in node.cards):
        return failure("no card is healthy", node.cards[0].reason)
    if not any(card.usable for card in room.cards):
        keys = " and ".join(node.cordoned_by(*(card for card in node.cards if card.healthy)))
        return NodeResult("skipped", "its healthy cards are cordoned", f"Take one out of {keys}.")
    mib = trial_mib(room, enforced_on(node))
    if not any(card.takes_pods and card.free_mib >= mib for card in room.cards):
        return NodeResult("skipped", f"no card has room for a pod of {mib} MiB", "Verify it again when one has.")
    return None


def _is_simulated(node: NodeInfo) -> bool:
    return names.SIMULATED in node.labels
