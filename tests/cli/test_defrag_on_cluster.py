"""`gpuslice defrag` from end to end, with the real allocator, kube-scheduler and controllers."""

import json
import signal
import subprocess
import sys

import pytest

from gpuslice.cli.defrag.applying import Applying
from gpuslice.core.errors import GpusliceError
from gpuslice.core.move_plan import PROGRESS_KEY, Progress
from gpuslice.core.names import Install
from gpuslice.kube.move_plans import moves_path, store_plan
from tests.cli.support import changing, run, run_json
from tests.cluster import gpu_pod, metric, wait_for
from tests.core.test_move_plan import PLAN
from tests.faults.moves import card_of, deploy, ready
from tests.faults.webhook import refusing_eviction
from tests.webhook.test_move_plans_on_cluster import as_user, no_serve  # noqa: F401

WHOLE = 16384
INSTALL = Install()
EVICT = [{"apiGroups": [""], "resources": ["pods/eviction"], "verbs": ["create"]}]


@pytest.fixture
def changes(use_cluster):
    """Four cards that each hold one 4 GiB replica, and a pod that waits for a whole card."""
    cluster = use_cluster(nodes=[f"left=2x{WHOLE}", f"right=2x{WHOLE}"])
    assert len(set(map(card_of, deploy(cluster, "web", 4)))) == 4
    cluster.create(gpu_pod("train", WHOLE))
    cluster.wait_unschedulable("train")
    with changing(cluster) as changes:
        changes.undo.callback(cluster.api.delete, moves_path(INSTALL))
        yield changes
    wait_for(lambda: not metric(cluster.sandbox.leader(), "gpuslice_booked_moves"), "every booking to be released")


def advice(kubeconfig, pod="train"):
    return [fix for fix in run_json(kubeconfig, "explain", pod)["fixes"] if "defrag" in fix]


def test_one_move_lets_a_whole_card_pod_run_once_the_user_has_the_rights(changes):
    cluster = changes.cluster
    ops = changes.reader("ops", None, ["pods", "nodes", "poddisruptionbudgets", "statefulsets"])
    assert advice(ops) == ["Make room by moving 1 other pod: `gpuslice defrag --for default/train` shows how."]
    assert advice(changes.reader("tenant", "default", ["pods"])) == []

    position = cluster.plane.audit_position()
    planned = run_json(ops, "defrag", "--for", "default/train")
    assert planned["moves"] == run_json(ops, "defrag")["moves"]
    assert cluster.plane.writes_since(position, "ops") == []

    with pytest.raises(GpusliceError, match="ask to be bound to the Role gpuslice-moves in namespace gpuslice-system"):
        run(ops, "defrag", "--apply")
    changes.grant("ops", INSTALL.namespace, INSTALL.moves_config_map)
    (move,) = planned["moves"]
    with pytest.raises(GpusliceError, match=f"nothing was moved: user 'ops' may not evict pod default/{move['name']}"):
        run(cluster.kubeconfig, "defrag", "--apply", "--as", "ops")
    changes.grant("ops", "default", "evictor", EVICT)
    applied = run(ops, "defrag", "--for", "train", "--apply")

    assert applied.exit_code == 0, applied.output
    assert f"[1/1] evicting default/{move['name']}\n" in applied.stdout
    assert "is Ready\nDone: 1 move to make room for default/train" in applied.stdout
    assert card_of(cluster.wait_running("train")) == move["from"]["cards"][0]["uuid"]
    cards = [card_of(pod) for pod in ready(cluster, "web")]
    assert (len(cards), cards.count(move["to"]["cards"][0]["uuid"])) == (4, 2)

    alone = next(card for card in cards if cards.count(card) == 1)
    assert run_json(ops, "defrag", "--card", alone, "--apply")["applied"]["outcome"] == "done"
    # This also ends the sparing of that card, which the next test would inherit.
    cluster.create(gpu_pod("next", WHOLE))
    assert card_of(cluster.wait_running("next")) == alone
    cluster.assert_not_overbooked()


def test_a_plan_that_stops_or_is_interrupted_says_why_and_only_one_runs(changes):
    cluster, admin = changes.cluster, changes.cluster.kubeconfig
    _, second = (move["name"] for move in run_json(admin, "defrag", "--node", "left")["moves"])
    with refusing_eviction(cluster, second):
        stopped = run(admin, "defrag", "--node", "left", "--apply", "-o", "json")
    assert stopped.exit_code == 1
    assert f"gpuslice: stopped after 0 of 2 moves: default/{second} may not be evicted" in stopped.stderr
    assert json.loads(stopped.stdout)["applied"]["outcome"] == "stopped"
    assert run(admin, "defrag", "--withdraw").stdout == "No plan runs.\n"

    tenant = changes.reader("tenant", "default", ["pods", "events"])
    cluster.plane.nodes.act(start_pods=False, finish_deletions=False)
    command = [sys.executable, "-m", "gpuslice", "defrag", "--for", "train", "--apply"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = changes.undo.enter_context(subprocess.Popen(command, env=cluster.plane.environment(), **pipes))
    changes.undo.callback(process.kill)
    assert any("is placed" in line for line in process.stdout)
    assert "is making room for it" in run(admin, "explain", "train").stdout
    assert "MakingRoom: Plan" in run(tenant, "explain", "train").stdout
    with pytest.raises(GpusliceError, match=r"only one plan runs at a time.*--withdraw"):
        run(admin, "defrag", "--node", "right", "--apply")
    process.send_signal(signal.SIGINT)
    why, left = process.stdout.read().splitlines()
    assert why == "gpuslice: stopped after 0 of 1 move: the plan was withdrawn"
    assert left.endswith(" was evicted, and its replacement was not Ready yet.")
    assert process.wait() == 130
    assert cluster.api.find(moves_path(INSTALL)) is None


def test_explain_points_to_defrag_only_where_moves_would_help(changes):
    cluster = changes.cluster
    cluster.plane.create_namespace("capped")
    cluster.kubectl("create", "quota", "small", "-n", "capped", f"--hard=limits.nvidia.com/gpumem={WHOLE}")
    cluster.create(gpu_pod("first", 1024, namespace="capped"))
    cluster.wait_placed("first", "capped")
    cluster.create(gpu_pod("over", WHOLE, namespace="capped"))
    cluster.create(gpu_pod("lost", WHOLE, nodeSelector={"no": "where"}))
    assert advice(cluster.kubeconfig, "capped/over") == advice(cluster.kubeconfig, "lost") == []
    assert advice(cluster.kubeconfig)

    cluster.kubectl("annotate", "pods", "-l", "app=web", "karpenter.sh/do-not-disrupt=true")
    assert advice(cluster.kubeconfig) == []
    refused = run(cluster.kubeconfig, "defrag", "--for", "train", "--apply")
    assert (refused.exit_code, refused.stdout.count("has the annotation karpenter.sh/do-not-disrupt")) == (1, 4)
    assert cluster.api.find(moves_path(INSTALL)) is None


def test_with_no_allocator_a_new_plan_is_withdrawn_and_one_that_has_begun_is_left(control_plane, no_serve):  # noqa: F811
    (install, _), api = no_serve, control_plane.api

    def apply(when_stored):
        async def follow(kube):
            await (applying := Applying(kube, install, PLAN, lambda _: when_stored(), 0.2)).run()
            return applying.progress

        return as_user(control_plane.kubeconfig, follow)

    assert "no allocator took the plan up in 0.2 s, so it was withdrawn (nobody holds" in apply(lambda: None).reason
    assert api.find(moves_path(install)) is None

    with pytest.raises(GpusliceError, match=f"no allocator carries plan {PLAN.id} on"):
        apply(lambda: api.patch(moves_path(install), {"data": {PROGRESS_KEY: Progress.starting(PLAN).encode()}}))
    withdraw = ["defrag", "--withdraw", "--release", install.name, "--install-namespace", install.namespace]
    assert run(control_plane.kubeconfig, *withdraw).stdout.startswith(f"Withdrew plan {PLAN.id} of ops")

    as_user(control_plane.kubeconfig, lambda kube: store_plan(kube, install, PLAN))
    api.patch(moves_path(install), {"data": {"plan.json": "{"}})
    with pytest.raises(GpusliceError, match=r"cannot be read .* remove it with `gpuslice defrag --withdraw`"):
        apply(lambda: None)
    run(control_plane.kubeconfig, *withdraw)
    assert api.find(moves_path(install)) is None
