"""What is said of workloads that Kueue queues. The charges were measured on Kueue ff69552e79, with examples/kueue."""

import re

import pytest
import yaml
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from gpuslice.core import names
from gpuslice.core.kueue import QUEUE_LABEL
from gpuslice.core.pods import Phase
from gpuslice.core.quantity import MIB, parse_quantity
from gpuslice.core.settings.dialects import presets
from gpuslice.core.settings.install import settings_from
from tests.builders import COUNT, MEMORY, PERCENT, instances, node
from tests.cluster import container
from tests.docs.pages import ROOT
from tests.webhook.advice.editing import Case
from tests.webhook.advice.following import follow
from tests.webhook.objects import deployment, every_kind, manifest
from tests.webhook.reviews import ALL_DIALECTS, admit, context_of, warnings
from webhook.validation.kueue_charge import kueue_charge

CORES = "nvidia.com/gpucores"
ALIYUN, T_CORES, T_MEMORY = "aliyun.com/gpu-mem", "tencent.com/vcuda-core", "tencent.com/vcuda-memory"
V_COUNT, V_MEMORY, V_CORES = "volcano.sh/vgpu-number", "volcano.sh/vgpu-memory", "volcano.sh/vgpu-cores"
QUEUED = {QUEUE_LABEL: "research"}
EVERYTHING = {"dialects": ALL_DIALECTS, "wholeGpuPods": "claim"}
CLUSTER = [node("n", *[24576] * 8)]


def init(limits):
    return Phase.INIT, limits


def sidecar(limits):
    return Phase.SIDECAR, limits


# The containers; Kueue's charge in MiB, cores and cards, or None if it never admits the pod; and where that is wrong,
# what the pod holds.
MEASURED = {
    "mib": ([{COUNT: 1, MEMORY: 4096}], (4096, 0, 0), None),
    "no-count": ([{MEMORY: 4096}], (4096, 0, 0), None),
    "two-cards": ([{COUNT: 2, MEMORY: 4096, CORES: 30}], (8192, 60, 0), None),
    "cores": ([{MEMORY: 4096, CORES: 30}], (4096, 30, 0), None),
    "gi": ([{MEMORY: "4Gi"}], (4294967296, 0, 0), "4096 MiB"),
    "kilo": ([{MEMORY: "4k"}], (4000, 0, 0), None),
    "percent": ([{COUNT: 1, PERCENT: 25}], None, "6144 MiB on cards of 24576 MiB"),
    "percent-zero": ([{MEMORY: 4096, PERCENT: 0}], (4096, 0, 0), None),
    "percent-ignored": ([{MEMORY: 4096, PERCENT: 25}], None, "4096 MiB"),
    "percent-all": ([{COUNT: 1, PERCENT: 100}], None, "1 whole card"),
    "whole": ([{COUNT: 2}], (0, 0, 2), None),
    "whole-zero": ([{COUNT: 1, MEMORY: 0}], (0, 0, 1), None),
    "whole-cores": ([{COUNT: 1, CORES: 100}], (0, 100, 1), None),
    "only-cores": ([{CORES: 30}], (0, 30, 0), "30 cores and 1 whole card"),
    "only-all-cores": ([{CORES: 100}], (0, 100, 0), "100 cores and 1 whole card"),
    "exclusive": ([{COUNT: 1, MEMORY: 4096, CORES: 100}], (4096, 100, 0), "100 cores and 1 whole card"),
    "priority": ([{MEMORY: 4096, "nvidia.com/priority": 1}], (4096, 0, 0), None),
    "two-counted": (
        [{COUNT: 1, MEMORY: 4096, CORES: 10}, {COUNT: 1, MEMORY: 2048, CORES: 20}],
        (12288, 60, 0),
        "6144 MiB and 30 cores",
    ),
    "two-uncounted": ([{MEMORY: 4096, CORES: 10}, {MEMORY: 2048, CORES: 20}], (6144, 30, 0), None),
    "one-counted": ([{COUNT: 1, MEMORY: 4096}, {MEMORY: 2048}], (6144, 0, 0), None),
    "two-wide": ([{COUNT: 2, MEMORY: 4096}, {MEMORY: 2048}], (12288, 0, 0), "10240 MiB"),
    "off": ([{COUNT: 0}, {MEMORY: 2048}], (0, 0, 0), "2048 MiB"),
    "whole-and-share": ([{COUNT: 1}, {MEMORY: 2048}], (2048, 0, 0), "2048 MiB and 1 whole card"),
    "two-whole": ([{COUNT: 1}, {COUNT: 1}], (0, 0, 2), None),
    "init": ([init({COUNT: 1, MEMORY: 8192}), {COUNT: 1, MEMORY: 4096}], (8192, 0, 0), None),
    "init-small": ([init({MEMORY: 1024}), {COUNT: 2, MEMORY: 4096}], (8192, 0, 0), None),
    "init-wide": ([init({MEMORY: 16384}), {COUNT: 2, MEMORY: 8192}], (32768, 0, 0), "24576 MiB"),
    "init-two-apps": ([init({MEMORY: 16384}), {MEMORY: 8192}, {MEMORY: 8192}], (16384, 0, 0), None),
    "init-big-apps": ([init({MEMORY: 20000}), {MEMORY: 13000}, {MEMORY: 13000}], (26000, 0, 0), "33000 MiB"),
    "init-whole": ([init({COUNT: 1}), {MEMORY: 2048}], (2048, 0, 0), "1 whole card"),
    "init-then-whole": ([init({MEMORY: 1024}), {COUNT: 2}], (2048, 0, 0), "2 whole cards"),
    "init-two-cards": ([init({COUNT: 2, MEMORY: 1024}), {MEMORY: 8192}], (16384, 0, 0), "9216 MiB"),
    "init-cores": (
        [init({MEMORY: 1024, CORES: 90}), {COUNT: 2, MEMORY: 4096, CORES: 10}],
        (8192, 180, 0),
        "8192 MiB and 100 cores",
    ),
    "sidecar": ([sidecar({MEMORY: 1024}), {MEMORY: 4096}], (5120, 0, 0), None),
    "sidecar-counted": ([sidecar({COUNT: 1, MEMORY: 1024}), {COUNT: 1, MEMORY: 4096}], (10240, 0, 0), "5120 MiB"),
    "sidecar-init": ([sidecar({MEMORY: 1024}), init({MEMORY: 8192}), {MEMORY: 4096}], (9216, 0, 0), None),
    "aliyun": ([{ALIYUN: 4}], (4096, 0, 0), None),
    "aliyun-gi": ([{ALIYUN: "4Gi"}], (4398046511104, 0, 0), "4096 MiB"),
    "aliyun-two": ([{ALIYUN: 4}, {ALIYUN: 2}], (6144, 0, 0), None),
    "tencent": ([{T_CORES: 30, T_MEMORY: 16}], (4096, 30, 0), None),
    "tencent-whole": ([{T_CORES: 200}], (0, 200, 2), None),
    "tencent-whole-memory": ([{T_CORES: 100, T_MEMORY: 16}], (4096, 100, 0), "100 cores and 1 whole card"),
    "volcano": ([{"volcano.sh/gpu-memory": 4096}], (4096, 0, 0), None),
    "volcano-whole": ([{"volcano.sh/gpu-number": 2}], (0, 0, 2), None),
    "vgpu": ([{V_COUNT: 2, V_MEMORY: 4096, V_CORES: 30}], (8192, 60, 0), None),
    "vgpu-percent": ([{V_COUNT: 1, "volcano.sh/vgpu-memory-percentage": 25}], None, "6144 MiB on cards of 24576 MiB"),
    "vgpu-whole": ([{V_COUNT: 1}], (0, 0, 1), None),
    "two-dialects": ([{COUNT: 2, MEMORY: 4096}, {T_CORES: 30, T_MEMORY: 16}], (12288, 30, 0), None),
}


def phased(containers):
    return [each if isinstance(each, tuple) else (Phase.APP, each) for each in containers]


def spec_of(containers):
    spec = {"initContainers": [], "containers": [], "restartPolicy": "Never"}
    for number, (phase, limits) in enumerate(phased(containers)):
        more = {"restartPolicy": "Always"} if phase is Phase.SIDECAR else {}
        spec["containers" if phase is Phase.APP else "initContainers"].append(container(f"c{number}", limits, **more))
    return spec


def job(*containers, labels=QUEUED):
    return manifest("batch/v1", "Job", {"template": {"spec": spec_of(containers)}}, labels=labels)


def pod(*containers, **metadata):
    return manifest("v1", "Pod", spec_of(containers), labels=QUEUED, **metadata)


def about_kueue(case):
    return [finding for finding in case.answer().warnings if finding.message.startswith("Kueue")]


def said(obj, cluster=CLUSTER, **chosen):
    return [str(finding) for finding in about_kueue(Case(obj, chosen, cluster))]


@pytest.mark.parametrize("shape", MEASURED)
def test_the_charge_is_the_one_that_kueue_made(shape):
    containers, charge, _ = MEASURED[shape]
    written = [(phase, {k: int(parse_quantity(v)) for k, v in limits.items()}) for phase, limits in phased(containers)]

    assert kueue_charge(written, settings_from(EVERYTHING)) == charge


@pytest.mark.parametrize("make", [job, pod])
@pytest.mark.parametrize("shape", MEASURED)
def test_only_a_wrong_charge_draws_a_warning_and_its_advice_ends_it(shape, make):
    containers, charge, held = MEASURED[shape]
    case = Case(make(*containers), EVERYTHING, CLUSTER)

    findings = about_kueue(case)

    assert bool(findings) == bool(held)
    for finding in findings:
        assert f"a pod that holds {held}, " in finding.message
        assert ("never admit" if charge is None else f"charge {charge[0]} MiB" if charge[0] else "") in finding.message
    for choice in (0, 1) if findings else ():
        assert about_kueue(follow(case, findings, choice)) == []


LIMITS = st.fixed_dictionaries(
    {},
    optional={
        COUNT: st.sampled_from([0, 1, 2]),
        MEMORY: st.sampled_from([0, 1000, 2048, "3Gi"]),
        PERCENT: st.sampled_from([0, 25, 100]),
        CORES: st.sampled_from([0, 30, 100]),
    },
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(LIMITS.map(init) | LIMITS.map(sidecar), max_size=2),
    st.lists(LIMITS, min_size=1, max_size=3),
    st.sampled_from(["claim", "ignore"]),
)
def test_after_the_advice_a_pod_is_still_ours_and_counted_right(before, containers, whole):
    case = Case(job(*before, *containers), {"wholeGpuPods": whole}, CLUSTER)
    assume(not case.answer().problems)
    findings = about_kueue(case)
    if findings and "split the pod" not in findings[0].message:
        mended = follow(case, findings, 0)

        assert about_kueue(mended) == []
        assert not mended.answer().problems
        assert any("would run" in line for line in mended.answer().preview)


def test_a_warning_names_the_field_both_amounts_and_what_to_write():
    at = "spec.template.spec.containers[0].resources.limits"
    assert said(job({MEMORY: "4Gi"})) == [
        f"{at}[{MEMORY}]: Kueue would charge 4294967296 MiB for a pod that holds 4096 MiB, "
        "since it takes bytes for MiB; write 4096"
    ]
    assert said(job({PERCENT: 25})) == [
        f"{at}[{PERCENT}]: Kueue would never admit a pod that holds 6144 MiB on cards of 24576 MiB, "
        f"since it cannot count a percentage; remove it, and set {MEMORY}: 6144"
    ]


def test_an_init_container_is_told_what_to_ask_for_and_a_harmless_count_stays():
    (warning,) = said(job(init({MEMORY: 16384}), {COUNT: 2, MEMORY: 8192}))
    assert warning.startswith("spec.template.spec.initContainers[0]")
    assert warning.endswith(f"the request of c1, write 8192, and set {COUNT}: 2; or else run it in a pod of its own")

    both = said(job(init({MEMORY: "2Gi"}), {COUNT: 1, MEMORY: "4Gi"}))
    assert [each.partition("since ")[2] for each in both] == [
        f"it takes bytes for MiB; write {mib}" for mib in (2048, 4096)
    ]


def test_the_advice_is_in_this_installs_names():
    renamed = {"base": "hami", "memory": "lab.example/mib", "memoryPercent": "lab.example/percent"}

    assert said(job({"lab.example/mib": 4096}), dialects=[renamed]) == []
    assert said(job({"lab.example/percent": 50}), dialects=[renamed])[0].endswith("set lab.example/mib: 12288")


def test_a_required_mig_instance_is_held_whole():
    wanting = pod({MEMORY: 4096}, annotations={names.MIG: "require"})

    (warning,) = said(wanting, [node("n", *instances("n", 9984, 20096))], plugin={"mig": True})

    assert "charge 4096 MiB for a pod that holds 9984 MiB" in warning
    assert warning.endswith("write 9984")


def test_a_request_for_topology_is_warned_of_unless_nodes_list_what_the_pod_names():
    def placed_by_rack(limits):
        made = job(limits)
        made["spec"]["template"]["metadata"] = {"annotations": {"kueue.x-k8s.io/podset-preferred-topology": "rack"}}
        return made

    (warning,) = said(placed_by_rack({MEMORY: 4096}))

    assert warning.startswith("spec.template.metadata.annotations[kueue.x-k8s.io/podset-preferred-topology]: Kueue")
    whole, unlisted = placed_by_rack({COUNT: 1}), {**EVERYTHING, "plugin": {"listWholeGpus": False}}
    assert about_kueue(Case(whole, unlisted, offline=True)) == []
    (warning,) = said(whole, [node("n", 24576, allocatable={names.SLOT: "256", COUNT: "256"})], **EVERYTHING)
    assert "too many of these pods on a node" in warning


def test_a_count_that_admission_adds_for_hamis_plugin_is_seen_in_pods_but_not_in_jobs():
    two = ({MEMORY: 4096}, {MEMORY: 2048})
    replicated = deployment({}, containers=spec_of(two)["containers"])
    replicated["metadata"]["labels"] = QUEUED

    def offline(obj):
        return [finding.message for finding in about_kueue(Case(obj, {"devicePlugin": "hami"}, offline=True))]

    assert offline(job(*two)) == []
    for obj in (pod(*two), replicated):
        (message,) = offline(obj)
        assert re.fullmatch("Kueue would charge 12288 MiB for a pod that holds 6144 MiB.*; split the pod", message)


@pytest.mark.parametrize("offline", [False, True])
def test_every_kind_is_warned_if_it_is_labelled_and_only_then(offline):
    for obj, _ in every_kind({MEMORY: "4Gi"}):
        assert about_kueue(Case(obj, offline=offline)) == []
        obj["metadata"]["labels"] = QUEUED
        is_queued = obj["kind"] not in ("CronJob", "DaemonSet", "ReplicaSet", "ReplicationController")
        assert bool(about_kueue(Case(obj, offline=offline))) == is_queued, obj["kind"]


def test_the_label_may_be_on_a_pod_template_or_a_job_template():
    replicated = deployment({MEMORY: "4Gi"})
    replicated["spec"]["template"]["metadata"]["labels"] |= QUEUED
    template = {"metadata": {"labels": QUEUED}, "spec": job({MEMORY: "4Gi"})["spec"]}

    assert said(replicated)
    assert said(manifest("batch/v1", "CronJob", {"jobTemplate": template}))


@pytest.mark.parametrize("labels", [None, [], {QUEUE_LABEL: None}, {QUEUE_LABEL: ""}, {QUEUE_LABEL: ["a"]}])
def test_a_label_that_names_no_queue_draws_nothing(labels):
    assert said(job({MEMORY: "4Gi"}, labels=labels)) == []


def test_a_pod_does_not_repeat_the_warning_that_its_workload_drew():
    def owned(version, kind):
        return pod({MEMORY: "4Gi"}, ownerReferences=[{"apiVersion": version, "kind": kind, "controller": True}])

    assert said(owned("apps/v1", "ReplicaSet")) == []
    assert said(owned("example.com/v1", "Unknown"))


@pytest.mark.parametrize("make", [job, pod])
def test_a_preview_names_kueue_and_the_queue_before_any_place(make):
    first, place, last = admit(make({MEMORY: 4096}), dry_run=True)[1].preview

    assert "Kueue must first admit it to the queue 'research'" in first
    assert "would run" in place
    assert "the queue's quota and flavors" in last


def test_a_taint_that_a_flavor_may_tolerate_is_not_taken_for_an_obstacle():
    tainted = node("n", 16384)
    tainted["spec"] = {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}

    text = warnings(job({MEMORY: 4096}), context_of(tainted), dry_run=True)

    assert "(unless a ResourceFlavor of its queue adds that)" in text
    assert "would run on node n" in text
    assert "would wait" in warnings(job({MEMORY: 4096}, labels={}), context_of(tainted), dry_run=True)


def test_the_shipped_configuration_counts_every_dialect_as_the_warnings_assume():
    shipped = yaml.safe_load((ROOT / "examples" / "kueue" / "configuration.yaml").read_text())["resources"]
    rules = {rule["input"]: rule for rule in shipped["transformations"]}
    outputs = {names.TOTAL_MEMORY: MIB, "gpuslice.io/total-cores": 1, COUNT: 1}
    served = settings_from(EVERYTHING)

    assert shipped["excludeResourcePrefixes"] == [names.PREFIX]
    for dialect in presets().values():
        written = {name: 3 if role == "count" else 200 for role, name in dialect.resources.items()}
        written.pop(dialect.resources.get("memoryPercent"), None)
        for amounts in (written, *({name: amount} for name, amount in written.items())):
            total = dict.fromkeys(outputs, 0)
            for name, amount in amounts.items():
                for output, factor in rules[name].get("outputs", {}).items():
                    total[output] += amount * amounts.get(rules[name].get("multiplyBy"), 1) * parse_quantity(factor)
            charge = tuple(max(0, total[name]) / unit for name, unit in outputs.items())
            assert kueue_charge([(Phase.APP, amounts)], served) == charge, amounts
