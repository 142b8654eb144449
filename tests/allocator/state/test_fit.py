from dataclasses import replace
from itertools import combinations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from allocator.state.fit import STEPS_PER_NODE, Effort, TooComplex, assign
from allocator.state.room import CardRoom, taken_per_card
from gpuslice.core.pods import Phase
from gpuslice.core.request.model import ContainerRequest, PodRequest, Share


def request(*sizes, same_card=False):
    return PodRequest(tuple(ContainerRequest(f"c{n}", Phase.APP, Share(1, s)) for n, s in enumerate(sizes)), same_card)


def cards(*free):
    return tuple(CardRoom("T4", max(free), each) for each in free)


def is_valid(wanted, room, assignment):
    """The rules, stated without the search's shortcuts."""
    taken = taken_per_card(wanted, assignment, room)
    pairs = list(zip(wanted.containers, assignment, strict=True))
    return (
        all(len(set(chosen)) == c.share.cards for c, chosen in pairs)
        and not any(room[p].pods for c, chosen in pairs if c.share.cores == 100 for p in chosen)
        and all(room[p].usable and room[p].pods < room[p].max_pods and room[p].free_cores > 0 for p in taken)
        and all(memory <= room[p].free_mib and cores <= room[p].free_cores for p, (memory, cores) in taken.items())
        and (not wanted.same_card or len(taken) == 1)
    )


@st.composite
def card_rooms(draw):
    size, pods = draw(st.sampled_from([8, 12])), draw(st.integers(0, 2))
    used, cores = (draw(st.integers(1, 6)), draw(st.sampled_from([0, 0, 40, 100]))) if pods else (0, 0)
    return CardRoom(
        "T4", size, size - used, 100 - cores, pods, draw(st.sampled_from([2, 32])), draw(st.integers(0, 9)) > 0
    )


shares = st.builds(
    Share,
    cards=st.sampled_from([1, 1, 1, 2]),
    memory_mib=st.sampled_from([1, 2, 3, 4, 5, 7, None]),
    memory_percent=st.sampled_from([25, 50, 100]),
    cores=st.sampled_from([0, 0, 0, 30, 60, 100]),
)


@st.composite
def requests(draw):
    early = draw(st.lists(st.sampled_from([Phase.INIT, Phase.SIDECAR]), max_size=3))
    phases = early + [Phase.APP] * draw(st.integers(1, 5 - max(1, len(early))))
    containers = tuple(ContainerRequest(f"c{n}", phase, draw(shares)) for n, phase in enumerate(phases))
    return PodRequest(containers, all(c.share.cards == 1 for c in containers) and draw(st.integers(0, 4)) == 0)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(requests(), st.lists(card_rooms(), min_size=1, max_size=3).map(tuple))
def test_a_pod_is_placed_exactly_when_some_assignment_fits(wanted, room):
    everything = product(*(combinations(range(len(room)), c.share.cards) for c in wanted.containers))
    found = assign(wanted, room)
    if found is None:
        assert not any(is_valid(wanted, room, assignment) for assignment in everything)
    else:
        assert is_valid(wanted, room, found)


def holding(wanted, room, assignment):
    whole = {p for c, chosen in zip(wanted.containers, assignment, strict=True) if c.share.cores == 100 for p in chosen}
    return sum(room[p].size_mib if p in whole else m for p, (m, _) in taken_per_card(wanted, assignment, room).items())


@settings(max_examples=400, derandomize=True, deadline=None)
@given(requests(), st.lists(card_rooms(), min_size=2, max_size=3).map(tuple))
def test_a_limit_refuses_a_pod_exactly_when_every_assignment_would_hold_more(wanted, room):
    everything = product(*(combinations(range(len(room)), c.share.cards) for c in wanted.containers))
    if least := min((holding(wanted, room, each) for each in everything if is_valid(wanted, room, each)), default=0):
        found = assign(replace(wanted, most_mib=least), room)
        assert is_valid(wanted, room, found)
        assert holding(wanted, room, found) == least
        assert assign(replace(wanted, most_mib=least - 1), room) is None


def grants_of(wanted, room, assignment):
    return tuple(map(sum, zip(*taken_per_card(wanted, assignment, room).values(), strict=True)))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(requests(), st.lists(card_rooms(), min_size=2, max_size=3).map(tuple))
def test_an_allowance_refuses_a_pod_exactly_when_every_assignment_would_exceed_it(wanted, room):
    everything = product(*(combinations(range(len(room)), c.share.cards) for c in wanted.containers))
    possible = {grants_of(wanted, room, each) for each in everything if is_valid(wanted, room, each)}
    for allowance in {each for m, c in possible for each in ((m, c), (m - 1, c), (m, max(0, c - 1)))}:
        within = {(memory, cores) for memory, cores in possible if memory <= allowance[0] and cores <= allowance[1]}
        if (found := assign(replace(wanted, allowance=allowance), room)) is None:
            assert not within
        else:
            assert is_valid(wanted, room, found)
            assert grants_of(wanted, room, found) in within


def test_the_search_backs_out_of_a_greedy_choice():
    # Tightest fit puts 5 on the 6, and then 3 + 3 + 3 cannot share the 8.
    assert assign(request(3, 5, 3, 3), cards(6, 8))[1] == (1,)


def test_an_init_container_shares_the_card_that_its_pod_holds_anyway():
    wanted = PodRequest((ContainerRequest("i", Phase.INIT, Share(1, 2)), ContainerRequest("c", Phase.APP, Share(1, 8))))
    assert assign(wanted, cards(2, 10)) == ((1,), (1,))


def test_many_alike_containers_are_settled_either_way():
    assert assign(request(*[1000] * 64), cards(*[8000] * 8)) is not None
    assert assign(request(*[1000] * 17), cards(*[2900] * 8)) is None


def test_a_puzzle_is_given_up_after_a_bounded_number_of_steps():
    # Even sizes that add up exactly to eight odd capacities: it cannot fit, and no shortcut sees that.
    sizes = [2 * (300 + 7 * n) for n in range(40)]
    free = [(sum(sizes) // 8 + 2 * n - 7) | 1 for n in range(8)]
    free[0] += sum(sizes) - sum(free)
    effort = Effort()
    with pytest.raises(TooComplex):
        assign(request(*sizes), cards(*free), effort=effort)
    assert effort.steps == STEPS_PER_NODE + 1
