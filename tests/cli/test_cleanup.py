import pytest

from gpuslice.core import names
from gpuslice.core.errors import GpusliceError
from gpuslice.kube.paths import node_path
from tests.cli.support import gpu_node, hooks_path, node_keys, own_path, run, run_json
from tests.cluster import gpu_pod

OURS = {names.INVENTORY, names.CORDONED_GPUS, names.SLOT}
FORMER = {"nvidia.com/gpu": "0", "aliyun.com/gpu-count": "0"}
# One that is alive, one of another vendor, and one that only its operator knows to be a GPU.
OTHERS = {"tencent.com/vcuda-core": "100", "example.com/fpga": "0", "example.com/renamed": "0"}
KEPT = {*OTHERS, "example.com/note"}
EVERYTHING = {*OURS, *FORMER, *KEPT}


@pytest.fixture
def cluster(changes):
    annotations = {names.CORDONED_GPUS: "0", "example.com/note": "x"}
    changes.add_nodes(
        gpu_node("live", annotations=annotations, capacity={**FORMER, **OTHERS}),
        gpu_node("retired", annotations=annotations, capacity={**FORMER, **OTHERS}, slots=0),
    )
    return changes.cluster


@pytest.fixture
def uninstalled(changes, cluster):
    changes.delete(own_path("v1", "configmaps", "gpuslice-settings"))
    changes.delete(hooks_path("mutating"))
    return cluster


def test_a_dry_run_lists_what_a_real_one_removes(uninstalled):
    cluster = uninstalled
    planned = run_json(cluster.kubeconfig, "cleanup", "--dry-run")
    assert "nothing was changed" in run(cluster.kubeconfig, "cleanup", "--dry-run").stdout
    assert node_keys(cluster, "live") == EVERYTHING

    done = run_json(cluster.kubeconfig, "cleanup")
    assert done["nodes"] == planned["nodes"] and {"live", "retired"} <= {node["name"] for node in done["nodes"]}
    assert node_keys(cluster, "live") == node_keys(cluster, "retired") == {*FORMER, *KEPT}
    assert "may come back" in done["notes"][0] and "retired" not in done["notes"][0]
    assert run(cluster.kubeconfig, "cleanup").stdout == "Nothing to remove.\n"


def test_orphaned_placeholders_are_deleted(uninstalled):
    cluster, install = uninstalled, names.Install()
    labels = install.labels(names.PLACEHOLDER_COMPONENT)
    cluster.create(gpu_pod("orphan", namespace=install.namespace, labels=labels, nodeSelector={"pool": "none"}))

    assert run_json(cluster.kubeconfig, "cleanup", "--dry-run")["pods"] == ["gpuslice-system/orphan"]
    assert run_json(cluster.kubeconfig, "cleanup", "retired")["pods"] == []
    assert "Deleted 1 placeholder pod: gpuslice-system/orphan" in run(cluster.kubeconfig, "cleanup").stdout
    assert not cluster.pods(install.namespace, f"{names.COMPONENT_LABEL}={names.PLACEHOLDER_COMPONENT}")


def test_a_plan_of_moves_and_a_history_that_have_lost_their_owner_go_too(changes, uninstalled):
    for name in ("gone-moves", "gone-consolidation", "not-ours"):
        metadata = {"name": name, "namespace": "default", "labels": {names.MOVES: "gone"}}
        changes.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})

    ours = ["default/gone-consolidation", "default/gone-moves"]
    assert (
        f"Would delete 2 ConfigMaps: {', '.join(ours)}." in run(uninstalled.kubeconfig, "cleanup", "--dry-run").stdout
    )
    assert run_json(uninstalled.kubeconfig, "cleanup")["configMaps"] == ours
    assert uninstalled.kubectl("get", "configmaps", "-l", names.MOVES, "-o", "name").stdout == "configmap/not-ours\n"


def test_a_former_plugins_zeros_go_only_on_request(uninstalled):
    run(uninstalled.kubeconfig, "cleanup", "--former-plugins", "live")
    assert node_keys(uninstalled, "live") == KEPT
    assert node_keys(uninstalled, "retired") == EVERYTHING
    run(
        uninstalled.kubeconfig,
        "cleanup",
        "--resource",
        "example.com/renamed",
        "--resource",
        "tencent.com/vcuda-core",
        "live",
    )
    assert node_keys(uninstalled, "live") == KEPT - {"example.com/renamed"}
    assert uninstalled.api.get(node_path("live"))["status"]["allocatable"]["cpu"] == "128"


def test_a_live_install_keeps_its_keys(cluster):
    for arguments, advice in (
        ([], "uninstall it first"),
        (["-n", "default"], "uninstall it first"),
        (["retired", "live"], "its device plugin serves live"),
    ):
        with pytest.raises(GpusliceError, match=advice):
            run(cluster.kubeconfig, "cleanup", *arguments)
    assert "would be refused" in run(cluster.kubeconfig, "cleanup", "--dry-run").stdout
    assert node_keys(cluster, "live") == node_keys(cluster, "retired") == EVERYTHING
    run(cluster.kubeconfig, "cleanup", "--former-plugins")
    assert node_keys(cluster, "live") == node_keys(cluster, "retired") == OURS | KEPT


def test_single_nodes_can_leave_a_live_install(cluster):
    assert f"{names.CORDONED_GPUS}=0" in run(cluster.kubeconfig, "cleanup", "retired").stdout
    assert (node_keys(cluster, "retired"), node_keys(cluster, "live")) == (EVERYTHING - OURS, EVERYTHING)
    run(cluster.kubeconfig, "cleanup", "--force", "live")
    assert node_keys(cluster, "live") == EVERYTHING - OURS


def test_a_misspelt_node_stops_it_before_any_write(cluster):
    with pytest.raises(GpusliceError, match="there is no node 'retird'"):
        run(cluster.kubeconfig, "cleanup", "retired", "retird")
    assert node_keys(cluster, "retired") == EVERYTHING


def test_a_refused_write_is_reported_for_its_node(changes, cluster):
    result = run(changes.reader("viewer", None, ["*"]), "cleanup", "retired")
    assert result.exit_code == 1 and "failed  retired" in result.stdout and "nodes/status" in result.stdout
