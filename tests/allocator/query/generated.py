"""Small random clusters and pods, tight enough that every resource often decides."""

from gpuslice.core import names
from gpuslice.sandbox.nodes import Node, simulated_cards
from tests.builders import CORES, COUNT, MEMORY, PERCENT
from tests.cluster import container, gpu_pod

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
HOSTNAME = "kubernetes.io/hostname"
# Each resource's unit. A node has up to 12 units, and a container asks for 1 to 4.
UNITS = {
    "cpu": (500, "m"),
    "memory": (512, "Mi"),
    "ephemeral-storage": (1024, "Mi"),
    "hugepages-2Mi": (64, "Mi"),
    "rdma/hca": (1, ""),
    "example.com/dongle": (1, ""),
}
RUNTIME_CLASS = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "heavy"},
    "handler": "heavy",
    "overhead": {"podFixed": {"cpu": "500m", "memory": "512Mi"}},
}
PORT = {"containerPort": 8080, "hostPort": 8080}


def quantity(resource, units):
    size, suffix = UNITS[resource]
    return f"{units * size}{suffix}"


class Generator:
    def __init__(self, chance):
        self.chance = chance

    def one_in(self, times):
        return self.chance.randrange(times) == 0

    def nodes(self, prefix):
        """The first has the cards for any pod, so that admission denies none."""
        sizes = [[16000, 16000]] + [self.chance.choices([8000, 16000], k=self.chance.randint(1, 2)) for _ in range(2)]
        return [self._node(f"{prefix}-{number}", each) for number, each in enumerate(sizes)]

    def _node(self, name, sizes):
        offered = [resource for resource in UNITS if resource in ("cpu", "memory") or not self.one_in(4)]
        effects = {"NoSchedule": 6, "NoExecute": 12, "PreferNoSchedule": 20}
        return Node(
            name,
            simulated_cards(name, sizes),
            pods=self.chance.choice([2, 3, 5, 110]),
            labels={"zone": self.chance.choice("ab"), "rank": str(self.chance.randint(1, 3))},
            taints=[{"key": "team", "value": "ml", "effect": e} for e, odds in effects.items() if self.one_in(odds)],
            capacity={resource: quantity(resource, self.chance.randint(3, 12)) for resource in offered},
        )

    def resident(self, name, node):
        """A pod with no GPU that is already on the node, which it may overfill."""
        pod = self._pod(name, {}, nodeName=node.name, tolerations=[{"operator": "Exists"}])
        if self.one_in(25):
            term = {"labelSelector": {"matchLabels": {"colour": "red"}}, "topologyKey": "zone"}
            pod["spec"]["affinity"] = {"podAntiAffinity": {REQUIRED: [term]}}
        if self.one_in(4):
            pod["spec"]["containers"][0]["ports"] = [PORT]
        return pod

    def gpu_pod(self, name, nodes):
        pod = self._pod(name, self._share())
        spec, choice = pod["spec"], self.chance.choice
        if self.one_in(6):
            spec["containers"].append(container("second", {MEMORY: 2000, **self._amounts()}))
            spec.pop("resources", None)
        if self.one_in(2):
            spec["tolerations"] = [{"key": "team", **choice([{"operator": "Exists"}, {"value": choice(["ml", "x"])}])}]
        if self.one_in(8):
            spec["nodeSelector"] = {"zone": choice("ab")}
        if self.one_in(8):
            wanted = {"key": "rank", "operator": choice(["In", "NotIn", "Gt", "Lt"]), "values": ["2"]}
            spec["affinity"] = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [wanted]}]}}}
        elif self.one_in(25):
            term = {"labelSelector": {"matchLabels": {"colour": "blue"}}, "topologyKey": HOSTNAME}
            spec["affinity"] = {choice(["podAffinity", "podAntiAffinity"]): {REQUIRED: [term]}}
        if self.one_in(20):
            spec["containers"][0]["ports"] = [PORT]
        elif self.one_in(20):
            spec["containers"][0]["ports"], spec["hostNetwork"] = [{"containerPort": PORT["hostPort"]}], True
        if self.one_in(8):
            pod["metadata"]["annotations"] = choice(
                [{names.POLICY: "spread"}, {names.AVOID_UUIDS: choice(nodes[1:]).cards[0].uuid}]
            )
        return pod

    def _share(self):
        mib = self.chance.randrange(1000, 9000, 1000)
        rare = [{PERCENT: 50}, {MEMORY: mib, CORES: 60}, {MEMORY: mib, COUNT: 2}]
        return self.chance.choice(rare) if self.one_in(4) else {MEMORY: mib}

    def _amounts(self):
        amounts = {name: quantity(name, self.chance.randint(1, 4)) for name in UNITS if self.one_in(4)}
        # Huge pages must come with CPU or memory.
        return {"memory": quantity("memory", 1), **amounts} if "hugepages-2Mi" in amounts else amounts

    def _pod(self, name, share, **spec):
        labels = {"colour": self.chance.choice(["red", "blue"])}
        pod = gpu_pod(name, share | self._amounts(), labels=labels, **spec)
        spec = pod["spec"]
        if "cpu" in (resources := spec["containers"][0]["resources"])["limits"] and self.one_in(2):
            resources["requests"] = {"cpu": quantity("cpu", self.chance.randint(0, 1))}
        if self.one_in(4):
            kinds = self.chance.choices([{}, {"restartPolicy": "Always"}], k=2)
            spec["initContainers"] = [container(f"i{n}", self._amounts(), **kind) for n, kind in enumerate(kinds)]
        elif self.one_in(5):
            resource = self.chance.choice(["cpu", "memory"])
            spec["resources"] = {self.chance.choice(["requests", "limits"]): {resource: quantity(resource, 4)}}
        if self.one_in(6):
            spec["runtimeClassName"] = RUNTIME_CLASS["metadata"]["name"]
        return pod
