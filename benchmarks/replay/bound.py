"""How few equal nodes could hold a set of pods, if all could be placed anew."""

from collections import Counter
from collections.abc import Callable

from benchmarks.replay.trace import Node, Pod


def fewest_nodes(pods: Counter[Pod], node: Node) -> int:
    """A lower bound, which no packing can beat: the most that the cards, the CPU or the memory alone need."""
    shares: Counter[int] = Counter()
    cpu = memory = 0
    for pod, count in (+pods).items():
        shares[pod.share] += pod.cards * count
        cpu, memory = cpu + pod.cpu_milli * count, memory + pod.memory_mib * count
    needs = (fewest_cards(shares, node.card_size), node.cards), (cpu, node.cpu_milli), (memory, node.memory_mib)
    return max(-(-amount // each) for amount, each in needs)


def fewest_cards(shares: Counter[int], size: int) -> int:
    """Martello and Toth's bin-packing bound L2, which is never below the bound by volume.

    Shares above half a card need one each. Others, from some size up, fit only into gaps of that size or new cards.
    """
    large = {share: count for share, count in shares.items() if 2 * share > size}
    small = {share: count for share, count in shares.items() if 2 * share <= size}
    beyond = 0
    for least in small:
        gaps = sum((size - share) * count for share, count in large.items() if size - share >= least)
        beyond = max(beyond, sum(share * count for share, count in small.items() if share >= least) - gaps)
    return sum(large.values()) + -(-beyond // size)


def best_packing_found(pods: Counter[Pod], node: Node) -> int:
    """The nodes of a packing that exists. The perfect one needs no more than this, and no fewer than `fewest_nodes`."""

    def parts(pod: Pod) -> tuple[float, float, float]:
        cards = pod.demand / (node.cards * node.card_size)
        return cards, pod.cpu_milli / node.cpu_milli, pod.memory_mib / node.memory_mib

    # Largest first, on each node in turn: by the widest need, and by how well the pod matches what is free.
    ranks: list[Callable[[Pod, tuple[float, ...]], object]] = [
        lambda pod, _: max(parts(pod)),
        lambda pod, free: sum(part * left for part, left in zip(parts(pod), free, strict=True)),
        lambda pod, free: (pod.demand, sum(part * left for part, left in zip(parts(pod), free, strict=True))),
        lambda pod, free: (pod.cards, -_imbalance(parts(pod), free)),
    ]
    return min(_fill(+pods, node, rank) for rank in ranks)


def _imbalance(parts: tuple[float, ...], free: tuple[float, ...]) -> float:
    cards, cpu, memory = (left - part for part, left in zip(parts, free, strict=True))
    return (abs(cards - cpu) + max(0.0, cards - memory)) / parts[0]


def _fill(left: Counter[Pod], node: Node, rank: Callable[[Pod, tuple[float, ...]], object]) -> int:
    nodes = 0
    while left:
        nodes += 1
        cards, cpu, memory = [node.card_size] * node.cards, node.cpu_milli, node.memory_mib
        options = list(left)
        while options := [
            pod
            for pod in options
            if pod in left and pod.cpu_milli <= cpu and pod.memory_mib <= memory and cards[-pod.cards] >= pod.share
        ]:
            free = sum(cards) / (node.cards * node.card_size), cpu / node.cpu_milli, memory / node.memory_mib
            pod = max(options, key=lambda each: rank(each, free))  # type: ignore[arg-type, return-value]
            first = next(position for position, room in enumerate(cards) if room >= pod.share)
            cards[first : first + pod.cards] = [room - pod.share for room in cards[first : first + pod.cards]]
            cards.sort()
            cpu, memory = cpu - pod.cpu_milli, memory - pod.memory_mib
            left -= Counter((pod,))
    return nodes
