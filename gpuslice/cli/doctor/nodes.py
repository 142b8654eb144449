"""Checks each GPU node's cards and container runtime, and what other device plugins advertise or left there."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

from allocator.state.backend import Offer
from allocator.state.info import NodeInfo
from allocator.state.node_state import NodeState
from allocator.state.room import CardRoom, NodeRoom
from gpuslice.cli.doctor.cluster_state import ClusterState
from gpuslice.cli.doctor.diagnosis import Diagnosis
from gpuslice.cli.inspection.leftovers import gpu_plugin_resources
from gpuslice.cli.inspection.terminal import sentence
from gpuslice.core import names
from gpuslice.core.errors import listed
from gpuslice.core.inventory import Card
from gpuslice.core.settings.dialects import presets
from gpuslice.core.settings.install import Settings
from gpuslice.kube.paths import object_path

_OWNED_BY_ANOTHER = "advertised by another device plugin"
_WARNING_CODES = {
    names.NO_CARD_FROM_RUNTIME: "runtime",
    names.STALE_LOADER_CACHE: "loader-cache",
    names.CANNOT_ENFORCE: "cannot-enforce",
    names.NO_DRIVER_LIMIT: "no-driver-limit",
    names.UNENFORCED_PODS: "unenforced-pods",
}
_VALIDATOR = "nvidia-operator-validator-"
_READ_LOG = "check `nvidia-smi` there, and read the device plugin's log"
_STOP_OTHER_PLUGIN = (
    "Stop the other plugin there. For NVIDIA's GPU Operator, set its devicePlugin.enabled=false, or run `kubectl label "
    "--overwrite node NODE nvidia.com/gpu.deploy.device-plugin=false`, which stalls its validator there. "
    "Five minutes later, run `gpuslice cleanup --former-plugins`."
)


async def check_nodes(survey: ClusterState) -> AsyncIterator[Diagnosis]:
    ledger, settings = survey.ledger, survey.settings
    validating = {
        pod["spec"].get("nodeName")
        for pod in survey.live_pods()
        if pod["metadata"]["name"].startswith(_VALIDATOR) and pod["status"].get("phase") == "Pending"
    }
    for name, room in sorted(ledger.rooms.items()):
        node = ledger.nodes[name]
        if (offer := node.info.offer) is not None and not offer.inventory.draining:
            for diagnosis in (
                *_other_plugins(node.info, offer, settings),
                *(_from_warning(warning, node.info) for warning in offer.inventory.warnings),
                *_cards(node.info, offer),
                *_tenants(node, room),
                *(_stuck_validator(node.info) if name in validating else ()),
            ):
                yield replace(diagnosis, nodes=(name,))

    if (wanted := settings.admission.required_runtime_class) is not None:
        path = object_path("node.k8s.io/v1", "runtimeclasses", wanted)
        if await survey.kube.find(path) is None:
            problem = f"GPU pods are told to name the RuntimeClass {wanted}, which does not exist."
            yield Diagnosis("runtime", problem, "Create it, or correct the setting admission.requiredRuntimeClass.")


def _other_plugins(node: NodeInfo, offer: Offer, settings: Settings) -> Iterator[Diagnosis]:
    # A plugin registers names of the dialect in which its trigger is written, and no others.
    dialects = (*settings.served_dialects, *presets().values())
    its_own = {name for d in dialects if offer.trigger in d.resources.values() for name in d.resources.values()}
    if settings.lists_whole_gpus:
        its_own.add(names.WHOLE_GPU)
    known = {*settings.resources, *gpu_plugin_resources()}
    foreign = {name: amount for name, amount in node.resources.items() if name in known - its_own}
    live = sorted(name for name, amount in foreign.items() if amount > 0)

    if taken := [card for card in offer.inventory.skipped if card.reason.startswith(_OWNED_BY_ANOTHER)]:
        cards = f"card {listed([str(card.index) for card in taken], 16)}" if node.cards else "every card"
        problem = f"Another device plugin advertises {cards}, so gpuslice leaves it alone."
        yield Diagnosis("second-plugin", problem, _STOP_OTHER_PLUGIN, only_a_warning=bool(node.cards))
    elif live and node.cards:
        problem = f"A second device plugin advertises {listed(live)}, and may hand out the cards that gpuslice shares."
        yield Diagnosis("second-plugin", problem, _STOP_OTHER_PLUGIN)
    if stale := sorted(name for name, amount in foreign.items() if amount == 0 and name in settings.resources):
        problem = f"A former device plugin left {listed(stale)} at 0, so a pod that names it cannot run there."
        fix = "Run `gpuslice cleanup --former-plugins`, at least five minutes after that plugin stopped."
        yield Diagnosis("stale-capacity", problem, fix)


def _stuck_validator(node: NodeInfo) -> Iterator[Diagnosis]:
    """Warns if NVIDIA's plugin is off on this node alone, because the GPU Operator's validator still waits for it."""
    if node.labels.get("nvidia.com/gpu.deploy.device-plugin") == "false":
        problem = (
            "The GPU Operator's validator waits for NVIDIA's device plugin, which is off on this node alone. "
            "Driver upgrades wait for the validator."
        )
        fix = (
            "Set the Operator's devicePlugin.enabled=false, and run NVIDIA's plugin from its own chart where you "
            "still want it. Or upgrade this node's driver by hand."
        )
        yield Diagnosis("operator-validator", problem, fix, only_a_warning=True)


def _from_warning(warning: str, node: NodeInfo) -> Diagnosis:
    """Turns a device plugin's warning, of the form `problem; fix`, into a diagnosis."""
    problem, _, fix = warning.rstrip(".").partition("; ")
    code = next((code for start, code in _WARNING_CODES.items() if warning.startswith(start)), "node-warning")
    still_serves = code != "runtime" and any(card.healthy for card in node.cards)
    return Diagnosis(code, sentence(problem), sentence(fix or _READ_LOG), only_a_warning=still_serves)


def _cards(node: NodeInfo, offer: Offer) -> Iterator[Diagnosis]:
    for card in node.cards:
        if not card.healthy:
            problem = f"Card {card.index} is unhealthy and takes no new pod: {card.reason or 'no reason is given'}."
            fix = "Read `nvidia-smi -q` and the kernel log there. Reset or replace the card, and it returns by itself."
            yield Diagnosis("card-unhealthy", problem, fix, only_a_warning=True)
    for skipped in offer.inventory.skipped:
        if not skipped.reason.startswith(_OWNED_BY_ANOTHER) and skipped.reason not in offer.inventory.warnings:
            cause, _, fix = skipped.reason.partition("; ")
            problem = f"Card {skipped.index} is not offered: {cause}."
            yield Diagnosis("card-skipped", problem, sentence(fix or _READ_LOG), only_a_warning=True)
    if not node.cards and not offer.inventory.skipped and not offer.inventory.warnings:
        fix = f"Check `nvidia-smi` there, or label the node {names.PREFIX}enabled=false if it has no GPU."
        yield Diagnosis("node-warning", "The device plugin runs and finds no card.", fix)

    present = {text for card in node.cards for text in card.known_as}
    present.update(text for card in offer.inventory.skipped for text in (card.uuid, str(card.index)))
    for key, entries in node.cordons:
        if unknown := sorted(entries - present):
            problem = f"The annotation {key} names {listed(unknown)}, which is no card of the node."
            fix = "Write UUIDs or indexes from `gpuslice status`, separated by commas."
            yield Diagnosis("cordon-unknown", problem, fix, only_a_warning=True)


def _tenants(node: NodeState, room: NodeRoom) -> Iterator[Diagnosis]:
    # Where the plugin is down, the plugin check says why.
    if room.closed and node.info.cards and node.info.resources.get(room.trigger):
        cause, _, fix = node.why_closed(for_operator=True).partition("; ")
        yield Diagnosis("node-closed", f"The node takes no new GPU pod: {cause}.", sentence(fix or _READ_LOG))
    for card, left in zip(node.info.cards, room.cards, strict=True):
        if left.outside_mib:
            yield _outside_use(card, left)
        if (over := left.granted_mib - left.size_mib) > 0 or left.free_cores < 0:
            excess = f"{over} MiB" if over > 0 else f"{-left.free_cores} cores"
            problem = f"Card {card.index} has {excess} more granted than it offers."
            fix = "If headroomMiB was raised, wait for pods to end. Otherwise delete one; `gpuslice status` lists them."
            yield Diagnosis("card-overbooked", problem, fix)


def _outside_use(card: Card, left: CardRoom) -> Diagnosis:
    squeezed = left.free_mib < 0
    effect = f"so {left.free_mib} MiB is free, and no pod can have the whole card"
    if squeezed:
        effect = f"so its pods may not get {min(-left.free_mib, left.granted_mib)} MiB of what they were granted"
    problem = f"Processes with no share use {card.outside_mib} MiB of card {card.index}, {effect}."
    fix = (
        "Find them with `nvidia-smi` there, and stop them or give their pods a share. "
        f"If every card needs that much set aside, set headroomMiB to {card.outside_mib}."
    )
    return Diagnosis("outside-use", problem, fix, only_a_warning=True)
