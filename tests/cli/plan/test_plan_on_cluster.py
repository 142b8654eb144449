"""Holds the answers of `gpuslice plan`, given to a user who may only read, against what the scheduler then does."""

import json
from collections import Counter

import pytest

from gpuslice.core.errors import GpusliceError
from gpuslice.kube.client import connect
from gpuslice.kube.errors import Refused
from gpuslice.kube.paths import node_path, pod_path
from tests.cli.plan.worlds import CARD, counts, deployment, gang
from tests.cli.support import gpu_node, run
from tests.cluster import gpu_pod, wait_for


def test_the_scheduler_does_what_the_plan_said(changes, tmp_path):
    cluster, reader = changes.cluster, changes.reader("planner", None, ["*"])

    def plan(*manifests, options=()):
        (path := tmp_path / "manifests.json").write_text(json.dumps(manifests))
        result = run(reader, "plan", *(["-f", str(path)] if manifests else []), *options, "-o", "json")
        report = json.loads(result.stdout)
        assert result.exit_code == (0 if report["fits"] else 1)
        return report

    def settled(app, placed, waiting=0):
        """The nodes of the workload's pods, once so many are placed and the others have been refused."""

        def pods():
            live = [pod for pod in cluster.pods(selector=f"app={app}") if "deletionTimestamp" not in pod["metadata"]]
            bound = sum("nodeName" in pod["spec"] for pod in live)
            return (bound, len(live)) == (placed, placed + waiting) and live

        live = wait_for(pods, f"{placed} pods of {app} to be placed")
        for pod in (pod for pod in live if "nodeName" not in pod["spec"]):
            cluster.wait_unschedulable(pod["metadata"]["name"])
        return Counter(pod["spec"]["nodeName"] for pod in live if "nodeName" in pod["spec"])

    with pytest.raises(Refused, match="forbidden"):
        cluster.plane.background.call(_try_to_write(reader))

    # Two workloads together, of which the gang does not fit.
    web, train = deployment("web", 6000, 3), gang("train", 9000, 2)
    assert counts(plan(web, train)) == [(3, 3, 1), (2, 0, None)] and not cluster.pods()
    cluster.kubectl("apply", "-f", "-", stdin=web)
    settled("web", 3)
    cluster.kubectl("apply", "-f", "-", stdin=train)
    settled("train", 0, waiting=2)

    # Both exist now, with defaults that the files lack, and each counts once.
    again = plan(web, train)
    assert counts(again) == [(3, 3, 1), (2, 0, None)] and all(each["update"] for each in again["workloads"])
    assert again["workloads"][0]["templates"][0]["running"] == 3

    # A node more lets the gang run.
    added = plan(web, train, options=["--add-node", f"gpu-1=1x{CARD}"])
    assert (added["fits"], added["before"]["fits"]) == (True, False)
    changes.add_nodes(gpu_node("gpu-2"))
    foreseen = Counter(each["node"].replace("new gpu-1", "gpu-2") for each in added["waiting"])
    assert settled("train", 2) == foreseen
    most = 3 + counts(added)[0][2]
    assert counts(plan(deployment("web", 6000, most + 1))) == [(most + 1, most, None)]
    cluster.kubectl("apply", "-f", "-", stdin=deployment("web", 6000, most + 1))
    settled("web", most, waiting=1)

    # The drain of the first node, after the gang has gone.
    cluster.kubectl("delete", "job", "train", "--cascade=foreground")
    settled("web", most + 1)
    drain = plan(options=["--without-node", "gpu-1"])["drain"]
    homeless = sum(not each["node"] for each in drain["pods"])
    assert homeless and not drain["possible"]
    changes.undo.callback(cluster.api.patch, node_path("gpu-1"), {"spec": {"unschedulable": None}})
    cluster.kubectl("drain", "gpu-1", "--grace-period=0")
    assert settled("web", most + 1 - homeless, waiting=homeless).keys() == {"gpu-2"}

    with pytest.raises(GpusliceError, match=r"permission denied: .*a plan needs to list nodes"):
        run(cluster.kubeconfig, "plan", "--as", "nobody")


async def _try_to_write(kubeconfig):
    async with connect(str(kubeconfig), None) as kube:
        await kube.create(pod_path("default"), gpu_pod("trial", 100), {"dryRun": "All"})
