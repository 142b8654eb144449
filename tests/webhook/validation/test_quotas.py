"""What admission says of a ResourceQuota's keys. advice/cases.py follows each warning in every dialect."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuslice.core import names
from gpuslice.core.native_quota import CHARGED
from tests.builders import CORES, COUNT, MEMORY, PERCENT, node, tenant
from tests.webhook.objects import quota
from tests.webhook.reviews import admit, context_of

CAP = f"limits.{MEMORY}"
RENAMED = {"dialects": [{"base": "hami", "memory": "lima.example/vram"}]}


def said(obj, context=None, **review):
    outcome = admit(obj, context, **review)[1]
    assert not outcome.problems
    return [finding.message for finding in outcome.warnings]


@pytest.mark.parametrize(
    ("hard", "settings"),
    [
        ({CAP: "3000", f"limits.{CORES}": "250", CHARGED: "40Gi", f"requests.{names.SLOT}": "4"}, {}),
        ({CAP: "40Gi"}, {}),
        ({CAP: "2M"}, {}),
        ({CAP: "0", CHARGED: "0"}, {}),
        ({CAP: "3000", f"requests.{COUNT}": "2", f"requests.{PERCENT}": "0"}, {}),
        ({"limits.cpu": "4", "count/jobs.batch": "4", "fast.storageclass.storage.k8s.io/requests.storage": "1Gi"}, {}),
        ({"requests.amd.com/gpu": "1", "requests.nvidia.com/mig-1g.5gb": "1", "requests.rdma/hca": "1"}, {}),
        ({"gpu.nvidia.com.deviceclass.resource.k8s.io/devices": "2"}, {}),
        ({"limits.lima.example/vram": "3000"}, RENAMED),
        ({"limits.aliyun.com/gpu-mem": "40"}, {"dialects": ["hami", "aliyun"]}),
        ({"requests.aliyun.com/gpu-mem": "40", f"requests.{COUNT}": "2"}, {"dialects": ["aliyun"]}),
        ({"requests.tencent.com/vcuda-core": "200"}, {"dialects": ["tencent"]}),
    ],
)
def test_a_key_that_is_right_draws_no_warning(hard, settings):
    assert said(quota(hard), context_of(**settings)) == []


@pytest.mark.parametrize(
    ("key", "value", "settings", "does", "instead"),
    [
        (f"requests.{MEMORY}", "30k", {}, "first, percentages and whole cards", f"`{CAP}: 30000`"),
        (f"requests.{MEMORY}", "4Gi", {}, "takes 1Gi for 1073741824 MiB", f"`{CAP}: 4Gi`"),
        (f"requests.{CORES}", "200", {}, "each card after", f"`limits.{CORES}: 200`"),
        (f"requests.{PERCENT}", "150", {}, "misses each card", f"`{CHARGED}: 24Gi`"),
        (f"requests.{COUNT}", "2", {}, "misses pods that name no count", f"add `{CHARGED}: 32Gi`"),
        (f"requests.{COUNT}", "0", {}, "misses pods that name no count", f"add `{CHARGED}: 0`"),
        (f"limits.{COUNT}", "2", {}, "caps nothing", f"`requests.{COUNT}: 2` and `{CHARGED}: 32Gi`"),
        (MEMORY, "3000", {}, "caps nothing", f"`{CAP}: 3000`"),
        (f"limits.{names.TOTAL_MEMORY}", "8192", {}, "caps nothing", f"`{CHARGED}: 8192Mi`"),
        (f"limits.{names.SLOT}", "4", {}, "caps nothing", f"`requests.{names.SLOT}: 4`"),
        ("limits.aliyun.com/gpu-mem", "24", {}, "caps nothing", f"`{CAP}: 24Gi`"),
        ("limits.tencent.com/vcuda-memory", "6", {}, "caps nothing", f"`{CAP}: 1536Mi`"),
        (CAP, "3000", {"dialects": ["aliyun"]}, "caps nothing", "`limits.aliyun.com/gpu-mem: 3000Mi`"),
        (CAP, "3000", RENAMED, "caps nothing", "`limits.lima.example/vram: 3000`"),
        ("requests.aliyun.com/gpu-mem", "24", {"dialects": ["hami", "aliyun"]}, "other dialects", "gpu-mem: 24Gi`"),
        ("requests.aliyun.com/gpu-mem", "24Gi", {"dialects": ["aliyun"]}, "1073741824 GiB", "gpu-mem: 24Gi`"),
        ("limits.nvidia.com/gpu-memory", "3000", {}, "caps nothing", f"`{CAP}: 3000`"),
        (f"requests.{CAP}", "3000", {}, "caps nothing", f"`{CAP}: 3000`"),
        ("request.gpuslice.io/total_memory", "4Gi", {}, "caps nothing", f"`{CHARGED}: 4Gi`"),
        (CHARGED, "40", {}, "this is 40 bytes", "such as 40Gi"),
        (CAP, "40", {}, "this is 40 MiB", "write 40Gi"),
        (CAP, "30000Gi", {}, "far more than all cards have", "write 30000Mi"),
        (f"limits.{CORES}", "200Mi", {}, "takes no unit", "write 200"),
    ],
)
def test_a_wrong_key_is_told_what_it_does_and_what_to_write(key, value, settings, does, instead):
    (message,) = said(quota({key: value}), context_of(**settings))

    effect, fix = message.split("; ")
    assert does in effect and instead in fix


def test_the_amount_of_memory_that_was_written_is_the_one_that_stays():
    memory, count = said(quota({f"limits.{COUNT}": "2", names.TOTAL_MEMORY: "4Gi"}))

    assert memory.endswith(f"`{CHARGED}: 4Gi`") and count.endswith(f"replace it with `requests.{COUNT}: 2`")


def test_a_resource_of_another_plugin_is_kubernetes_to_count():
    context = context_of(node("n", 16384), node("theirs", allocatable={"aliyun.com/gpu-mem": "16"}))

    assert said(quota({"requests.aliyun.com/gpu-mem": "8"}), context) == []
    assert "`requests.aliyun.com/gpu-mem: 8`" in said(quota({"limits.aliyun.com/gpu-mem": "8"}), context)[0]


@pytest.mark.parametrize("obj", [quota({f"requests.{COUNT}": "2"}), quota({CAP: "3000"}, scopes=["NotBestEffort"])])
def test_a_gap_is_no_mistake_when_another_quota_covers_every_pod(obj):
    def beside(name, **spec):
        return said(obj, context_of(quotas=[quota({CHARGED: "8Gi"}, name, **spec)]))

    assert beside("other") == []
    assert beside("other", scopes=["Terminating"])
    assert beside("gpu"), "this is the quota that is being replaced"


def test_a_quota_that_is_already_exceeded_says_so_for_the_pods_that_it_covers():
    context = context_of(node("n", 16384), tenant("held", "n-0", 6000))

    assert said(quota({CAP: "5999"}), context) == [
        "the namespace's pods already hold 6000 MiB, and this is 5999 MiB; they keep running, and no new pod gets more"
    ]
    assert "already hold 6000 MiB" in said(quota({CHARGED: "4Gi"}, used={CHARGED: "6000Mi"}), context)[0]
    assert said(quota({CAP: "6000"}), context) == said(quota({CAP: "5999"}, scopes=["Terminating"]), context) == []


def test_bookkeeping_draws_nothing_where_no_match_condition_keeps_it_away():
    wrong = quota({MEMORY: "3000"})

    assert said(wrong, old=wrong) == said(wrong, old=quota({}), subresource="status") == []
    assert said(wrong, old=quota({}))


# The API server sends no larger ones.
INT64 = st.integers(-(2**63), 2**63 - 1)
ANYTHING = st.recursive(
    st.none() | st.booleans() | INT64 | st.floats() | st.sampled_from(["", "1e900", "9Ei", "-1", "1m", "Gi"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["scopeName", "operator"]), inner),
    max_leaves=3,
)
NAMES = st.sampled_from([MEMORY, CORES, COUNT, PERCENT, names.TOTAL_MEMORY, names.SLOT, "/", "aliyun.com/gpu-mem"])
KEYS = st.builds(str.__add__, st.sampled_from(["", "limits.", "requests."]), NAMES)


@given(st.dictionaries(KEYS, ANYTHING, max_size=4), ANYTHING, ANYTHING)
def test_no_quota_is_denied_or_breaks_the_check(hard, scopes, expressions):
    obj = quota(hard, scopes=scopes, scopeSelector={"matchExpressions": expressions})

    assert all("; " in message for message in said(obj, context_of(quotas=[obj])))
