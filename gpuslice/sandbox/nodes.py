"""Simulated nodes: Node objects with an inventory, and an agent that updates their pods as kubelet would."""

import asyncio
import re
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from gpuslice.core import names
from gpuslice.core.errors import quoted
from gpuslice.core.inventory import Card, Inventory, instance_index
from gpuslice.core.objects import Pod
from gpuslice.core.pods import Phase, containers_of, is_finished, is_unbacked_mirror
from gpuslice.core.rawjson import Json
from gpuslice.kube.client import STRATEGIC_PATCH, Kube
from gpuslice.kube.errors import Refused, Unavailable
from gpuslice.kube.paths import PODS, node_path, pod_path
from gpuslice.kube.reflector import Reflector
from gpuslice.sandbox.api import Api
from gpuslice.sandbox.background import Background, for_each
from gpuslice.sandbox.waiting import SandboxError

SIMULATED = names.SIMULATED

_MOST_CARDS = 64
_MOST_INSTANCES = 7
_LARGEST_CARD_MIB = 2**24
_NODE_NAME = re.compile(r"(?=.{1,63}$)[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")


@dataclass(frozen=True)
class Node:
    """What a simulated node offers. No container runs on it."""

    name: str
    # With none, the node has no inventory and no slots.
    cards: Sequence[Card] = ()
    cpu: str = "128"
    memory: str = "1Ti"
    pods: int = 1024
    slots: int = 1024
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    taints: Sequence[Json] = ()
    # Further resources, such as another device plugin's.
    capacity: Mapping[str, str] = field(default_factory=dict)

    def manifest(self) -> Json:
        """Returns the Node object, already Ready."""
        inventory = {names.INVENTORY: Inventory(tuple(self.cards)).encode()} if self.cards else {}
        slots = {names.SLOT: str(self.slots)} if self.cards else {}
        capacity = {"cpu": self.cpu, "memory": self.memory, "pods": str(self.pods), **slots, **self.capacity}
        labels = {"kubernetes.io/hostname": self.name, "kubernetes.io/os": "linux", SIMULATED: "true", **self.labels}
        return {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": self.name, "labels": labels, "annotations": {**inventory, **self.annotations}},
            "spec": {"taints": list(self.taints)},
            "status": {
                "capacity": capacity,
                "allocatable": capacity,
                "conditions": [{"type": "Ready", "status": "True", "reason": "Simulated"}],
            },
        }


def simulated_cards(node: str, sizes_mib: Iterable[int], model: str = "") -> tuple[Card, ...]:
    """Makes a node's cards. Their UUIDs follow from its name, so they are the same in every run."""
    return tuple(
        Card(f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{index}.{node}')}", index, model or f"Simulated {mib}MiB", mib)
        for index, mib in enumerate(sizes_mib)
    )


def simulated_instances(node: str, parent_index: int, sizes_mib: Iterable[int]) -> tuple[Card, ...]:
    """Makes the MIG instances of a node's card with this index."""
    parent = simulated_cards(node, [0] * (parent_index + 1))[parent_index]
    return tuple(
        Card(
            f"MIG-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{slot}.{parent.uuid}')}",
            instance_index(parent_index, slot),
            f"Simulated MIG {mib}MiB",
            mib,
            max_pods=1,
            parent=parent.uuid,
            parent_index=parent_index,
        )
        for slot, mib in enumerate(sizes_mib)
    )


def parse_node(text: str) -> Node:
    """Parses NAME=COUNTxMIB[+COUNTxMIB]. The groups that end in :mig are the instances of one further card."""
    name, _, written = text.partition("=")
    groups = [re.fullmatch(r"([0-9]{1,9})x([0-9]{1,12})(:mig)?", group) for group in written.split("+")]
    sizes = [(int(group[1]), int(group[2])) for group in groups if group]
    whole, divided = ([(int(g[1]), int(g[2])) for g in groups if g and g[3] == kind] for kind in (None, ":mig"))
    if len(sizes) < len(groups):
        fix = "write NAME=COUNTxMIB, such as gpu-1=2x16384, or gpu-1=1x16384+1x24576 for mixed cards"
        fix += ", or gpu-1=7x9984:mig for MIG instances"
    elif not _NODE_NAME.fullmatch(name):
        fix = "a name has up to 63 lower-case letters, digits, '-' and '.'"
    elif any(count < 1 for count, _ in sizes) or sum(count for count, _ in sizes) > _MOST_CARDS:
        fix = f"a node has from 1 to {_MOST_CARDS} cards"
    elif not all(1 <= mib <= _LARGEST_CARD_MIB for _, mib in sizes):
        fix = f"a card has from 1 to {_LARGEST_CARD_MIB} MiB"
    elif sum(count for count, _ in divided) > _MOST_INSTANCES:
        fix = f"a card has at most {_MOST_INSTANCES} MIG instances"
    else:
        cards = simulated_cards(name, (mib for count, mib in whole for _ in range(count)))
        instances = simulated_instances(name, len(cards), (mib for count, mib in divided for _ in range(count)))
        return Node(name, cards + instances, capacity={"ephemeral-storage": "1Ti"})
    raise SandboxError(f"--node {quoted(text)}: {fix}")


def as_nodes(nodes: Iterable[Node | str]) -> list[Node]:
    """Parses the nodes that are given as text, and refuses a repeated name."""
    by_name: dict[str, Node] = {}
    for node in (parse_node(node) if isinstance(node, str) else node for node in nodes):
        if node.name in by_name:
            raise SandboxError(f"--node: {node.name} is given twice; join its cards with +, or use another name")
        by_name[node.name] = node
    return list(by_name.values())


class SimulatedNodes:
    """Creates Node objects, marks their pods Running and finishes their deletion. Other nodes are left alone."""

    def __init__(self, background: Background, api: Api) -> None:
        self._background = background
        self._api = api
        self.current: dict[str, Node] = {}
        self._agent = _Agent(api.kube, self.current)
        self._stop_agent: Callable[[], None] = lambda: None
        self.act()

    def act(self, *, start_pods: bool = True, finish_deletions: bool = True) -> None:
        """Chooses which of kubelet's jobs the agent does. With neither, it has no watch, which suits a benchmark."""
        self._stop_agent()
        self._agent.starts_pods, self._agent.finishes_deletions = start_pods, finish_deletions
        if start_pods or finish_deletions:
            self._stop_agent = self._background.keep_running(self._agent.run())

    def add(self, nodes: Iterable[Node | str]) -> None:
        added = as_nodes(nodes)
        self.current |= {node.name: node for node in added}
        self._api.create_all("/api/v1/nodes", (node.manifest() for node in added))

    def remove(self, node_names: Iterable[str]) -> None:
        async def delete(name: str) -> None:
            self.current.pop(name, None)
            with suppress(Refused):
                await self._api.kube.delete(node_path(name))

        self._background.call(for_each(delete, list(node_names)))

    def replace(self, nodes: Iterable[Node | str]) -> None:
        """Deletes every simulated node and creates these, so no edit to an earlier one survives."""
        wanted = as_nodes(nodes)
        self.remove(self.current)
        self.add(wanted)


class _Agent:
    """Watches the pods on simulated nodes, and writes what their kubelet would."""

    def __init__(self, kube: Kube, nodes: Mapping[str, Node]) -> None:
        self.starts_pods = self.finishes_deletions = True
        self._kube = kube
        self._nodes = nodes

    async def run(self) -> None:
        due: asyncio.Queue[Pod] = asyncio.Queue()
        reflector = Reflector(self._kube, PODS, due.put_nowait, lambda uid: None, {"fieldSelector": "spec.nodeName!="})

        async def work() -> None:
            while True:
                pod = await due.get()
                try:
                    await self._advance(pod)
                except Unavailable:
                    await asyncio.sleep(0.5)
                    due.put_nowait(pod)
                except Refused as refusal:
                    # A pod that has changed or gone needs no retry: its next event is on the way.
                    if refusal.status not in (404, 409):
                        asyncio.get_running_loop().call_later(1, due.put_nowait, pod)

        async with asyncio.TaskGroup() as tasks:
            for job in (reflector.run(), *(work() for _ in range(8))):
                tasks.create_task(job)

    async def _advance(self, pod: Pod) -> None:
        metadata = pod["metadata"]
        if pod["spec"]["nodeName"] not in self._nodes:
            return
        path = pod_path(metadata["namespace"], metadata["name"])
        if "deletionTimestamp" in metadata:
            if self.finishes_deletions and metadata.get("deletionGracePeriodSeconds"):
                if metadata.get("finalizers") and not is_finished(pod):
                    # The pod outlives its containers, and must not keep its cards.
                    ended = {"metadata": {"uid": metadata["uid"]}, "status": {"phase": "Failed"}}
                    await self._kube.patch(f"{path}/status", ended, STRATEGIC_PATCH)
                await self._kube.delete(path, {"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}})
        elif self.starts_pods and pod["status"].get("phase") == "Pending" and not is_unbacked_mirror(pod):
            unchanged = {"resourceVersion": metadata["resourceVersion"]}
            await self._kube.patch(f"{path}/status", {"metadata": unchanged, "status": _running(pod)}, STRATEGIC_PATCH)


def _running(pod: Pod) -> Json:
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    status: Json = {
        "phase": "Running",
        "startTime": now,
        "conditions": [
            {"type": kind, "status": "True", "lastTransitionTime": now}
            for kind in ("Initialized", "ContainersReady", "Ready")
        ],
    }
    for container in containers_of(pod["spec"]):
        done = container.phase is Phase.INIT
        state = {"terminated": {"exitCode": 0, "reason": "Completed"}} if done else {"running": {"startedAt": now}}
        status.setdefault("containerStatuses" if container.phase is Phase.APP else "initContainerStatuses", []).append(
            {"name": container.name, "image": container.raw.get("image"), "imageID": "", "restartCount": 0}
            | {"ready": True, "started": not done, "state": state}
        )
    return status
