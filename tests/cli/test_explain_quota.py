"""`explain` of a pod that is over several caps, or is short of a card too. See also test_quotas_on_cluster.py."""

from gpuslice.cli.explain.waiting import explain_waiting
from gpuslice.core.names import Install
from tests.builders import CORES, MEMORY, PERCENT, ledger_of, node, pod, tenant
from tests.webhook.objects import quota


def explained(limits, hard, card=16384, **spec):
    ledger = ledger_of(node("n", card), tenant("a", "n-0", 1000, 20), tenant("b", "n-0", 2000, activeDeadlineSeconds=9))
    ledger.observe_quota(quota({f"limits.{name}": str(amount) for name, amount in hard.items()}, **spec))
    return explain_waiting(pod("p", limits, schedulerName="gpuslice"), Install(), ledger, "")


def test_each_fix_allows_for_every_cap_that_the_pod_is_over():
    found = explained({MEMORY: 2000, CORES: 40}, {MEMORY: 4000, CORES: 50})

    less, raised, wait = found.fixes
    assert "1000 MiB" in less and "30 cores" in less
    assert '"5000Mi"' in raised and '"60"' in raised and raised.count("kubectl") == 1
    assert "1000 MiB" in wait and "10 cores" in wait


def test_a_pod_larger_than_the_cap_is_not_told_to_wait_and_only_pods_in_scope_are_named():
    found = explained(5000, {MEMORY: 4000}, scopes=["NotTerminating"])

    assert found.summary.startswith("waits until its quota is raised")
    assert found.details == ["It is held by a (1000 MiB)."]
    assert not any(fix.startswith("Wait") for fix in found.fixes)


def test_the_raise_is_enough_for_the_cards_that_have_room_and_the_tightest_cap_says_how_long_to_wait():
    ledger, key = ledger_of(node("n", 16000, 40000), tenant("a", "n-0", 12000)), f"limits.{MEMORY}"
    for name, mib in (("tight", 13000), ("loose", 25000)):
        ledger.observe_quota(quota({key: str(mib)}, name))

    *_, raised, wait = explain_waiting(pod("p", {PERCENT: 50}, schedulerName="gpuslice"), Install(), ledger, "").fixes

    assert raised.count('"32000Mi"') == 2
    assert wait == "Wait for pods that hold 7000 MiB to end, or end them."


def test_a_full_card_is_named_beside_the_quota():
    found = explained(2000, {MEMORY: 4000}, card=4500)

    assert found.summary.startswith("waits for quota")
    assert "Quota aside, it waits: needs 2000 MiB, most free on one card is 1500 MiB." in found.details
    assert explained(2000, {MEMORY: 5000}, card=4500).quota is None
