"""At toy sizes. They show that each benchmark does the work that it reports on, and time nothing."""

import asyncio

import orjson
import pytest

from benchmarks import admission, burst, filtering, gang, memory, scaling, scheduling
from benchmarks.peers import idle_peer, parse_peers
from benchmarks.reviews import all_different, sample_reviews
from benchmarks.workload import gpu_nodes
from gpuslice.core import names
from gpuslice.core.errors import GpusliceError
from tests.webhook.reviews import admit


def test_filtering_reports_each_kind_of_answer_at_both_sizes():
    result = asyncio.run(filtering.measure(small=10, large=20, pods=20, churn=20))
    assert {what: list(sizes) for what, sizes in result["meanMilliseconds"].items()} == {
        what: ["10", "20"] for what in ("placing", "rejecting", "rejectingAgain")
    }
    assert len(result["residentMiBDuringChurn"]) == 10


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sh", "write NAME=COMMAND"),
        ("gpuslice=sh", "a new name"),
        ("a=no-such-program --flag", "not a program"),
        ("a=http://extender.invalid:80", "stays on this machine"),
    ],
)
def test_a_bad_peer_is_refused(text, message):
    with pytest.raises(GpusliceError, match=message):
        parse_peers([text], taken=["gpuslice"])


def test_the_sample_reviews_are_a_pod_before_and_after_mutation(cluster):
    before, after = sample_reviews(cluster.api)
    written, admitted = (orjson.loads(reviews[0])["request"]["object"] for reviews in (before, after))
    assert names.SLOT.encode() not in orjson.dumps(written["spec"])
    mutated = admit(written)[0]["spec"]
    assert mutated["schedulerName"] == admitted["spec"]["schedulerName"] != written["spec"]["schedulerName"]
    assert names.SLOT in admitted["spec"]["containers"][0]["resources"]["limits"]
    assert 4900 < len(orjson.dumps(admitted)) < 5500
    assert len(set(all_different(before[0], 50))) == 50


def test_a_burst_places_both_kinds_of_pod(use_cluster):
    result = burst.measure(use_cluster(burst.SETTINGS, gpu_nodes(1)).sandbox, pods=10, rounds=1, at_once=4)
    assert list(result["milliseconds"]) == ["schedulerAlone", "gpuslice"]


def test_a_gang_and_the_same_pods_alone_are_both_placed(use_cluster):
    result = gang.measure(use_cluster(burst.SETTINGS, gpu_nodes(1)).sandbox, pods=4, rounds=1, at_once=4)
    assert list(result["milliseconds"]) == ["alone", "gang"]


@pytest.mark.slow
@pytest.mark.cluster
def test_every_scheduling_setup_places_every_pod(binaries):
    size = scheduling.Size(nodes=5, pods=20, seconds=120)
    skipped = ["gpusliceWithoutNominations"]
    result = scheduling.measure(size, 1, [idle_peer("other", "extender")], {"example.com/gpu": "1"}, 1, skipped)
    assert result["podsPerSecond"].keys() > {"schedulerAlone", "doNothingExtender", "gpuslice", "other"}
    assert [run["placed"] for (run,) in result["runs"].values()] == [20] * 5


@pytest.mark.slow
@pytest.mark.cluster
def test_scaling_places_the_pods_on_both_clusters(binaries):
    result = scaling.measure(2, 3, pods=10, rounds=1, at_once=4, settings={})
    assert [run["nominations"] for (run,) in result["runs"].values()] == [{"used": 0, "wasted": 0}] * 2


@pytest.mark.slow
def test_admission_is_probed_under_both_loads(open_cluster):
    with open_cluster(nodes=gpu_nodes(5)) as cluster:
        result = admission.measure(cluster.sandbox, pods=20, reviews=20, rounds=1, others=[], other_path="/")
        assert len(cluster.placed()) == 20
    assert list(result["p99Ratio"]) == ["burst", "relist"]
    assert all(result["cpuMicrosecondsPerReview"].values())


@pytest.mark.slow
def test_serve_is_weighed_while_it_holds_every_pod(open_cluster):
    with open_cluster(nodes=(nodes := gpu_nodes(5))) as cluster:
        result = memory.of_serve(cluster.sandbox, nodes, pods=50, churn=50)
        assert {pod["metadata"]["name"] for pod in cluster.pods()} == {f"model-server-{n}" for n in range(50, 100)}
    assert len(result["residentMiBDuringChurn"]) == 5
