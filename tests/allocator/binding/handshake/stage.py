"""A sandbox whose nodes run a played plugin, and where no pod moves unless the test moves it."""

from gpuslice.core.allocation import allocation_of
from gpuslice.kube.paths import NODES, node_path, object_path
from gpuslice.sandbox.nodes import SIMULATED
from tests.allocator.binding.handshake.players import CARDS, name_of
from tests.cluster import gpu_pod, metric, wait_for

# Only pods that ask for it land on the second node.
ASIDE = {"key": "aside", "effect": "NoSchedule"}
MAY_GO_ASIDE = {"tolerations": [{"key": "aside", "operator": "Exists"}]}
# However slow the machine, nothing is evicted unless the test says so.
_SETTINGS = {"handoverSeconds": 600, "ignoredSchedulers": ["old-scheduler"]}


class Stage:
    """A context manager. The nodes are not the sandbox's own, so it neither starts their pods nor minds our edits."""

    def __init__(self, use_cluster, kind, settings=None, **options):
        self.cluster = use_cluster({**kind().settings, **_SETTINGS, **(settings or {})}, (), **options)
        self.player = kind(self.cluster.api)
        self._nodes = []
        self._probes = 0

    def __enter__(self):
        self._add_node(self.player.node("main"))
        self._add_node(self.player.node("aside", taints=[ASIDE]))
        self.wait_for_cards(2 * CARDS)
        return self

    def __exit__(self, *_):
        self.cluster.reset()
        for name in self._nodes:
            self.cluster.api.delete(node_path(name))
        self.wait_for_cards(0)

    def wait_for_cards(self, count):
        replica = self.cluster.sandbox.replicas[0]
        wait_for(lambda: metric(replica, "gpuslice_card_schedulable") == count, f"the ledger to have {count} cards")

    def _add_node(self, node):
        manifest = node.manifest()
        del manifest["metadata"]["labels"][SIMULATED]
        self._nodes.append(node.name)
        self.cluster.api.create(NODES, manifest)

    def crash_and_restart(self):
        sandbox = self.cluster.sandbox
        sandbox.replicas[0].kill()
        # Saves waiting for the Lease to run out.
        install = sandbox.install
        self.cluster.api.delete(object_path("coordination.k8s.io/v1", "leases", install.scheduler, install.namespace))
        sandbox.start_serve()

    def wait_preview(self, saying, mib=4096, **more):
        def preview():
            trial = self.pod("trial", mib, **more)
            return self.cluster.kubectl("create", "--dry-run=server", "-f", "-", stdin=trial).stderr

        wait_for(lambda: saying in preview(), f"a preview that says {saying!r}")

    def pod(self, name, mib=4096, **more):
        return gpu_pod(name, self.player.limits(mib), **more)

    def place(self, name, mib=4096, **more):
        self.cluster.create(self.pod(name, mib, **more))
        return self.placed(name)

    def placed(self, name):
        self.cluster.wait_placed(name)
        return self.cluster.pod(name)

    def on_main(self):
        return [pod for pod in self.cluster.placed() if pod["spec"]["nodeName"] == "main"]

    def admit(self, pod):
        """Plays kubelet and the plugin for a pod. Returns what was given, once the record says the same."""
        given = self.player.call(pod)
        self.player.take_up(pod)
        node = pod["spec"]["nodeName"]
        wanted = {name: [(self.player.card_id(node, n), mib) for n, mib in cards] for name, cards in given.items()}

        def recorded(now):
            return {name: [g[:2] for g in grants] for name, grants in allocation_of(now).containers.items()} == wanted

        # Only a plugin that picks for itself may give anything but what the Binding recorded.
        assert self.player.name == "tencent" or recorded(pod)
        self.cluster.wait_pod(name_of(pod), recorded, f"have the record {wanted}")
        return given

    def admit_in_turn(self, count, after=()):
        """Pods as they arrive on the main node, `after` those named. Fails if two ever await the plugin together."""
        given = {}
        while len(given) < count:
            arrived = wait_for(
                lambda: [p for p in self.on_main() if name_of(p) not in (*after, *given)], "the next pod"
            )
            assert len(arrived) == 1, f"{[name_of(pod) for pod in arrived]} await the plugin together"
            given[name_of(arrived[0])] = self.admit(arrived[0])
        return given

    def assert_held_back(self, name):
        """A later pod gets all the way through on the other node, while this one stays unbound."""
        self._probes += 1
        there = {"nodeSelector": {"kubernetes.io/hostname": "aside"}, **MAY_GO_ASIDE}
        self.admit(self.place(f"probe-{self._probes}", 1024, **there))
        assert not self.cluster.pod(name)["spec"].get("nodeName")

    def leave_running(self, name, card, mib, node="main"):
        """As the old scheduler and the plugin left it."""
        limits, annotations = self.player.left_running(node, card, mib)
        pod = gpu_pod(name, limits, annotations=annotations, nodeName=node, schedulerName="old-scheduler")
        self.player.report(self.cluster.create(pod), phase="Running")
        return self.cluster.pod(name)

    def wait_event(self, name, reason):
        return wait_for(lambda: [e["message"] for e in self.cluster.events(name) if e["reason"] == reason], reason)[0]
