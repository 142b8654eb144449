"""Stores rooms as rows of arrays, so that a pod is tried on thousands of nodes in one pass."""

from collections.abc import Collection, Iterable
from operator import attrgetter
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from allocator.policy.topology import Wiring, distances, wiring_of
from allocator.state.room import NO_ROOM, NodeRoom

Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]
# A card's model, and its size in MiB.
Kind: TypeAlias = tuple[str, int]

UNLISTED = np.iinfo(np.int64).min
_LARGEST = 2**62
# Leaves room to add up and take percentages in 64 bits.
LARGEST_MIB = 2**40
_SPARE_ROWS = 256


class Cards(NamedTuple):
    """The cards' columns, each rooms x cards. A node with fewer cards than the widest is padded with zeros."""

    kind: Ints
    size_mib: Ints
    free_mib: Ints
    free_cores: Ints
    pods: Ints
    usable: Ints
    offered: Ints
    mig: Ints = np.zeros((), np.int64)


# Every column after `kind` is the CardRoom attribute of the same name.
_card_columns = attrgetter(*Cards._fields[1:])


class Hosts(NamedTuple):
    """The nodes' columns, each with one value per room."""

    free_cpu_milli: Ints
    free_memory_bytes: Ints
    # Summed over the usable cards, without MIG instances.
    free_mib: Ints
    # The trigger's number, or -1 where the node takes no GPU pod.
    trigger: Ints
    has_chooser: Ints
    wiring: Ints
    busy: Ints
    idle_cards: Ints
    # The first card's.
    kind: Ints = np.zeros((), np.int64)


class Rooms(NamedTuple):
    cards: Cards
    hosts: Hosts


class _Rows(dict[NodeRoom, int]):
    def __init__(self, table: "RoomTable") -> None:
        self._table = table

    def __missing__(self, room: NodeRoom) -> int:
        row = self[room] = self._table.add(room)
        return row


class RoomTable:
    def __init__(self) -> None:
        # Numbered in order of first sight. They are as few as the kinds of hardware.
        self.kinds: dict[Kind, int] = {}
        self.triggers: dict[str, int] = {}
        # Some room has had a MIG instance. Until then, scoring skips what concerns them.
        self.has_instances = False
        self._wirings: dict[Wiring, int] = {}
        # By wiring, then by the positions of two cards.
        self._distances: Ints = np.zeros((0, 1, 1), np.int64)
        self.rooms: list[NodeRoom] = []
        # A row's stamp changes when it is given to another room, and is never 0.
        self.stamps: Ints = np.zeros(0, np.int64)
        # How many cards each row's room has.
        self.widths: Ints = np.zeros(0, np.int64)
        # What is left of each resource, or UNLISTED.
        self.resources: dict[str, Ints] = {}
        self._cards = np.zeros((0, 1, len(Cards._fields)), np.int64)
        self._hosts = np.zeros((0, len(Hosts._fields)), np.int64)
        self._rows = _Rows(self)
        self._vacant: list[int] = []
        self._sweep_above = _SPARE_ROWS

    @property
    def hosts(self) -> Hosts:
        """The node columns of every row, as views into the table."""
        return Hosts(*self._hosts.T)

    def rows_of(self, rooms: Iterable[NodeRoom], count: int) -> Ints:
        """Return each room's row, adding new rooms. The rows are valid until the next sweep."""
        return np.fromiter(map(self._rows.__getitem__, rooms), np.int64, count)

    def take(self, rows: Ints) -> Rooms:
        width = self.widths.take(rows).max(initial=1)
        cards = np.ascontiguousarray(self._cards[rows, :width].transpose(2, 0, 1))
        return Rooms(Cards(*cards), Hosts(*self._hosts.take(rows, axis=0).T))

    def distances_in(self, rooms: Rooms) -> Ints:
        """Return the distances between each room's cards, as rooms x cards x cards."""
        width = rooms.cards.kind.shape[1]
        return self._distances[rooms.hosts.wiring, :width, :width]

    def kind_number(self, kind: Kind) -> int:
        return self.kinds.setdefault(kind, len(self.kinds))

    def sweep(self, live: Collection[NodeRoom]) -> None:
        """Free the rows of rooms that are not in `live`, once enough have been added since the last sweep."""
        if len(self._rows) > self._sweep_above:
            for room in self._rows.keys() - set(live):
                row = self._rows.pop(room)
                self.rooms[row] = NO_ROOM
                self._vacant.append(row)
            self._sweep_above = len(self._rows) + _SPARE_ROWS
            # Keep only the wirings that a row still refers to, renumbered.
            kept, self.hosts.wiring[:] = np.unique(self.hosts.wiring, return_inverse=True)
            wirings = list(self._wirings)
            self._wirings = {wirings[old]: new for new, old in enumerate(kept)}
            self._distances = self._distances[kept]

    def add(self, room: NodeRoom) -> int:
        if not self._vacant or len(room.cards) > self._cards.shape[1]:
            self._grow(len(room.cards))
        row = self._vacant.pop()
        self.rooms[row] = room
        self.stamps[row] += 1
        self.widths[row] = len(room.cards)

        values: list[int] = []
        free_mib = idle_cards = 0
        for card in room.cards:
            values.append(self.kind_number((card.model, card.size_mib)))
            values += _card_columns(card)
            if card.mig:
                self.has_instances = True
            elif card.usable and card.free_mib > 0:
                free_mib += card.free_mib
                idle_cards += not card.pods
        if values and not -LARGEST_MIB < min(values) <= max(values) < LARGEST_MIB:
            values = [bounded(value, LARGEST_MIB) for value in values]
        cells = self._cards[row].reshape(-1)
        cells[: len(values)] = values
        cells[len(values) :] = 0

        is_open = room.cards and not room.closed
        host = {
            "free_cpu_milli": bounded(room.free_cpu_milli),
            "free_memory_bytes": bounded(room.free_memory_bytes),
            "free_mib": bounded(free_mib),
            "trigger": self.triggers.setdefault(room.trigger, len(self.triggers)) if is_open else -1,
            "has_chooser": room.chooser is not None,
            "wiring": self._wiring_number(wiring_of(room.cards)),
            "busy": room.busy,
            "idle_cards": idle_cards if is_open or room.busy else 0,
            "kind": cells[0],
        }
        self._hosts[row] = [host[name] for name in Hosts._fields]
        for column in self.resources.values():
            column[row] = UNLISTED
        for name, left in room.resources:
            if name not in self.resources:
                self.resources[name] = np.full(len(self.rooms), UNLISTED)
            self.resources[name][row] = bounded(left)
        return row

    def _wiring_number(self, wiring: Wiring) -> int:
        number = self._wirings.setdefault(wiring, len(self._wirings))
        if number == len(self._distances):
            self._distances = np.concatenate([self._distances, [distances(wiring, self._cards.shape[1])]])
        return number

    def _grow(self, cards: int) -> None:
        rows = len(self.rooms)
        more, wider = 0 if self._vacant else max(16, rows // 2), max(0, cards - self._cards.shape[1])
        self._cards = np.pad(self._cards, ((0, more), (0, wider), (0, 0)))
        self._hosts = np.pad(self._hosts, ((0, more), (0, 0)))
        self._distances = np.pad(self._distances, ((0, 0), (0, wider), (0, wider)))
        self.stamps = np.pad(self.stamps, (0, more))
        self.widths = np.pad(self.widths, (0, more))
        self.resources = {name: np.pad(column, (0, more)) for name, column in self.resources.items()}
        self.rooms += [NO_ROOM] * more
        self._vacant += reversed(range(rows, rows + more))


def bounded(amount: int, largest: int = _LARGEST) -> int:
    """Clamp `amount` so that it fits the arrays. Whoever may write a node or a pod can put any number there."""
    return amount if -largest < amount < largest else largest if amount > 0 else -largest
