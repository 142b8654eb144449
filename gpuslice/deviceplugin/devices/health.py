"""Decides from successive NVML probes which cards the node offers, and whether each is healthy."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from gpuslice.core.inventory import Card, Inventory, SkippedCard
from gpuslice.core.mig import InstanceId
from gpuslice.core.settings.plugin import PluginSettings
from gpuslice.deviceplugin.devices.nvml import MIG_PRIVILEGES, CardProbe
from gpuslice.deviceplugin.devices.probe import NodeProbe

# The Xids after which NVIDIA's catalogue asks for a reset of the card or a reboot.
_RESET_XIDS = frozenset((46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158))


@dataclass(slots=True)
class _Known:
    index: int
    # The last probe that succeeded.
    reading: CardProbe
    failure: str = ""
    hardware_xid: int | None = None
    hardware_xid_at: float = 0.0
    # Kept where the driver cannot say that a reset is due: a broken idle card raises no further Xid.
    reset_xid: int | None = None


class CardTracker:
    """Tracks cards by UUID, so that one which stops answering stays in the inventory, as unhealthy, with its pods."""

    def __init__(self, settings: PluginSettings) -> None:
        self._settings = settings
        self._known: dict[str, _Known] = {}
        self._survey = NodeProbe()

    @property
    def uuids(self) -> list[str]:
        return list(self._known)

    @property
    def minors(self) -> dict[str, int]:
        """Each card's minor number, by UUID. A MIG instance has its card's."""
        minors = {uuid: self._board(known).reading.minor for uuid, known in self._known.items()}
        return {uuid: minor for uuid, minor in minors.items() if minor is not None}

    @property
    def instance_ids(self) -> dict[str, InstanceId]:
        return {uuid: known.reading.instance_id for uuid, known in self._known.items() if known.reading.instance_id}

    def update(self, survey: NodeProbe, now: float) -> None:
        self._survey = survey
        for known in self._known.values():
            known.failure = survey.problem or survey.failures.get(known.index) or "it is no longer listed"
            if survey.driver_unloaded:
                known.reset_xid = None
        for index, reading in survey.readings.items():
            known = self._known.setdefault(reading.uuid, _Known(index, reading))
            known.index, known.reading, known.failure = index, reading, ""
            if now - known.hardware_xid_at >= self._settings.xid_recovery_seconds:
                known.hardware_xid = None
            if hardware := [xid for xid in reading.xids or () if xid not in self._settings.application_xids]:
                known.hardware_xid, known.hardware_xid_at = hardware[0], now
            if not reading.reports_recovery:
                known.reset_xid = next((xid for xid in hardware if xid in _RESET_XIDS), known.reset_xid)
        self._known = {uuid: known for uuid, known in self._known.items() if not self._is_destroyed(known)}

    def _board(self, known: _Known) -> _Known:
        """The physical card: that of a MIG instance, or else the card itself."""
        return self._known[known.reading.parent] if known.reading.parent else known

    def _is_destroyed(self, known: _Known) -> bool:
        """Whether this is a MIG instance that its card, in good order, no longer lists."""
        board = self._board(known)
        answered = not board.failure and (board.reading.instances is not None or not board.reading.mig)
        return bool(known.reading.parent and known.failure) and answered

    def inventory(self, other_owners: Mapping[str, str]) -> Inventory:
        """Builds the node's inventory. `other_owners` names further cards to skip, by UUID, each with its reason."""
        offered: list[_Known] = []
        skipped: list[SkippedCard] = []
        divided = {known.reading.parent for known in self._known.values()}
        for known in sorted(self._known.values(), key=lambda known: known.index):
            reading = known.reading
            if reading.uuid in divided:
                continue
            owner = other_owners.get(reading.uuid) or other_owners.get(reading.parent)
            if reason := self._why_skipped(reading) or owner:
                skipped.append(SkippedCard(reading.uuid, known.index, reading.model, reason))
            else:
                offered.append(known)
        accounted_for = {known.index for known in self._known.values()}
        skipped += (
            SkippedCard("", index, "", f"NVML cannot read it: {failure}")
            for index, failure in self._survey.failures.items()
            if index not in accounted_for
        )
        cards = tuple(self._card(known, offered) for known in offered)
        readings = [replace(known.reading, xids=self._board(known).reading.xids) for known in offered]
        return Inventory(cards, tuple(skipped), warnings=self._warnings(readings))

    def _why_skipped(self, reading: CardProbe) -> str:
        if reading.mig and not self._settings.mig:
            return "MIG is enabled; set plugin.mig to offer its instances, or disable MIG to share the card"
        if reading.mig:
            return reading.mig_problem or (
                "MIG is enabled and NVML lists no instance; create some with `nvidia-smi mig -cgi PROFILE -C`, "
                f"or if there are some, {MIG_PRIVILEGES}"
            )
        if reading.instance_id and self._shares_memory(reading, reading.instance_id):
            return (
                f"it shares the memory of GPU instance {reading.instance_id.gpu_instance} with another compute "
                "instance; leave each GPU instance one compute instance"
            )
        if reading.parent and not reading.memory_mib:
            return "NVML cannot report this MIG instance's memory; try a newer driver"
        if reading.prohibited:
            return "its compute mode is PROHIBITED; run nvidia-smi --compute-mode=DEFAULT"
        if not reading.memory_mib and not self._settings.fallback_memory_mib:
            return "NVML cannot report its memory; give its size in plugin.fallbackMemoryMiB"
        return ""

    def _shares_memory(self, reading: CardProbe, place: InstanceId) -> bool:
        others = (known.reading for known in self._known.values() if known.reading.uuid != reading.uuid)
        siblings = (other.instance_id for other in others if other.parent == reading.parent)
        return any(sibling and sibling.gpu_instance == place.gpu_instance for sibling in siblings)

    def _card(self, known: _Known, offered: list[_Known]) -> Card:
        reading, board = known.reading, self._board(known)
        linked = (peer for peer in offered if frozenset((reading.uuid, peer.reading.uuid)) in self._survey.nvlinks)
        card = Card(
            reading.uuid,
            known.index,
            reading.model,
            reading.memory_mib or self._settings.fallback_memory_mib or 0,
            numa=board.reading.numa,
            nvlink=tuple(peer.index for peer in linked),
            max_pods=1 if reading.single_process or reading.parent else None,
            parent=reading.parent,
            parent_index=board.index if reading.parent else None,
        )
        # A MIG instance is as well as its card, which also says why it could not be read.
        reason = self._why_unhealthy(board) or board.reading.mig_problem
        return replace(card, healthy=False, reason=reason) if reason else card

    def _why_unhealthy(self, known: _Known) -> str:
        if known.failure:
            return f"NVML cannot read it: {known.failure}"
        if known.reset_xid is not None:
            return f"Xid {known.reset_xid}, which needs a reset; stop the plugin and reset the card, or reboot the node"
        if known.reading.fault or known.hardware_xid is None:
            return known.reading.fault
        return f"Xid {known.hardware_xid}; it returns after {self._settings.xid_recovery_seconds:g} s without another"

    def _warnings(self, offered: list[CardProbe]) -> tuple[str, ...]:
        if problem := self._survey.problem:
            fix = "check that `nvidia-smi` works on the node, and that the plugin's pod is privileged"
            if self._settings.pass_cards_by == "envvar":
                fix = (
                    "check the NVIDIA driver, and that the plugin's pod runs under NVIDIA's container runtime "
                    "(its runtimeClassName), then restart that pod"
                )
            return (f"NVML is unusable: {problem}; {fix}",)
        if not self._known and not self._survey.failures:
            return ("NVML lists no card; check the driver, or take this node out of the plugin's node selector",)
        return tuple(dict.fromkeys(warning for reading in offered for warning in _limitations(reading)))


def _limitations(reading: CardProbe) -> Iterator[str]:
    if reading.memory_mib and not reading.reserve_known:
        yield "the driver does not report the memory it reserves, so that is offered too; upgrade it or set headroomMiB"
    if reading.single_process and not reading.parent:
        yield "a card in compute mode EXCLUSIVE_PROCESS takes one pod; to share it: nvidia-smi --compute-mode=DEFAULT"
    if reading.xids is None:
        yield "NVML reports no Xids for a card, so its faults may go unseen; try a newer driver"
    if reading.processes is None:
        yield "NVML lists no processes for a card, so overuse of it goes unseen; try a newer driver"
