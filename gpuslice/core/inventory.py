"""The node annotation gpuslice.io/inventory: the cards that a node offers."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuslice.core import names
from gpuslice.core.rawjson import Json
from gpuslice.core.stored import Format, take

INVENTORY_FORMAT = Format(version=1)
# The most cards on one node, offered or not. Sixteen cards and seven MIG instances of each come to half of it.
MOST_CARDS = 256
# In `Inventory.enforces`: the driver's own memory limit is set on each pod's cgroup.
DRIVER_LIMIT = "driver-limit"


@dataclass(frozen=True, slots=True)
class Card:
    """One GPU, or one MIG instance of a GPU, that a node offers."""

    uuid: str
    index: int
    model: str
    # Without the driver's reserve. The allocator takes `headroomMiB` off this.
    memory_mib: int
    healthy: bool = True
    # Why the card is unhealthy.
    reason: str = ""
    numa: int | None = None
    # Indexes of the cards that NVLink joins this one to.
    nvlink: tuple[int, ...] = ()
    # The most pods that the node's device plugin allows on the card, if it has a limit.
    max_pods: int | None = None
    # For a MIG instance, the UUID and the index of the card that it is part of.
    parent: str = ""
    parent_index: int | None = None
    # Outside use: memory that processes with no share of the card have lastingly taken, rounded up.
    outside_mib: int = 0

    @property
    def mig(self) -> bool:
        return bool(self.parent)

    @property
    def known_as(self) -> set[str]:
        """The UUIDs and indexes by which an operator can name the card. An instance answers to its parent's too."""
        return {str(name) for name in (self.uuid, self.index, self.parent, self.parent_index) if name not in (None, "")}


def instance_index(parent_index: int, slot: int) -> int:
    """Numbers a MIG instance apart from every card, and from how other cards are divided: card 0 has 100 to 106."""
    return 100 * (parent_index + 1) + slot


@dataclass(frozen=True, slots=True)
class SkippedCard:
    """A card that the node has and does not offer."""

    uuid: str
    index: int
    model: str
    reason: str


@dataclass(frozen=True, slots=True)
class Inventory:
    cards: tuple[Card, ...]
    skipped: tuple[SkippedCard, ...] = ()
    # The device plugin is starting or stopping, and kubelet would fail a pod bound now.
    draining: bool = False
    settings_digest: str = ""
    # What the plugin found wrong with the node, each with its fix.
    warnings: tuple[str, ...] = ()
    # What a new container is held to: `memory`, `compute` and DRIVER_LIMIT.
    enforces: tuple[str, ...] = ()

    def encode(self) -> str:
        optional = {
            "skipped": [{"uuid": c.uuid, "index": c.index, "model": c.model, "reason": c.reason} for c in self.skipped],
            "draining": self.draining,
            "settingsDigest": self.settings_digest,
            "warnings": self.warnings,
            "enforces": self.enforces,
        }
        cards = [_encode_card(card) for card in self.cards]
        return INVENTORY_FORMAT.encode({"gpus": cards, **{key: value for key, value in optional.items() if value}})

    @classmethod
    def decode(cls, text: str) -> "Inventory":
        with INVENTORY_FORMAT.decoding(text, names.INVENTORY) as value:
            offered, not_offered = take(value, "gpus", list), take(value, "skipped", list, [])
            check_card_count(len(offered) + len(not_offered))
            cards = tuple(map(_decode_card, offered))
            check_cards(cards)
            skipped = tuple(
                SkippedCard(take(c, "uuid", str), take(c, "index", int), take(c, "model", str), take(c, "reason", str))
                for c in not_offered
            )
            return cls(
                cards,
                skipped,
                draining=take(value, "draining", bool, False),
                settings_digest=take(value, "settingsDigest", str, ""),
                warnings=tuple(each for each in take(value, "warnings", list, []) if isinstance(each, str)),
                enforces=tuple(each for each in take(value, "enforces", list, []) if isinstance(each, str)),
            )


def check_card_count(count: int) -> None:
    """Raises ValueError if one node may not have so many cards."""
    if count > MOST_CARDS:
        raise ValueError(f"it stands for {count} cards and the limit for one node is {MOST_CARDS}; offer fewer")


def check_cards(cards: Sequence[Card]) -> None:
    """Raises ValueError if a node's cards, from any device plugin, are too many or repeat a UUID."""
    check_card_count(len(cards))
    if len({card.uuid for card in cards}) < len(cards):
        raise ValueError("it lists one UUID twice")


def _encode_card(card: Card) -> Json:
    optional = {"reason": card.reason, "numa": card.numa, "nvlink": card.nvlink, "maxPods": card.max_pods}
    optional |= {"parent": card.parent, "parentIndex": card.parent_index, "outsideMiB": card.outside_mib or None}
    return {
        "uuid": card.uuid,
        "index": card.index,
        "model": card.model,
        "memoryMiB": card.memory_mib,
        "healthy": card.healthy,
        **{key: value for key, value in optional.items() if value not in (None, "", ())},
    }


def _decode_card(value: Json) -> Card:
    return Card(
        uuid=take(value, "uuid", str),
        index=take(value, "index", int),
        model=take(value, "model", str),
        memory_mib=take(value, "memoryMiB", int),
        healthy=take(value, "healthy", bool),
        reason=take(value, "reason", str, ""),
        numa=take(value, "numa", int) if "numa" in value else None,
        nvlink=tuple(dict.fromkeys(peer for peer in take(value, "nvlink", list, []) if isinstance(peer, int))),
        max_pods=take(value, "maxPods", int) if "maxPods" in value else None,
        parent=take(value, "parent", str, ""),
        parent_index=take(value, "parentIndex", int) if "parentIndex" in value else None,
        outside_mib=take(value, "outsideMiB", int, 0),
    )
