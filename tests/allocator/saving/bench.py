"""The real scheduler and saver, with a clock of the test's own. Pods are created at time 0 by default."""

from datetime import UTC, datetime

from allocator.gangs.unplaced import UnplacedGangs
from allocator.saving.saver import Saver
from tests.allocator.scheduling.test_quota import Bench
from tests.builders import info_of

AFTER = 60


def made_at(seconds, made):
    stamp = datetime.fromtimestamp(seconds, UTC).isoformat()
    return {**made, "metadata": {**made["metadata"], "creationTimestamp": stamp}}


class SavingBench(Bench):
    def __init__(self, *objects, **settings):
        super().__init__(*objects, **{"reserveAfterSeconds": AFTER, **settings})
        self.term, self.gangs = "term", UnplacedGangs()
        self.saver = Saver(None, self.ledger, self.placer, self.waiting, self.gangs, lambda: self.term)

    def info(self, made):
        return info_of(made, self.ledger)

    def saved_at(self, now):
        """The UUIDs of each pod's saved cards."""
        self.saver.step(now)
        return {pod.name: sorted(grant.uuid for grant in pod.grants) for pod in self.ledger.saved.pods.values()}

    def end(self, *names):
        for name in names:
            self.waiting.remove(f"uid-{name}")
            self.saver.forget_pod(f"uid-{name}")
            self.ledger.forget_pod(f"uid-{name}")
