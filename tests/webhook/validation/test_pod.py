import pytest

from gpuslice.core import names
from gpuslice.core.errors import Finding
from tests.builders import CORES, COUNT, MEMORY, node, tenant
from tests.cluster import container, gpu_pod
from tests.webhook.objects import deployment
from tests.webhook.reviews import ALL_DIALECTS, context_of, denial, warnings
from webhook.outcome import Outcome

RENAMED = [{"base": "hami", "count": "lab.example/cards", "memory": "lab.example/vram"}]


def with_variable(limits, **variable):
    env = [{"name": "A"}, {"name": names.VISIBLE_DEVICES_ENV, **variable}]
    return gpu_pod("p", containers=[container("main", limits, env=env)])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *((name, MEMORY) for name in ("nvidia.com/gpu-mem", "nvidia.com/gpu_memory", "nvidia.com/GPUmem")),
        *((name, MEMORY) for name in ("nvidia.com/gpumen", "nvida.com/gpumem", "nvidia.io/gpumem", "nvidia.com/vram")),
        *((name, MEMORY) for name in ("aliyun.com/gpu-mem", "aliyun.com/gpumem", "tencent.com/vcuda-memory")),
        *((name, CORES) for name in ("nvidia.com/gpu-core", "nvidia.com/gpucore", "volcano.sh/vgpu-cores")),
        *((name, COUNT) for name in ("nvidia.com/gpus", "nvidia.com/GPU", "nvidia.com/gpu-count", "nvidea.com/gpu")),
        ("nvidia.com/gpumem-percent", "nvidia.com/gpumem-percentage"),
    ],
)
def test_a_near_miss_is_denied_with_the_right_name(written, meant):
    said = denial(gpu_pod("p", {written: 1}))

    assert said.startswith(f"spec.containers[0].resources.limits[{written}]: ")
    assert said.partition("; write ")[2].partition(",")[0] == meant


@pytest.mark.parametrize(
    "name",
    [
        *("amd.com/gpu", "gpu.intel.com/i915", "gpu.intel.com/memory.max", "habana.ai/gaudi", "hygon.com/dcumem"),
        *("koordinator.sh/rdma", "kubernetes.io/batch-memory", "hami.io/npu", "nvidia.com/pgpu"),
        *("nvidia.com/hostdev", "nvidia.com/GA102GL_A10", "nvidia.com/gpu-a100", "aliyun.com/eni", "rdma/hca"),
        *("mthreads.com/vgpu", "metax-tech.com/gpu", "example.com/gpumem", "volcano.sh/vnpu-memory"),
    ],
)
def test_other_devices_are_never_touched(name):
    assert warnings(gpu_pod("p", {name: 1})) == ""


def test_a_near_miss_is_left_alone_if_a_node_advertises_it_or_it_is_zero():
    offering = context_of(node("n", allocatable={"nvidia.com/gpu-mem": "8"}))

    assert warnings(gpu_pod("p", {"nvidia.com/gpu-mem": 1}), offering) == ""
    assert warnings(gpu_pod("p", {"aliyun.com/gpu-mem": 0})) == ""


def test_a_renamed_resource_is_answered_with_this_installs_name():
    context = context_of(dialects=RENAMED)

    assert "write lab.example/vram, in MiB" in denial(gpu_pod("p", {MEMORY: 1}), context)
    assert "write lab.example/vram" in denial(gpu_pod("p", {"lab.example/v-ram": 1}), context)
    assert "write lab.example/cards" in denial(gpu_pod("p", {COUNT: 1, "lab.example/vram": 1}), context)


@pytest.mark.parametrize("dialects", [["hami"], ["aliyun"], RENAMED])
def test_a_bare_gpu_that_no_node_offers_is_admitted_with_a_warning(dialects):
    assert "wholeGpuPods" in warnings(gpu_pod("p", {COUNT: 1}), context_of(dialects=dialects))
    assert warnings(gpu_pod("p", {COUNT: 1}), context_of(node("n", allocatable={COUNT: "8"}), dialects=dialects)) == ""


def test_volcanos_count_and_memory_are_never_advised_together():
    context = context_of(dialects=["volcano"])
    assert "replace it with volcano.sh/gpu-memory" in warnings(gpu_pod("p", {"volcano.sh/gpu-number": 1}), context)
    assert "write volcano.sh/gpu-memory, or write volcano.sh/gpu-number and" in warnings(
        gpu_pod("p", {COUNT: 1}), context
    )


@pytest.mark.parametrize(
    ("limits", "says"),
    [
        ({MEMORY: 20000}, f"[{MEMORY}]: 20000 MiB can never fit: the largest card has 16384 MiB; write at most 16384"),
        ({"aliyun.com/gpu-mem": 4096}, "'4096' is 4194304 MiB, since this resource counts GiB. That can never fit"),
        ({"aliyun.com/gpu-mem": 17}, "write at most 16"),
        (
            {MEMORY: 10, COUNT: 3},
            f"[{COUNT}]: 3 cards of 10 MiB can never fit: no node has more than 2; write at most 2",
        ),
        (
            {"tencent.com/vcuda-core": 300},
            "[tencent.com/vcuda-core]: 3 cards can never fit: no node has more than 2; write at most 200",
        ),
    ],
)
def test_what_can_never_fit_is_denied_in_the_users_own_units(limits, says):
    assert says in denial(gpu_pod("p", limits), context_of(dialects=ALL_DIALECTS))


def test_containers_that_fit_only_one_at_a_time_are_denied_and_each_one_too_large_is_named():
    together = gpu_pod("p", containers=[container(name, 10000) for name in "abc"])
    two_too_large = gpu_pod("p", containers=[container("a", 20000), container("b", 1), container("c", 20000)])

    assert "(10000 MiB, 10000 MiB, 10000 MiB) do not fit together on any one node" in denial(together)
    assert [line[:22] for line in denial(two_too_large).splitlines()[1:]] == [
        "  - spec.containers[0]",
        "  - spec.containers[2]",
    ]


def test_a_request_is_admitted_when_the_cards_are_busy_unknown_or_may_yet_come():
    large = gpu_pod("p", 16000)

    assert warnings(large, context_of(node("n", 16384), tenant("t", "n-0", 16000))) == ""
    assert warnings(large, context_of(node("no-gpu"))) == ""
    assert "It will wait for such a node" in warnings(large, context_of(node("n", 8192), neverFits="warn"))
    assert "after 500 MiB of headroom" in denial(large, context_of(headroomMiB=500))


@pytest.mark.parametrize("variable", [{"value": "all"}, {"value": "void"}, {}, {"valueFrom": {"fieldRef": {}}}])
def test_a_gpu_container_may_not_set_visible_devices_to_anything_anywhere(variable):
    assert denial(with_variable(1000, **variable), namespace="kube-system").startswith("spec.containers[0].env[1]: ")


def test_visible_devices_without_a_request_is_a_warning_or_by_setting_a_denial():
    strict = context_of(admission={"strayVisibleDevices": "deny"}, ignoredSchedulers=["batch"])
    stray = with_variable({}, value="all")

    assert f"reaches cards that others hold; remove it, and ask with {MEMORY}" in warnings(stray)
    for pod in (stray, with_variable({COUNT: 0}, value="0"), with_variable({}, valueFrom={"secretKeyRef": {}})):
        assert "reaches cards" in denial(pod, strict)
    assert "reaches cards" in denial({**stray, "spec": {**stray["spec"], "schedulerName": "batch"}}, strict)
    assert warnings(stray, strict, namespace="gpu-operator") == ""
    assert warnings(with_variable({}, value="none"), strict) == ""


def test_a_missing_runtime_class_and_a_whole_card_by_omission_draw_warnings():
    context = context_of(admission={"requiredRuntimeClass": "nvidia"})

    assert "spec.runtimeClassName: not set" in warnings(gpu_pod("p", 1000), context)
    assert warnings(gpu_pod("p", 1000, runtimeClassName="nvidia"), context) == warnings(gpu_pod("p"), context) == ""
    assert f"[{MEMORY}]: not set, so this container claims a whole card" in warnings(gpu_pod("p", {CORES: 10}))


def test_a_dry_run_can_ask_which_settings_are_running():
    context = context_of()
    stale = gpu_pod("p", 1000, annotations={names.SETTINGS_DIGEST: "stale"})
    current = gpu_pod("p", 1000, annotations={names.SETTINGS_DIGEST: context.settings.digest})

    assert f"runs with settings {context.settings.digest}" in denial(stale, context, dry_run=True)
    assert warnings(stale, context) == ""
    assert "would run" in warnings(current, context, dry_run=True)


def test_a_preview_mentions_preemption_without_naming_other_peoples_pods():
    context = context_of(node("n", 16384), tenant("secret-project", "n-0", 16000))

    said = warnings(gpu_pod("p", 8000, priority=10), context, dry_run=True)

    assert "it could preempt 1 lower-priority pod on node n" in said
    assert "secret-project" not in said


def test_a_preview_says_how_many_replicas_fit_and_why_the_next_does_not():
    said = warnings(deployment(6000, replicas=5), dry_run=True)

    assert "4 of 5 replicas fit now; the next would wait: needs 6000 MiB, most free on one card is 4384 MiB" in said
    assert warnings(deployment(6000, replicas=5)) == ""


def test_a_users_text_cannot_control_a_terminal_or_forge_a_line():
    hostile = "\x1b[2J\nWarning: \u202eforged"
    pod = gpu_pod("p", {MEMORY: 1000, f"gpuslice.io/{hostile}": 1}, schedulerName=hostile)
    previewed = gpu_pod("p", containers=[container(hostile, 1000)], annotations={f"gpuslice.io/{hostile}": "x"})

    assert [line.isprintable() for line in denial(pod).split("\n")] == [True] * 3
    assert [line[:8] for line in warnings(previewed, dry_run=True).split("\n") if line.isprintable()] == [
        "gpuslice"
    ] * 3


def test_warnings_fit_the_api_servers_limits():
    outcome = Outcome(warnings=[Finding("path", "word " * 100 + "the fix")] * 50, preview=["preview " * 10] * 50)

    lines = outcome.warning_lines()

    assert max(map(len, lines)) <= 256
    assert sum(map(len, lines)) <= 4096
    assert lines[2].startswith("... ")
    assert lines[2].endswith("the fix")
    assert sum("no room for" in line for line in lines) == 2


def test_a_long_warning_is_never_split_inside_text_to_copy():
    code = "`rollingUpdate: {maxSurge: 0, maxUnavailable: 1}`"
    for words in range(35, 55):
        lines = Outcome(warnings=[Finding("path", f"{'word ' * words}{code} here")]).warning_lines()

        assert any(code in line for line in lines)
        assert max(map(len, lines)) <= 256


def test_containers_that_fit_but_for_their_cores_are_given_the_limit_on_cores():
    def pod(memory, cores):
        return gpu_pod("p", containers=[container(name, {MEMORY: memory, CORES: cores}) for name in "abc"])

    assert denial(pod(500, 60)).endswith("a card has 100 cores; ask for fewer cores or split the pod")
    assert "the largest card has 16384 MiB" in denial(pod(10000, 10))
    assert warnings(pod(500, 50)) == ""
