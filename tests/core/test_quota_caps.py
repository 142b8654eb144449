import pytest

from gpuslice.core.allocation import Grant
from gpuslice.core.quota import Cap, CapUse, Granted, granted, over_quota, read_caps
from gpuslice.core.quota_scopes import pod_scope
from gpuslice.core.settings.install import settings_from

SETTINGS = settings_from({"dialects": ["hami", "aliyun", "tencent"]})
MEMORY, CORES = "limits.nvidia.com/gpumem", "limits.nvidia.com/gpucores"


def caps(hard, **spec):
    return read_caps({"metadata": {"name": "gpu"}, "spec": {"hard": hard, **spec}}, SETTINGS)


@pytest.mark.parametrize(
    ("key", "written", "capped", "hard"),
    [
        (MEMORY, "3000", "memory", 3000),
        (MEMORY, "3k", "memory", 3000),
        (MEMORY, 0, "memory", 0),
        (MEMORY, "16Gi", "memory", 16384),
        (MEMORY, "512Mi", "memory", 512),
        (MEMORY, "16G", "memory", 15258),
        # 0.7Gi and 500.5Mi as the API server stores them.
        (MEMORY, "751619276800m", "memory", 716),
        (MEMORY, "512512Ki", "memory", 500),
        (MEMORY, 16 * 2**30, "memory", 16384),
        # Sixteen cards of 80 GiB, and 2000000 as the API server stores it.
        (MEMORY, "1310720", "memory", 1310720),
        (MEMORY, "2M", "memory", 2_000_000),
        (CORES, "250", "cores", 250),
        ("limits.aliyun.com/gpu-mem", "24", "memory", 24576),
        ("limits.aliyun.com/gpu-mem", "24Gi", "memory", 24576),
        ("limits.tencent.com/vcuda-memory", "8", "memory", 2048),
        ("limits.tencent.com/vcuda-core", "400", "cores", 400),
    ],
)
def test_a_key_is_read_in_its_dialects_unit(key, written, capped, hard):
    assert caps({key: written}) == (Cap("gpu", key, capped, hard),)


def test_other_keys_are_no_caps():
    names = ["nvidia.com/gpumem-percentage", "nvidia.com/gpu", "gpuslice.io/total-memory", "volcano.sh/vgpu-memory"]
    keys = [*(f"limits.{name}" for name in names), "limits.cpu", "requests.nvidia.com/gpumem", "nvidia.com/gpumem"]
    assert caps(dict.fromkeys(keys, "1")) == ()


@pytest.mark.parametrize("written", ["lots", "-1", None, [], "1e2000"])
def test_an_unreadable_amount_allows_nothing_and_says_so(written):
    (cap,) = caps({MEMORY: written})
    assert f"ResourceQuota gpu allows nothing until its {MEMORY}" in str(over_quota([CapUse(cap, 0)], Granted(1)))


def by_class(operator, *values):
    return {"matchExpressions": [{"scopeName": "PriorityClass", "operator": operator, "values": [*values]}]}


PODS = {
    "plain": {"containers": [{"resources": {"limits": {"nvidia.com/gpumem": 1, "cpu": "0"}}}]},
    "high": {"priorityClassName": "high", "initContainers": [{"resources": {"limits": {"memory": "1Gi"}}}]},
    "low": {"priorityClassName": "low", "activeDeadlineSeconds": 60},
    "across": {
        "affinity": {
            "podAntiAffinity": {
                "preferredDuringSchedulingIgnoredDuringExecution": [{"podAffinityTerm": {"namespaceSelector": {}}}]
            }
        }
    },
}


@pytest.mark.parametrize(
    ("spec", "covered"),
    [
        ({}, "plain high low across"),
        ({"scopes": ["Terminating"]}, "low"),
        ({"scopes": ["NotTerminating", "BestEffort"]}, "plain across"),
        ({"scopes": ["NotBestEffort"]}, "high"),
        ({"scopes": ["PriorityClass"]}, "high low"),
        ({"scopes": ["CrossNamespacePodAffinity"]}, "across"),
        ({"scopes": ["VolumeAttributesClass"]}, ""),
        ({"scopeSelector": by_class("In", "high", "other")}, "high"),
        ({"scopeSelector": by_class("NotIn", "high")}, "plain low across"),
        ({"scopeSelector": by_class("DoesNotExist")}, "plain across"),
        ({"scopeSelector": by_class("Exists"), "scopes": ["NotTerminating"]}, "high"),
    ],
)
def test_scopes_cover_the_pods_that_kubernetes_would(spec, covered):
    (cap,) = caps({MEMORY: 1}, **spec)
    assert [name for name, pod in PODS.items() if cap.covers(pod_scope(pod))] == covered.split()


def test_a_long_selector_is_merged_into_one_requirement_for_each_operator():
    excluded = [by_class("NotIn", name) for name in ("low", *map(str, range(5000)))]
    selectors = by_class("In", "high", "low", "mid"), by_class("In", "high", "low", "top"), *excluded
    (cap,) = caps({MEMORY: 1}, scopeSelector={"matchExpressions": [s["matchExpressions"][0] for s in selectors]})
    covered = [name for name in ("high", "low", "mid", "top") if cap.covers(pod_scope({"priorityClassName": name}))]
    assert (covered, len(cap.scopes)) == (["high"], 2)


def test_an_unreadable_selector_covers_every_pod():
    (cap,) = caps({MEMORY: 9}, scopeSelector=by_class("Near"))
    assert (cap.hard, cap.scopes, "'Near'" in cap.problem) == (0, (), True)


def test_a_pod_is_over_only_a_cap_that_it_would_add_to():
    cores, memory = caps({MEMORY: 3000, CORES: 50})
    uses = [CapUse(cores, 80), CapUse(memory, 1000)]
    assert over_quota(uses, granted([Grant("a", 1000), Grant("b", 1000)])) is None
    assert over_quota(uses, Granted(2001))[:3] == (memory, 1000, 2001)
    assert over_quota(uses, Granted(2001, 1))[:3] == (cores, 80, 1)
    assert over_quota(uses, Granted(3001, 1))[:3] == (memory, 1000, 3001)
