"""One what-if: drains nodes, places the pods that wait, then the evicted ones' replacements, then the manifests'."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from allocator.capacity.replicas import Replicas, Template, replacements, waiting_pods
from allocator.capacity.trial import Trial
from allocator.query.listing import Listing
from gpuslice.core.gang import Gang


class Fit(NamedTuple):
    """What becomes of a template's pods."""

    wanted: int
    # Those that are placed now, and stay where they are.
    running: int
    # Where the others would go.
    nodes: Counter[str]
    # The first that would be left without a card.
    stuck: Replicas | None

    @property
    def fitting(self) -> int:
        return self.running + self.nodes.total()


class WhatIf:
    """Changes nothing in the listing, and is valid until its ledger changes. See `Trial` for the arguments."""

    def __init__(
        self,
        listing: Listing,
        templates: Sequence[Template] = (),
        drained: Collection[str] = (),
        succeeded: Mapping[Gang, int] | None = None,
    ) -> None:
        ledger, pods = listing.ledger, listing.pods
        self.trial = Trial(ledger, listing.placer, pods, drained, succeeded)
        new = [each for template in templates for each in template.new]
        leaving = [uid for template in templates for uid in template.leaving]
        outdated = [uid for each in new for uid in each.outdated]
        # An outdated pod that holds no card stands in nobody's way.
        leaving += [uid for uid in outdated if uid not in ledger.bound or ledger.bound[uid].node in drained]
        self.trial.remove(leaving)

        ending = set(leaving)
        self.waiting = [each for each in waiting_pods(ledger, pods.values()) if each.member.pod.uid not in ending]
        self.evicted = [each for each in replacements(ledger, pods, drained) if each.member.pod.uid not in ending]
        self._by_uid = {each.member.pod.uid: each for each in (*self.waiting, *self.evicted)}
        self.queue = [*self.waiting, *self.evicted, *new]
        self.trial.run(self.queue)

    def fit(self, template: Template) -> Fit:
        present = [self._by_uid[uid] for uid in template.kept if uid in self._by_uid]
        own = [each for each in (*present, *template.new) if each.member.pod.demand.request]
        nodes = Counter(node for each in own for node in self.trial.placed[each])
        return Fit(
            template.wanted, len(template.kept) - len(present), nodes, next(filter(self.trial.lacking, own), None)
        )

    def homeless(self) -> list[Replicas]:
        """The drained nodes' pods whose replacements would find no card."""
        return [each for each in self.evicted if self.trial.lacking(each)]
