"""vLLM's fraction is of the whole card, so on a share that nothing enforces it must be lowered to fit."""

import re
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuslice.core import names
from gpuslice.core.inventory import Card
from gpuslice.core.settings.install import Settings
from tests.builders import CORES, COUNT, MEMORY, instances, node
from tests.cluster import container, gpu_pod
from tests.webhook.objects import deployment, inference_service, manifest
from tests.webhook.reviews import admit, context_of
from webhook.offline import offline_context

FLAG = "--gpu-memory-utilization"
IMAGE = "vllm/vllm-openai:v0.36.0"
PERCENT = "nvidia.com/gpumem-percentage"
# 8192 MiB is half of the default card.
HALF = 8192


def server(args=(), limits=HALF, command=None, image=IMAGE, env=None, name="main"):
    variables = [{"name": k, **(v if isinstance(v, dict) else {"value": v})} for k, v in (env or {}).items()]
    return container(name, limits, image=image, command=command, args=list(args), env=variables)


def pod(*args, annotations=None, **fields):
    return gpu_pod("p", annotations=annotations, containers=[server(args, **fields)])


def script(text, *args, **fields):
    return pod(text, *args, command=["/bin/bash", "-c"], image="registry.example.com/llm:1", **fields)


def said(obj, context=None):
    outcome = admit(obj, context)[1]
    assert not outcome.problems, outcome.denial()
    return "\n".join(text for text in map(str, outcome.warnings) if "vLLM" in text)


def advised(text):
    return re.search(rf"(?:; add {FLAG}=|; write )([0-9.]*[0-9])", text)[1]


def test_the_default_draws_a_warning_with_a_value_that_leaves_room_for_the_context():
    assert said(pod("my-model")) == (
        "spec.containers[0].args: vLLM claims 90% or more of the whole card by default, and its share is 8192 MiB; "
        f"add {FLAG}=0.46 to its command line"
    )


def test_a_fraction_draws_one_only_above_the_share():
    assert said(pod(FLAG, "0.5")) == ""
    assert said(pod(FLAG, "0.51")).endswith(
        f"with {FLAG}=0.51 vLLM claims 8355 MiB of a card of 16384 MiB, and its share is 8192 MiB; write 0.46"
    )


WAYS = {
    "equals": lambda v: pod(f"{FLAG}={v}"),
    "underscores": lambda v: pod("--gpu_memory_utilization", v),
    "abbreviated": lambda v: pod("--gpu-mem", v),
    "alias": lambda v: pod(f"--device-memory-utilization={v}"),
    "last wins": lambda v: pod(FLAG, "0.1", FLAG, "0.99", FLAG, v),
    "over a config": lambda v: pod("--config", "/etc/llm.yaml", FLAG, v),
    "a mirror's digest": lambda v: pod("--gpu-mem", v, image="mirror:5000/hub/vllm-openai@sha256:00"),
    "vllm serve": lambda v: pod("--gpu-mem", v, command=["/opt/bin/vllm", "serve", "m"], image="own"),
    "only args": lambda v: pod("vllm", "serve", "m", "--gpu-mem", v, image="own"),
    "module": lambda v: pod("--gpu-mem", v, command=["python3", "-m", "vllm.entrypoints.openai.api_server"]),
    "wrapper": lambda v: pod(FLAG, v, command=["python3", "app.py"], image="own"),
    "variable": lambda v: pod(f"{FLAG}=$(PART)", env={"BASE": v, "PART": "$(BASE)"}),
    "script": lambda v: script(f"set -e\n# it's {FLAG} 0.95\nexec vllm serve m \\\n  {FLAG} '{v}' 2>&1 | tee log"),
    "lines of JSON": lambda v: script(f"vllm serve m --hf-overrides '{{\n\"a\": 1\n}}' --gpu-mem {v} &\nwait"),
    "shell options": lambda v: pod(f"vllm serve m {FLAG} {v}", command=["tini", "--", "bash", "-eo", "pipefail", "-c"]),
    "shell variable": lambda v: script(f'vllm serve m {FLAG}="${{PART}}"', env={"PART": v}),
    "shell default": lambda v: script(f"vllm serve m {FLAG} ${{PART:-{v}}}"),
    "assigned": lambda v: script(f'export MORE="--seed 1 {FLAG} {v}"; vllm serve m $MORE'),
    "passed on": lambda v: script('vllm serve m "$@"', "--", FLAG, v),
    "eval": lambda v: script('eval "exec vllm serve m \\\n ${UNKNOWN} ${MORE} $@"', "--", env={"MORE": f"{FLAG} {v}"}),
    "command substitution": lambda v: script(f"vllm serve $(cat /etc/model) --gpu-mem {v}"),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_the_fraction_is_found_however_it_is_written(way):
    assert f"with {FLAG}=0.8 vLLM claims 13107 MiB" in said(way("0.8"))
    assert said(way("0.46")) == ""


@pytest.mark.parametrize(
    "obj",
    [
        pod(),
        pod("--model=m", image="registry.example.com/vllm:1"),
        script("pip install vllm && vllm serve m"),
        # A shell makes these its $0 and $1, and vLLM never sees them.
        script("vllm serve m", FLAG, "0.4"),
        script(f"vllm serve m\necho {FLAG} 0.4"),
        script(f"vllm serve a {FLAG} 0.2 & vllm serve b"),
        # Without a fraction, vLLM refuses to start unless most of the card is free.
        pod("--kv-cache-memory-bytes=1G"),
        pod("--model_name=m", image="kserve/huggingfaceserver:v1-gpu"),
    ],
)
def test_a_server_with_no_fraction_is_found(obj):
    assert f"add {FLAG}=0.46 to its command line" in said(obj)


@pytest.mark.parametrize(
    "obj",
    [
        pod(command=["sleep", "infinity"]),
        pod("--help"),
        pod("bench", "serve", "--backend", "vllm", command=["vllm"]),
        pod("chat", "--url", "http://vllm:8000", command=["vllm"]),
        pod("--model", "m", "--url=http://vllm:8000", image="vllm/router:1"),
        pod("--model", "m", image="registry.example.com/vllm-client:1"),
        pod(image="vllm/vllm-openai-cpu:1"),
        script("# vllm serve m\necho vllm serve m; pgrep -f 'vllm serve'; curl http://vllm/serve"),
        gpu_pod("p", containers=[container("main", HALF), server(limits={}, name="no-card")]),
        manifest("ray.io/v1", "RayCluster", {"workerGroupSpecs": [{"template": {"spec": {"containers": [server()]}}}]}),
        pod("--backend=huggingface", image="kserve/huggingfaceserver:v1-gpu"),
    ],
)
def test_a_mention_of_vllm_draws_none(obj):
    assert said(obj) == ""


def test_a_value_that_cannot_be_read_is_trusted_and_a_config_file_is_not():
    from_a_map = {"PART": {"valueFrom": {"configMapKeyRef": {"name": "llm", "key": "part"}}}}

    assert said(pod(FLAG, "$(PART)", env=from_a_map)) == said(script(f"vllm serve m {FLAG} $(my-part --of 2)")) == ""
    assert "unless --config says otherwise, which gpuslice cannot read" in said(pod("--config", "llm.yaml"))


@pytest.mark.parametrize(("size", "warned"), [("8G", True), ("8g", False), ("8589934592", True), ("x", False)])
def test_a_fixed_cache_must_be_smaller_than_the_share(size, warned):
    text = said(pod(FLAG, "0.4", "--kv-cache-memory", size))

    assert ("--kv-cache-memory-bytes gives vLLM 8192 MiB besides the model" in text) is warned is bool(text)


@pytest.mark.parametrize("limits", [{COUNT: 1}, {PERCENT: 100}, {MEMORY: 16384}, {MEMORY: HALF, CORES: 100}])
def test_a_card_of_its_own_needs_none(limits):
    assert said(pod(limits=limits), context_of(wholeGpuPods="claim")) == ""


def test_a_mig_instance_needs_none_unless_a_shared_card_could_be_chosen():
    divided = node("mig", *instances("mig", 10240))
    mixed = context_of(divided, node("shared", 16384), plugin={"mig": True})

    assert said(pod(), context_of(divided, plugin={"mig": True})) == ""
    assert said(pod(annotations={names.MIG: "require"}), mixed) == ""
    assert advised(said(pod(), mixed)) == "0.46"


def test_the_largest_card_that_the_pod_could_get_decides():
    context = context_of(node("n", Card("a", 0, "Tesla T4", 16384), Card("b", 1, "NVIDIA A100", 81920)))

    assert f"write 0.093. That is less on smaller cards; {names.USE_MODELS}" in said(pod(FLAG, "0.4"), context)
    assert said(pod(FLAG, "0.4", annotations={names.USE_MODELS: "T4"}), context) == ""
    assert said(pod(FLAG, "0.33", limits={PERCENT: 33}), context) == ""
    assert advised(said(pod(FLAG, "0.34", limits={PERCENT: 33}), context)) == "0.29"


def test_headroom_is_part_of_the_card_that_vllm_sees():
    context = context_of(headroomMiB=1024)

    assert "of a card of 16384 MiB" in said(pod(FLAG, "0.5", limits={PERCENT: 50}), context)
    assert "of a card of 16384 MiB" in said(pod(FLAG, "0.52"), context)


def test_with_no_cluster_only_what_is_wrong_on_any_card_draws_one():
    context = offline_context(Settings(), ())

    assert f"add {FLAG}=F to its command line, where F is 7680 divided by the card's MiB" in said(pod(), context)
    assert "write F, where F is 7680" in said(pod(FLAG, "0.9"), context)
    assert said(pod(FLAG, "0.7"), context) == said(pod(FLAG, "0.5", limits={PERCENT: 50}), context) == ""
    assert advised(said(pod(FLAG, "0.7", limits={PERCENT: 50}), context)) == "0.45"


@pytest.mark.parametrize(
    ("chosen", "limits", "warned"),
    [
        ({"plugin": {"enforce": ["memory"]}}, HALF, False),
        ({"plugin": {"enforce": ["compute"]}}, HALF, True),
        ({"devicePlugin": "hami"}, HALF, False),
        ({"devicePlugin": "hami", "movingToOwnPlugin": True}, HALF, True),
        ({"devicePlugin": "hami", "movingToOwnPlugin": True, "plugin": {"enforce": ["memory"]}}, HALF, False),
        ({"devicePlugin": "volcano-vgpu", "dialects": ["volcano-vgpu"]}, {"volcano.sh/vgpu-memory": HALF}, False),
        ({"devicePlugin": "aliyun", "dialects": ["aliyun"]}, {"aliyun.com/gpu-mem": 8}, True),
    ],
)
def test_where_memory_is_enforced_the_share_is_the_card(chosen, limits, warned):
    text = said(pod(limits=limits), offline_context(Settings.model_validate(chosen), ()))

    assert bool(text) is warned
    assert ("keep the pod off those" in text) is (warned and "movingToOwnPlugin" in chosen)


def test_a_container_that_switches_hamis_library_off_is_not_enforced():
    context = offline_context(Settings.model_validate({"devicePlugin": "hami"}), ())

    assert said(pod(env={"CUDA_DISABLE_CONTROL": "true"}), context)
    assert said(pod(env={"CUDA_DISABLE_CONTROL": "false"}), context) == ""


@pytest.mark.parametrize("model_format", ["vLLM", "huggingface"])
def test_kserve_starts_vllm_for_a_model_format(model_format):
    limits = {COUNT: 1, MEMORY: HALF}
    text = said(inference_service(limits, model_format))

    assert text.startswith("spec.predictor.model.args: ")
    assert "unless the template that this one is merged with" in text
    assert ("--backend=huggingface" in text) is (model_format == "huggingface")
    assert said(inference_service(limits, model_format, args=[f"{FLAG}={advised(text)}"])) == ""
    assert said(inference_service(limits, model_format, runtime="kserve-tritonserver")) == ""


def test_kserve_starts_vllm_in_an_llm_services_main_container():
    def service(*args, **fields):
        template = {"containers": [server(args, image=None, **fields)]}
        return manifest("serving.kserve.io/v1alpha2", "LLMInferenceService", {"prefill": {"template": template}})

    assert said(service()).startswith("spec.prefill.template.containers[0].args: ")
    assert f"with {FLAG}=0.8 " in said(service(env={"VLLM_ADDITIONAL_ARGS": f"--seed 1 {FLAG} 0.8"}))
    assert said(service(FLAG, "0.46", env={"VLLM_ADDITIONAL_ARGS": f"{FLAG} 0.8"})) == said(service(name="other")) == ""


@settings(max_examples=60)
@given(
    cards=st.lists(st.integers(4096, 200_000), min_size=1, max_size=3),
    headroom=st.sampled_from([0, 256, 1000]),
    limits=st.fixed_dictionaries({MEMORY: st.integers(1, 3000)}) | st.fixed_dictionaries({PERCENT: st.integers(1, 99)}),
    thousandths=st.integers(1, 1000),
)
def test_it_warns_when_some_card_would_be_overrun_and_its_advice_ends_that(cards, headroom, limits, thousandths):
    context = context_of(node("n", *cards), headroomMiB=headroom)

    def excess_mib(fraction):
        return max(
            fraction * card - limits.get(MEMORY, (card - headroom) * limits.get(PERCENT, 0) // 100) for card in cards
        )

    text = said(pod(FLAG, str(thousandths / 1000), limits=limits), context)

    assert excess_mib(Fraction(thousandths, 1000)) > 0 if text else excess_mib(Fraction(thousandths, 1000)) <= 1
    value = advised(text or said(pod(limits=limits), context))
    assert Fraction(value) > 0 >= excess_mib(Fraction(value))
    assert said(pod(FLAG, value, limits=limits), context) == ""


PIECES = [
    "vllm serve ",
    FLAG,
    "0.9",
    "1e9",
    "nan",
    "sh -c ",
    "eval ",
    "A=",
    "$A",
    "$(A)",
    "${A:-",
    "$@",
    *" \n\\'\"#;()}=$",
]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_whatever_follows_in_a_script_the_server_before_it_is_found(rest):
    assert "by default" in said(script(f"vllm serve m\n{rest}", env={"A": rest}))


def test_variables_that_double_without_end_are_given_up_on():
    doubling = {f"V{n + 1}": f"$(V{n})$(V{n})" for n in range(200)}

    assert said(pod("$(V200)", env={"V0": "x", **doubling})) == ""
    assert said(script("A=x;" + "A=$A$A;" * 200 + "vllm serve $A")) == ""


def test_kubectl_shows_the_warning_until_it_is_followed(cluster):
    def applied(*args):
        workload = deployment(HALF, containers=[server(["my-model", *args])])
        return cluster.kubectl("apply", "--dry-run=server", "-f-", stdin=workload).stderr

    warning = applied()

    assert "Warning: gpuslice: spec.template.spec.containers[0].args: vLLM claims" in warning
    assert "vLLM" not in applied(f"{FLAG}={advised(warning)}")
