"""Plans on small random clusters, against a model of the rules that shares no code with the planner."""

import random
from collections import Counter
from itertools import combinations, product
from typing import NamedTuple

from tests.allocator.moving.replicas import planner_of, replica
from tests.builders import CORES, COUNT, MEMORY, ledger_of, node, pod

SEEDS = range(120)
MOST_PODS = 3


class Ask(NamedTuple):
    name: str
    # (cards, MiB, cores) for each container.
    shares: tuple
    cpu: int
    zone: str = ""
    movable: bool = True


class Model:
    """A place is a node, and for each container the numbers of its cards."""

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.nodes = {
            name: (
                [rng.choice([8, 10, 12]) for _ in range(rng.randint(1, 3))],
                rng.choice([4, 6, 64]),
                rng.choice("yyz"),
            )
            for name in "abc"[: rng.randint(1, 3)]
        }
        self.running = []
        for number in range(rng.randint(3, 8)):
            share = rng.choice([1, 1, 1, 1, 2]), rng.randint(1, 6), rng.choice([0, 0, 0, 0, 0, 30, 60, 100])
            ask = Ask(f"p{number}", (share,), rng.randint(0, 2), rng.choice(["", "", "", "y"]), rng.random() < 0.9)
            if places := [place for place in self.places(ask) if self.is_sound([*self.running, (ask, place)])]:
                self.running.append((ask, rng.choice(places)))

    def waiting(self):
        rng, count = self.rng, self.rng.choice([1, 1, 2])
        shares = [(rng.choice([1, 1, 2]), rng.randint(4, 10), rng.choice([0, 0, 60, 100])) for _ in range(count)]
        return Ask("waiting", tuple(shares), rng.choice([0, 1, 3, 4]), rng.choice(["", "", "y"]))

    def places(self, ask):
        for name, (cards, _, zone) in self.nodes.items():
            if ask.zone in ("", zone):
                choices = (combinations(range(len(cards)), count) for count, *_ in ask.shares)
                yield from ((name, chosen) for chosen in product(*choices))

    def is_sound(self, placed):
        cpu, memory, cores, pods, alone = Counter(), Counter(), Counter(), Counter(), set()
        for ask, (name, chosen) in placed:
            cpu[name] += ask.cpu
            pods.update({(name, card) for cards in chosen for card in cards})
            for (_, mib, share), cards in zip(ask.shares, chosen, strict=True):
                for card in cards:
                    memory[name, card] += mib
                    cores[name, card] += share
                    alone |= {(name, card)} if share == 100 else set()
        return all(used <= self.nodes[name][1] for name, used in cpu.items()) and all(
            memory[key] <= self.nodes[key[0]][0][key[1]]
            and cores[key] <= 100
            and count <= (1 if key in alone else MOST_PODS)
            for key, count in pods.items()
        )

    def rehomings(self, asks, allowed=lambda _: True, so_far=()):
        """Every way to place the replacements while all pods still run."""
        if not asks:
            yield list(so_far)
            return
        for place in filter(allowed, self.places(asks[0])):
            if self.is_sound([*self.running, *so_far, (asks[0], place)]):
                yield from self.rehomings(asks[1:], allowed, (*so_far, (asks[0], place)))

    def without(self, asks):
        return [each for each in self.running if each[0] not in asks]

    def fewest(self, waiting):
        movable = [ask for ask, _ in self.running if ask.movable]
        for count in range(len(movable) + 1):
            for leaving in combinations(movable, count):
                rest = self.without(leaving)
                places = [place for place in self.places(waiting) if self.is_sound([*rest, (waiting, place)])]
                ways = product(self.rehomings(leaving), places) if places else ()
                if any(self.is_sound([*rest, *new, (waiting, place)]) for new, place in ways):
                    return count
        return None

    def planner(self):
        objects = [
            node(name, *cards, allocatable={"cpu": cpu}, labels={"zone": zone})
            for name, (cards, cpu, zone) in self.nodes.items()
        ]
        for ask, (name, (cards,)) in self.running:
            mark = {} if ask.movable else {"karpenter.sh/do-not-disrupt": "true"}
            uuids = [f"{name}-{card}" for card in cards]
            objects.append(replica(ask.name, uuids, *ask.shares[0][1:], ask.cpu, mark, nodeSelector=selector(ask)))
        policy = self.rng.choice(["pack", "spread"])
        return planner_of(*objects, ledger=ledger_of(*objects, maxPodsPerGpu=MOST_PODS, policy=policy))

    def after(self, plan):
        """Checks the moves, and returns the cluster once they are made."""
        asks = {ask.name: ask for ask, _ in self.running}
        new = [(asks.pop(move.pod.name), (move.node, move.assignment)) for move in plan.moves]
        assert all(ask.movable and place in self.places(ask) for ask, place in new)
        assert self.is_sound([*self.running, *new])
        return [*self.without([ask for ask, _ in new]), *new]


def selector(ask):
    return {"zone": ask.zone} if ask.zone else {}


def as_pod(ask):
    limits = [{COUNT: cards, MEMORY: mib, CORES: cores} for cards, mib, cores in ask.shares]
    limits[0]["cpu"] = ask.cpu
    return pod(ask.name, *limits, nodeSelector=selector(ask))


def test_room_is_made_with_the_fewest_moves_and_nothing_is_overbooked():
    seen = Counter()
    for seed in SEEDS:
        model = Model(seed)
        planner = model.planner()
        for waiting in (model.waiting(), model.waiting()):
            plan, fewest = planner.make_room(as_pod(waiting)), model.fewest(waiting)
            seen[fewest] += 1
            seen["unproven"] += not plan.proven
            assert not plan.proven or (len(plan.moves) if plan.reaches_goal else None) == fewest, seed
            if plan.reaches_goal:
                place = plan.placed[0][1:]
                assert place in model.places(waiting), seed
                assert model.is_sound([*model.after(plan), (waiting, place)]), seed
            else:
                assert not plan.moves and all(stay.reason for stay in plan.staying), seed
    assert min(seen[count] for count in (None, 0, 1, 2)) >= 5
    assert seen["unproven"] <= len(SEEDS) // 20


def test_a_node_or_a_card_is_emptied_whenever_it_can_be():
    seen = Counter()
    for seed in SEEDS:
        model = Model(seed)
        planner, used = model.planner(), {name for _, (name, _) in model.running}
        goals = (
            (planner.empty_node("a"), lambda place: place[0] == "a", used),
            (planner.empty_card("a", "a-0"), lambda place: place[0] == "a" and 0 in place[1][0], model.nodes),
        )
        for plan, is_there, nodes in goals:
            asks = [ask for ask, place in model.running if is_there(place)]
            ways = model.rehomings(
                asks, lambda place, there=is_there, nodes=nodes: not there(place) and place[0] in nodes
            )
            is_possible = all(ask.movable for ask in asks) and next(ways, None) is not None
            seen[is_possible, plan.proven] += 1
            assert not plan.proven or plan.reaches_goal == is_possible, seed
            if plan.reaches_goal:
                assert len(plan.moves) == len(asks) and all(move.node in nodes for move in plan.moves), seed
                assert not any(is_there(place) for _, place in model.after(plan)), seed
            else:
                assert plan.staying and not plan.moves, seed
    assert min(seen[True, True], seen[False, True]) > 40 > 10 * seen[False, False]
