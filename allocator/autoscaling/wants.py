"""Follows the unbound pods, and says which of them a new node could help.

It goes by the pod watch, since kube-scheduler does not call filter for a pod that no node suits.
"""

from collections.abc import Hashable, Mapping

from allocator.autoscaling.packing import Want
from allocator.gangs.members import why_too_intricate
from allocator.gangs.needs import left_unbound, need_of
from allocator.gangs.peers import rules_among
from allocator.gangs.unplaced import UnplacedGang
from allocator.scheduling.uncharged import why_uncovered
from allocator.state.gangs import Waiting, waiting_member
from allocator.state.ledger import Ledger
from allocator.state.predicates import REQUIRED
from gpuslice.core.confinement import confined
from gpuslice.core.errors import GpusliceError
from gpuslice.core.gang import Gang
from gpuslice.core.objects import Pod
from gpuslice.core.pods import condition, was_refused
from gpuslice.core.rawjson import mapping, sequence
from gpuslice.core.settings.pools import HOSTNAME


class RefusedPods:
    """Our pods that kube-scheduler has tried in vain."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.pods: dict[str, Waiting] = {}
        # The UIDs of those that wait for something other than a node.
        self._otherwise_held: set[str] = set()

    def observe(self, pod: Pod) -> None:
        uid = pod["metadata"]["uid"]
        self.forget(uid)
        if pod["spec"].get("nodeName") or pod["spec"].get("schedulerName") not in self._ledger.settings.our_schedulers:
            return
        try:
            with confined("the pod"):
                if was_refused(pod) and (waiting := waiting_member(pod, self._ledger.settings)).ours:
                    if _awaits_claim(pod) or mapping(pod, "status").get("nominatedNodeName"):
                        self._otherwise_held.add(uid)
                    self.pods[uid] = waiting
        except GpusliceError:
            self.forget(uid)

    def forget(self, uid: str) -> None:
        self.pods.pop(uid, None)
        self._otherwise_held.discard(uid)

    def wants(self, unplaced: Mapping[Gang, UnplacedGang]) -> dict[Hashable, Want]:
        """By UID or gang, the highest priority and then the oldest first. A gang that lacks members is left out."""
        gangs, found = self._ledger.gangs, dict[Hashable, Want]()
        for gang in {each.pod.gang for each in self.pods.values() if each.pod.gang and gangs.of(each.pod.uid)}:
            if size := gangs.size(gang):
                found |= self._of_gang(gang, size, unplaced.get(gang))
        for uid, each in self.pods.items():
            if not (each.pod.gang and gangs.size(each.pod.gang)) and self._is_free(each):
                found[uid] = Want((each,))
        ranked = sorted(found.items(), key=lambda item: max(_rank(item[1]), _rank(found.get(item[1].follows, item[1]))))
        return {key: want for key, want in ranked if not _is_tied_to_a_node(want)}

    def _of_gang(self, gang: Gang, size: int, unplaced: UnplacedGang | None) -> dict[Hashable, Want]:
        state = self._ledger.gangs.states[gang]
        need = need_of(state, size, owed=left_unbound(state))
        # The gang scheduler also knows of members that have done their work.
        needed = unplaced.needed if unplaced else need.together
        ready = [each for each in need.ready if self._is_free(each)]
        if (need.missing and not unplaced) or len(ready) < needed or why_too_intricate(ready, {}, self._ledger):
            return {}
        alone: dict[Hashable, Want] = {
            each.pod.uid: Want((each,), follows=gang if needed else None) for each in ready[needed:]
        }
        return {gang: Want(ready[:needed], needed), **alone} if needed else alone

    def _is_free(self, each: Waiting) -> bool:
        """Whether the pod has no room reserved or claimed, and nothing but the lack of it holds the pod back."""
        uid, ledger = each.pod.uid, self._ledger
        has_room = uid in ledger.reservations or uid in ledger.bound
        return not (has_room or each.gated or uid in self._otherwise_held or why_uncovered(each.pod, ledger))


def _rank(want: Want) -> tuple[int, float, str]:
    pods = [each.pod for each in want.members]
    return -min(pod.priority for pod in pods), max(pod.created for pod in pods), pods[0].key


def _awaits_claim(pod: Pod) -> bool:
    """Whether kube-scheduler refused it for a volume claim that is missing, unbound or in use."""
    return "persistentvolumeclaim" in str(condition(pod, "PodScheduled").get("message")).lower()


def _is_tied_to_a_node(want: Want) -> bool:
    """Whether a member must share a node with a pod that is none of the members. A new node has no such pod."""
    stated = (sequence(each.spec, "affinity", "podAffinity", REQUIRED) for each in want.members)
    tied = [any(term.get("topologyKey") == HOSTNAME for term in terms) for terms in stated]
    if not any(tied):
        return False
    rules = rules_among([(each.spec, each.labels) for each in want.members], want.members[0].pod.namespace)
    return any(is_tied and not own.seeks for is_tied, own in zip(tied, rules, strict=True))
