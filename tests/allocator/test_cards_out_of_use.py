"""Cordons and outside use: what they take off a node's room, and how that is told."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allocator.metrics import card_metrics
from allocator.preemption.planning import plans
from allocator.query.nodes import judge_nodes
from allocator.query.view import LedgerView
from allocator.scheduling.fit_errors import fit_error
from allocator.scheduling.placer import Placer
from allocator.state.fit import _Search, fits
from gpuslice.cli.verify.nodes import result_without_a_pod
from gpuslice.core import names
from gpuslice.core.inventory import Card
from gpuslice.core.quantity import MIB
from tests.allocator.backends.objects import settings_for
from tests.builders import CORES, PERCENT, info_of, instances, ledger_of, node, pod, tenant

HAMI_CORDON = "hami.io/device-cordon"
BUT_FOR = "it would fit but for GPU memory in use outside gpuslice"


def used(outside_mib, index=0, **more):
    return Card(f"a-{index}", index, "T4", 16000, outside_mib=outside_mib, **more)


def placed_on(ledger, wanted):
    placement = Placer(ledger).best(info_of(pod("p", wanted), ledger).demand, ["a"])
    return placement and placement.assignment[0]


def judged(ledger, wanted):
    unplaced = pod("p", wanted)
    (verdict,), advice = judge_nodes(ledger, unplaced["spec"], info_of(unplaced, ledger).demand.request)
    return verdict.reason, " ".join(advice)


@pytest.mark.parametrize(
    ("plugin", "annotations", "capacity", "card"),
    [
        ("gpuslice", node("a", 100, 100)["metadata"]["annotations"], {}, "a-1"),
        ("hami", {"hami.io/node-nvidia-register": "G0,9,99,100,T4,0,true:G1,9,99,100,T4,0,true:"}, {}, "G1"),
        ("volcano-vgpu", {"volcano.sh/node-vgpu-register": "G0,9,99,T4,true:G1,9,99,T4,true:"}, {}, "G1"),
        ("aliyun", {}, {"aliyun.com/gpu-count": "2", "aliyun.com/gpu-mem": "32"}, "1"),
    ],
)
@pytest.mark.parametrize("key", [names.CORDONED_GPUS, HAMI_CORDON])
def test_either_annotation_cordons_a_healthy_card_under_any_plugin(plugin, annotations, capacity, card, key):
    listed = node("a", annotations={**annotations, key: f"other, {card}"})
    listed["status"]["capacity"] = capacity
    ledger = ledger_of(listed, **({} if plugin == "gpuslice" else settings_for(plugin)))
    info = ledger.nodes["a"].info
    assert [left.usable for left in ledger.rooms["a"].cards] == [True, False]
    assert [(each.healthy, info.cordoned_by(each)) for each in info.cards] == [(True, []), (True, [key])]


@pytest.mark.parametrize("keys", [[names.CORDONED_GPUS], [HAMI_CORDON], [names.CORDONED_GPUS, HAMI_CORDON]])
def test_advice_names_the_annotations_that_hold_the_cordon(keys):
    annotations = dict.fromkeys(names.CORDONS, "another-card") | dict.fromkeys(keys, "a-0")
    alone = ledger_of(node("a", 4096, annotations=annotations))
    beside_a_full_card = ledger_of(node("a", 4096, 4096, annotations=annotations), tenant("x", "a-1", 4096))
    for ledger in (alone, beside_a_full_card):
        reason, advice = judged(ledger, 50)
        assert reason.endswith("; card 0 is cordoned") and "Repair" not in advice
        assert [key for key in names.CORDONS if key in advice] == keys
    skipped = result_without_a_pod(alone.nodes["a"].info, alone.rooms["a"])
    assert [key for key in names.CORDONS if key in str(skipped)] == keys


def test_no_advice_to_lift_a_cordon_that_is_absent_or_would_not_help():
    reason, advice = judged(ledger_of(node("a", used(0, healthy=False))), 50)
    assert reason.endswith("; card 0 is unhealthy") and "Repair" in advice and "cordon" not in advice
    too_small = ledger_of(node("a", 10, 100, annotations={HAMI_CORDON: "a-0"}), tenant("x", "a-1", 100))
    assert "cordon" not in judged(too_small, 50)[1]


@pytest.mark.parametrize("policy", ["pack", "spread"])
@pytest.mark.parametrize("wanted", [4000, {CORES: 100}, {PERCENT: 50}])
def test_an_idle_card_is_chosen_over_one_filled_from_outside(policy, wanted):
    assert placed_on(ledger_of(node("a", used(15104), used(0, 1)), policy=policy), wanted) == (1,)


@pytest.mark.parametrize("wanted", [8001, {CORES: 100}, {PERCENT: 51}])
def test_a_pod_that_outside_use_keeps_waiting_is_told_so_and_is_not_denied(wanted):
    ledger, unplaced = ledger_of(node("a", used(8000))), pod("p", wanted)
    reason, advice = judged(ledger, wanted)
    assert BUT_FOR in reason and reason.endswith("card 0 has 8000 MiB in use outside gpuslice")
    assert "Stop the processes" in advice
    view, request = LedgerView(ledger, Placer(ledger)), info_of(unplaced, ledger).demand.request
    assert view.never_fits(request) is None
    assert BUT_FOR in view.preview(unplaced["spec"], request).shortfall


def test_outside_use_is_not_blamed_where_the_pod_would_wait_anyway():
    reason, advice = judged(ledger_of(node("a", used(1024)), tenant("x", "a-0", 10000)), 8000)
    assert "most free on one card is 4976 MiB" in reason
    assert BUT_FOR not in reason and "Stop the processes" not in advice


def test_outside_use_is_blamed_for_several_containers_but_starts_no_long_search(monkeypatch):
    def reason(cards, *sizes):
        ledger = ledger_of(node("a", *cards))
        return str(fit_error(info_of(pod("p", *sizes), ledger).demand, ledger.rooms["a"]))

    assert BUT_FOR in reason([used(8000)], 5000, 5000, 5000)

    steps, spend = [], _Search._spend
    monkeypatch.setattr(_Search, "_spend", lambda search: steps.append(1) or spend(search))
    # Even sizes that add up to eight odd capacities. Filter would try that on each node, with no pause.
    sizes = [2 * (300 + 7 * n) for n in range(40)]
    odd = [(sum(sizes) // 8 + 2 * n - 7) | 1 for n in range(8)]
    assert BUT_FOR not in reason([replace(used(768, n), memory_mib=mib) for n, mib in enumerate(odd)], *sizes)
    assert 0 < len(steps) < 200


def test_an_instance_in_use_from_outside_is_not_handed_out():
    first, second = instances("a", 5000, 5000)
    taken = replace(first, outside_mib=1024)
    assert placed_on(ledger_of(node("a", taken, second)), 100) == (1,)
    assert BUT_FOR in judged(ledger_of(node("a", taken)), 100)[0]


@pytest.mark.parametrize(("wanted", "victims"), [(8000, ["x"]), (8001, None)])
def test_nobody_is_evicted_for_room_that_outside_use_holds(wanted, victims):
    ledger = ledger_of(node("a", used(8000)), tenant("x", "a-0", 6000))
    preemptor = info_of(pod("urgent", wanted, priority=100), ledger)
    plan = next(filter(None, plans(ledger, Placer(ledger), preemptor, ["a"])), None)
    assert (plan and [victim.name for victim in plan.victims]) == victims


def test_outside_use_has_its_own_metric_and_is_not_counted_as_granted():
    text = b"".join(card_metrics(ledger_of(node("a", used(3)), tenant("x", "a-0", 2)))).decode()
    values = {line.partition("{")[0]: float(line.split()[-1]) for line in text.splitlines() if line[0] != "#"}
    assert values["gpuslice_card_memory_outside_bytes"] == 3 * MIB
    assert values["gpuslice_card_memory_granted_bytes"] == 2 * MIB


@given(st.integers(0, 20000), st.integers(0, 4000), st.integers(1, 12000), st.integers(1, 16000))
def test_a_share_fits_beside_the_larger_of_headroom_and_outside_use(outside, headroom, granted, wanted):
    ledger = ledger_of(node("a", used(outside)), tenant("x", "a-0", granted), headroomMiB=headroom)
    expected = granted + wanted + max(outside, headroom) <= 16000
    assert fits(info_of(pod("p", wanted), ledger).demand, ledger.rooms["a"]) == expected
    assert bool(placed_on(ledger, wanted)) == expected
    assert ledger.rooms["a"].cards[0].granted_mib == granted
