import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from gpuslice.cli.top.suggestion import suggest
from gpuslice.core import names
from gpuslice.core.allocation import allocation_of
from gpuslice.core.inventory import Card
from gpuslice.core.request.parse import read_request
from gpuslice.core.settings.install import Settings
from tests.builders import CORES, COUNT, MEMORY, PERCENT
from tests.cli.top.objects import CARD_MIB, SETTINGS, running, share, using
from tests.cluster import container, gpu_pod
from webhook.offline import check_manifest, offline_context

CARDS = {f"n-{i}": Card(f"n-{i}", i, "Tesla T4", CARD_MIB) for i in range(2)}
ALIYUN, VOLCANO, VOLCANO_CARDS = "aliyun.com/gpu-mem", "volcano.sh/gpu-memory", "volcano.sh/gpu-number"
TENCENT, TENCENT_CORES = "tencent.com/vcuda-memory", "tencent.com/vcuda-core"


def suggested(pod, *shares, cards=CARDS, install=SETTINGS, **more):
    return suggest(pod, allocation_of(pod).containers, using(*shares, cards=CARDS, **more), cards, install)


@pytest.mark.parametrize(
    ("written", "use", "limits"),
    [
        ({MEMORY: 8192}, share(2000, 40), {MEMORY: "2560"}),
        ({MEMORY: 8192}, share(2000, None), {MEMORY: "2560"}),
        ({MEMORY: "8Gi"}, share(2000, 40), {MEMORY: "2560Mi"}),
        ({MEMORY: "8Gi"}, share(2500, 40), {MEMORY: "3Gi"}),
        ({MEMORY: 8192, CORES: 50}, share(2000, 11), {MEMORY: "2560", CORES: "15"}),
        ({MEMORY: 8192, CORES: 50}, share(8000, 11), {CORES: "15"}),
        ({MEMORY: 8192, CORES: 30}, share(2000, 29), {MEMORY: "2560"}),
        ({MEMORY: 8192, COUNT: 2}, share(2000, 40), {MEMORY: "2560"}),
        ({PERCENT: 50}, share(2000, 40), {PERCENT: "16"}),
        ({COUNT: 1}, share(2000, 20), {MEMORY: "2560", CORES: "25"}),
        ({ALIYUN: 8}, share(2000, 40), {ALIYUN: "3"}),
        ({TENCENT: 32, TENCENT_CORES: 50}, share(2000, 20), {TENCENT: "10", TENCENT_CORES: "25"}),
        ({TENCENT_CORES: 100}, share(2000, 20), {TENCENT: "10", TENCENT_CORES: "25"}),
        ({VOLCANO_CARDS: 1}, share(2000, 20), {VOLCANO: "2560", VOLCANO_CARDS: None}),
        ({MEMORY: 2048}, share(3000, 40), {MEMORY: "3840"}),
        ({MEMORY: 2048}, share(3000, 0), {MEMORY: "3840"}),
        ({MEMORY: 2048}, share(16000, 40), {MEMORY: "16384"}),
    ],
)
def test_a_suggestion_has_headroom_and_the_pods_own_names_and_units(written, use, limits):
    (found,) = suggested(running("p", written), use)
    assert found.limits == limits


@pytest.mark.parametrize(
    ("written", "use", "more", "saying"),
    [
        (8192, share(2000, 40), {"observed": 599}, "less than 10 minutes"),
        (2048, share(3000, 40), {"observed": 599}, "less than 10 minutes"),
        (8192, share(0, None), {}, "not been seen to compute"),
        (8192, share(400, 0), {}, "not been seen to compute"),
        ({MEMORY: 8192, CORES: 30}, share(8100, 30), {}, "holds it down"),
        (8192, share(2000, 40).model_copy(update={"refusals": 1}), {}, "refused memory"),
        # As JAX does with any share.
        (8192, share(6144, 40), {}, "about right"),
        ({COUNT: 1}, share(2000, 95), {}, "whole card's cores"),
        ({COUNT: 1}, share(2000, None), {}, "whole card's cores"),
        ({COUNT: 1}, share(15000, 10), {}, "most of its card's memory"),
        ({TENCENT_CORES: 200}, share(2000, 20), {}, "tencent dialect cannot"),
        ({VOLCANO_CARDS: 2}, share(2000, 20), {}, "volcano dialect cannot"),
        ({ALIYUN: 8}, share(2000, 40), {"install": Settings()}, "cannot be read with these settings"),
        (8192, share(2000), {"cards": {"n-0": Card("n-0", 100, "A100", 8192, parent="GPU-a")}}, "MIG"),
    ],
)
def test_nothing_is_suggested_where_the_peak_says_too_little(written, use, more, saying):
    (found,) = suggested(running("p", written), use, **more)
    assert not found.limits and saying in found.remark


@pytest.mark.parametrize("peak", [2000, 15000])
def test_vllm_is_pointed_to_its_own_option(peak):
    pod = running("p", 8192)
    pod["spec"]["containers"][0]["command"] = ["vllm", "serve", "model"]
    (found,) = suggested(pod, share(peak, 40))
    assert not found.limits and "--gpu-memory-utilization" in found.remark


def test_a_container_that_crashed_is_not_told_to_ask_for_less():
    pod = running("p", 8192, 4096)
    pod["status"]["containerStatuses"] = [{"name": "c0", "lastState": {"terminated": {"exitCode": 1}}}]
    assert [found.limits for found in suggested(pod, share(400, 5), share(400, 5))] == [{}, {MEMORY: "512"}]


def test_containers_that_grow_still_fit_their_card_together():
    found = suggested(running("p", 4096, 4096), share(8000, 5), share(6000, 5))
    assert [each.limits for each in found] == [{MEMORY: "9728"}, {MEMORY: "6656"}]


def test_of_a_card_that_is_not_known_no_more_is_asked_than_it_has_given():
    (found,) = suggested(running("p", 2048), share(16000, 40), cards={})
    assert found.limits == {MEMORY: "16000"} and "add headroom" in found.remark


def test_an_init_container_gets_no_suggestion_and_is_named_as_the_floor():
    (found,) = suggested(running("p", 8192, init=[("init", 8192)]), share(2000, 40))
    assert (found.container, found.limits) == ("c0", {MEMORY: "2560"}) and "init container i0" in found.remark


def optional(name, values):
    return st.one_of(st.just({}), values.map(lambda value: {name: value}))


mib, percent, cards = st.integers(1, CARD_MIB), st.integers(1, 100), st.integers(1, 2)
requests = st.one_of(
    *(
        st.tuples(memory, optional(cores, percent), optional(count, cards)).map(lambda x: x[0] | x[1] | x[2])
        for name, part, cores, count in (
            (MEMORY, PERCENT, CORES, COUNT),
            (f"volcano.sh/vgpu-{key}" for key in ("memory", "memory-percentage", "cores", "number")),
        )
        for memory in (optional(name, mib), optional(name, mib.map("{}Mi".format)), optional(part, percent))
    ),
    st.fixed_dictionaries({ALIYUN: st.integers(1, 16)}),
    st.fixed_dictionaries({TENCENT: st.integers(1, 64), TENCENT_CORES: percent | st.just(200)}),
    st.fixed_dictionaries({VOLCANO: mib}),
    st.fixed_dictionaries({VOLCANO_CARDS: cards}),
)


@settings(max_examples=300)
@given(requests, mib | st.integers(1, 3000), st.none() | st.integers(0, 100))
def test_a_pasted_suggestion_is_admitted_and_covers_the_peak(written, peak_mib, peak_cores):
    assume(written)
    (found,) = suggested(running("p", written), share(peak_mib, peak_cores))
    if not found.limits:
        assert found.remark
        return
    pasted = {name: amount for name, amount in (written | found.limits).items() if amount is not None}
    assert names.SLOT not in pasted
    manifest = gpu_pod("p", containers=[container("c0", pasted)])
    assert not check_manifest(manifest, offline_context(SETTINGS, ()), "default").problems

    def share_of(pod):
        return read_request(pod["spec"], {}, SETTINGS).request.containers[0].share

    old, new = share_of(running("p", written)), share_of(manifest)
    assert new.cards == old.cards and peak_mib <= new.memory_on(CARD_MIB) <= CARD_MIB
    assert new.cores == old.cores or peak_cores <= new.cores < old.cores or VOLCANO in pasted or new.exclusive
    # Following it is not answered with more advice.
    again = suggested(running("p", pasted), share(peak_mib, peak_cores))[0]
    assert not again.limits, again
