"""Nodes, pods and ledgers for tests that need no cluster."""

from allocator.backends.registry import ConfiguredLedger
from allocator.state.demand import demand_of
from allocator.state.info import pod_info
from gpuslice.core import names
from gpuslice.core.allocation import Allocation, Grant
from gpuslice.core.inventory import Card, Inventory, instance_index
from gpuslice.core.rawjson import annotations_of
from gpuslice.core.request.parse import read_request
from gpuslice.core.settings.install import settings_from

MEMORY = "nvidia.com/gpumem"
CORES = "nvidia.com/gpucores"
COUNT = "nvidia.com/gpu"
PERCENT = "nvidia.com/gpumem-percentage"
ALLOCATABLE = {"cpu": "64", "memory": "256Gi", "pods": "1024", names.SLOT: "512"}


def node(name, *cards, draining=False, allocatable=None, labels=None, annotations=None, spec=None):
    """A card is its size in MiB, or a Card. UUIDs are NAME-0, NAME-1 and so on."""
    cards = tuple(c if isinstance(c, Card) else Card(f"{name}-{i}", i, "Tesla T4", c) for i, c in enumerate(cards))
    inventory = {names.INVENTORY: Inventory(cards, draining=draining).encode()} if cards else {}
    return {
        "metadata": {
            "name": name,
            "uid": f"uid-{name}",
            "labels": labels or {},
            "annotations": {**inventory, **(annotations or {})},
        },
        "spec": spec or {},
        "status": {"allocatable": {**ALLOCATABLE, **(allocatable or {})}},
    }


def pool(name, **more):
    """An entry of the setting `pools`. Its nodes have the label pool=NAME."""
    shape = {"gpus": 2, "model": "Tesla T4", "memoryMiB": 16000, "cpu": 64, "memory": "256Gi", "maxNodes": 3}
    return {"name": name, "nodeSelector": {"pool": name}, **shape, **more}


def instances(name, *sizes_mib, parent_index=0):
    """The MIG instances of one card of node NAME. Their UUIDs are NAME-100, NAME-101 and so on."""
    indexes = [instance_index(parent_index, slot) for slot in range(len(sizes_mib))]
    parent = {"max_pods": 1, "parent": f"{name}-{parent_index}", "parent_index": parent_index}
    return [Card(f"{name}-{i}", i, f"A100 MIG {mib}", mib, **parent) for i, mib in zip(indexes, sizes_mib, strict=True)]


def container(name, limits, slot=True):
    """`limits` may be a number of MiB."""
    limits = {MEMORY: limits} if isinstance(limits, int) else limits
    return {"name": name, "resources": {"limits": {**limits, **({names.SLOT: 1} if limits and slot else {})}}}


def pod(name, *containers, init=(), annotations=None, labels=None, **spec):
    """As the webhook leaves it. Containers are c0, c1...; `init` holds ("init" or "sidecar", limits) pairs."""
    started_first = [
        {**container(f"i{n}", limits), **({"restartPolicy": "Always"} if kind == "sidecar" else {})}
        for n, (kind, limits) in enumerate(init)
    ]
    return {
        "metadata": {
            "name": name,
            "namespace": "default",
            "uid": f"uid-{name}",
            "annotations": dict(annotations or {}),
            "labels": labels or {},
        },
        "spec": {
            "initContainers": started_first,
            "containers": [container(f"c{n}", limits) for n, limits in enumerate(containers)],
            **spec,
        },
        "status": {"phase": "Pending"},
    }


def bound(unbound, allocation):
    metadata = {**unbound["metadata"], "annotations": {names.ALLOCATION: allocation.encode()}}
    return {**unbound, "metadata": metadata, "spec": {**unbound["spec"], "nodeName": allocation.node}}


def tenant(name, card, memory, cores=0, **more):
    """A pod bound to the card with this UUID, or to each of a list of them."""
    cards = [card] if isinstance(card, str) else card
    grants = tuple(Grant(uuid, memory, cores) for uuid in cards)
    allocation = Allocation(f"uid-{name}", cards[0].rpartition("-")[0], {"c0": grants})
    return bound(pod(name, {MEMORY: memory, CORES: cores, COUNT: len(cards)}, **more), allocation)


def ledger_of(*objects, **settings):
    ledger = ConfiguredLedger(settings_from(settings))
    for each in objects:
        (ledger.observe_pod if "containers" in each["spec"] else ledger.observe_node)(each)
    return ledger


def info_of(unbound, ledger):
    reading = read_request(unbound["spec"], annotations_of(unbound), ledger.settings)
    assert not reading.problems
    return pod_info(unbound, demand_of(unbound["spec"], reading.request, ledger.settings))
