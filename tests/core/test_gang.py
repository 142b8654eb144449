"""Which gang a pod names, and the size that each kind of group gives it. Keys are spelt out, as their projects do."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuslice.core.gang import LARGEST_GANG, Convention, Gang, gang_problems, membership_of
from gpuslice.core.group_kinds import group_kinds, job_set_size
from gpuslice.core.names import GANG, GANG_SIZE
from gpuslice.core.settings.install import Settings, settings_from

OPTED_IN = settings_from({"gangsFrom": ["LeaderWorkerSet", "JobSet"]})
LWS = "leaderworkerset.sigs.k8s.io/"
KUEUE = {"kueue.x-k8s.io/pod-group-name": "q", "kueue.x-k8s.io/pod-group-total-count": "4"}
LWS_POD = {
    "labels": {LWS + "name": "llm", LWS + "group-index": "0", LWS + "group-key": "5e1f"},
    "annotations": {LWS + "size": "5"},
}
JOB_SET_POD = {"labels": {"jobset.sigs.k8s.io/jobset-name": "s", "jobset.sigs.k8s.io/jobset-uid": "u"}}
FIRST_FORM = {"pod-group.scheduling.sigs.k8s.io/name": "f", "pod-group.scheduling.sigs.k8s.io/min-available": "3"}
REFERENCE = {"name": "w", "podGroup": "g", "podGroupReplicaKey": "1"}
# In order of precedence: what the pod has, then the convention, name, instance and size that it comes to.
WAYS = [
    ({"annotations": {GANG: "a", GANG_SIZE: "2"}}, "gpuslice", "a", "", 2),
    ({"spec": {"schedulingGroup": {"podGroupName": "n"}}}, "Kubernetes", "n", "", None),
    ({"spec": {"workloadRef": REFERENCE}}, "Kubernetes", "w/g", "1", None),
    ({"labels": {"scheduling.x-k8s.io/pod-group": "c"}}, "coscheduling", "c", "", None),
    ({"labels": {"pod-group.scheduling.sigs.k8s.io": "d"}}, "coscheduling", "d", "", None),
    ({"labels": FIRST_FORM}, "coscheduling", "f", "", 3),
    ({"annotations": KUEUE}, "Kueue", "q", "", 4),
    ({"annotations": {"scheduling.k8s.io/group-name": "v"}}, "Volcano", "v", "", None),
    (LWS_POD, "LeaderWorkerSet", "llm-0", "5e1f", 5),
    (JOB_SET_POD, "JobSet", "s", "u", None),
]


def pod(*parts, namespace="team", **metadata):
    def merged(section):
        return {key: value for part in parts for key, value in part.get(section, {}).items()}

    metadata |= {"namespace": namespace, "labels": merged("labels"), "annotations": merged("annotations")}
    return {"metadata": metadata, "spec": merged("spec")}


def annotated(annotations, **metadata):
    return pod({"annotations": annotations}, **metadata)


@pytest.mark.parametrize("at", range(len(WAYS)), ids=[f"{way[1]} {way[2]}" for way in WAYS])
def test_each_way_is_read_and_wins_over_those_after_it(at):
    written, convention, name, instance, size = WAYS[at]
    expected = (Gang("team", Convention(convention), name, instance), size)

    assert membership_of(pod(written), OPTED_IN) == expected
    for later, other, *_ in WAYS[at + 1 :]:
        if (convention, other) != ("Kueue", "LeaderWorkerSet"):
            assert membership_of(pod(written, later), OPTED_IN) == expected


def test_a_gang_is_named_after_the_controller_and_a_recreated_one_makes_another():
    def of(uid, name="train", **metadata):
        owners = [{"kind": "ConfigMap", "name": "c"}, {"kind": "Job", "name": name, "uid": uid, "controller": True}]
        return membership_of(annotated({GANG_SIZE: "3"}, ownerReferences=owners, **metadata), Settings())

    assert of("1") == (Gang("team", Convention.GPUSLICE, "Job/train", "1"), 3)
    assert len({of("1"), of("2"), of("1", namespace="other"), of("1", "n" * 253)}) == 4
    assert membership_of(annotated({GANG_SIZE: "3"}), Settings(), "Job/train").gang.name == "Job/train"


@pytest.mark.parametrize(
    "parts",
    [
        [],
        [LWS_POD],
        [JOB_SET_POD],
        [LWS_POD, {"annotations": KUEUE}],
        [{"annotations": {**KUEUE, "kueue.x-k8s.io/pod-group-fast-admission": "true"}}],
        [{"annotations": {**KUEUE, "kueue.x-k8s.io/pod-group-total-count": "many"}}],
        [{"labels": {"pod-group.scheduling.sigs.k8s.io/name": "f"}}],
        [{"annotations": {GANG: "a"}}],
        [{"annotations": {GANG_SIZE: "2"}}],
        [{"annotations": {GANG: "a", GANG_SIZE: str(LARGEST_GANG + 1)}}],
        [{"labels": {GANG: "a", GANG_SIZE: "2"}}],
        [{"annotations": {**KUEUE, GANG_SIZE: "1"}}],
    ],
)
def test_these_pods_are_placed_alone(parts):
    assert membership_of(pod(*parts), Settings()) is None


def test_kueues_name_may_be_a_label():
    written = {"labels": {"kueue.x-k8s.io/pod-group-name": "q"}}
    count = {"annotations": {"kueue.x-k8s.io/pod-group-total-count": "4"}}

    assert membership_of(pod(written, count), Settings()) == (Gang("team", Convention.KUEUE, "q"), 4)


@pytest.mark.parametrize(
    ("resource", "spec", "sizes"),
    [
        ("podgroups.scheduling.k8s.io", {"schedulingPolicy": {"gang": {"minCount": 4}}}, {"g": 4}),
        ("podgroups.scheduling.k8s.io", {"schedulingPolicy": {"basic": {}}}, {"g": None}),
        (
            "workloads.scheduling.k8s.io",
            {"podGroups": [{"name": "a", "policy": {"gang": {"minCount": 2}}}, {"name": "b", "policy": {"basic": {}}}]},
            {"g/a": 2, "g/b": None},
        ),
        ("podgroups.scheduling.x-k8s.io", {"minMember": 3}, {"g": 3}),
        ("podgroups.scheduling.sigs.k8s.io", {"minMember": 3}, {"g": 3}),
        ("podgroups.scheduling.volcano.sh", {"minMember": 3}, {"g": 3}),
        # As Volcano's controller makes one for any pod of its scheduler.
        ("podgroups.scheduling.volcano.sh", {"minMember": 1}, {"g": None}),
        ("podgroups.scheduling.volcano.sh", {}, {"g": None}),
        ("jobsets.jobset.x-k8s.io", {"replicatedJobs": [{"replicas": 2}]}, {"g": 2}),
    ],
)
def test_each_kind_gives_its_size(resource, spec, sizes):
    (kind,) = (kind for kind in group_kinds(OPTED_IN) if kind.resource == resource)

    assert kind.sizes({"metadata": {"name": "g"}, "spec": spec}) == sizes


def test_a_job_set_counts_the_pods_that_run_at_once_unless_they_come_in_turn():
    def size(annotations=None, worker=None, **spec):
        workers = {"replicas": 2, "template": {"spec": {"parallelism": 8, "completions": 3}}, **(worker or {})}
        jobs = [{"name": "leader"}, workers, {"replicas": 0}]
        return job_set_size({"metadata": {"annotations": annotations}, "spec": {"replicatedJobs": jobs, **spec}})

    exclusive = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"}
    assert size() == size(startupPolicy={"startupPolicyOrder": "AnyOrder"}) == 7
    assert size({**exclusive, "alpha.jobset.sigs.k8s.io/node-selector": "true"}) == 7
    assert size(exclusive) is size(worker={"template": {"metadata": {"annotations": exclusive}}}) is None
    assert size(startupPolicy={"startupPolicyOrder": "InOrder"}) is None
    assert size(worker={"dependsOn": [{"name": "leader", "status": "Ready"}]}) is None
    assert not [kind for kind in group_kinds(Settings()) if kind.plural == "jobsets"]


_KEYS = [key for way, *_ in WAYS for section in way.values() for key in section]
_KEYS += ["replicatedJobs", "replicas", "podGroups", "minMember", "name", "controller"]
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "a", "0", "1", "2", "-3", "9" * 5000]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_KEYS), inner, max_size=3),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(_KEYS), _VALUES), _VALUES)
def test_any_json_is_read_without_failing(fields, owners):
    odd = {
        "metadata": {"name": "g", "labels": fields, "annotations": fields, "ownerReferences": owners},
        "spec": fields,
    }

    sizes = [size for kind in group_kinds(OPTED_IN) for size in kind.sizes(odd).values()]
    if member := membership_of(odd, OPTED_IN):
        assert hash(member.gang) and member.gang.name
        sizes.append(member.size)

    assert all(size is None or 2 <= size <= LARGEST_GANG for size in sizes)


@given(st.sampled_from([None, "", "a", "a" * 254]), st.sampled_from([None, "", "0", "2", "+2", "x"]), st.booleans())
def test_admission_denies_just_the_annotations_that_name_no_gang(name, size, has_controller):
    written = {key: value for key, value in ((GANG, name), (GANG_SIZE, size)) if value is not None}

    member = membership_of(annotated(written), Settings(), "Job/j" if has_controller else "")

    assert bool(gang_problems(written, has_controller)) == (bool(written) and member is None)
