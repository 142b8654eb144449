"""The hook on the ConfigMap of moves, and the chart's role for it, before a real API server."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace

import pytest

from gpuslice.core import names
from gpuslice.core.move_plan import PLAN_KEY, PROGRESS_KEY, PodRef, stored_plan_of
from gpuslice.core.names import Install
from gpuslice.kube.client import connect
from gpuslice.kube.errors import Refused, StoppedByWebhook
from gpuslice.kube.move_plans import AnotherPlanRuns, moves_path, store_plan
from gpuslice.sandbox.chart import find_object, render
from tests.cli.support import changing
from tests.cluster import wait_for
from tests.core.test_move_plan import MOVE, PLAN, PROGRESS, config_map

INSTALL = Install()
PATH = moves_path(INSTALL)


def whole(install=INSTALL, name="", **more):
    written = config_map(**{"release": install.name, **more})
    metadata = {**written["metadata"], "name": name or install.moves_config_map, "namespace": install.namespace}
    return {"apiVersion": "v1", "kind": "ConfigMap", **written, "metadata": metadata}


def as_user(kubeconfig, work):
    async def connected():
        async with connect(kubeconfig) as kube:
            return await work(kube)

    return asyncio.run(connected())


def store(kubeconfig, plan):
    return as_user(kubeconfig, lambda kube: store_plan(kube, INSTALL, plan))


@pytest.fixture
def changes(cluster):
    with changing(cluster) as changes:
        changes.grant("ops", INSTALL.namespace, INSTALL.moves_config_map)
        changes.undo.callback(cluster.api.delete, PATH)
        yield changes


def test_a_plan_takes_the_right_to_evict_each_of_its_pods(cluster, changes):
    moves = tuple(replace(MOVE, pod=PodRef("default", name, name)) for name in ("mine", "theirs"))
    rule = {"apiGroups": [""], "resources": ["pods/eviction"], "verbs": ["create"], "resourceNames": ["mine"]}
    changes.grant("evictors", "default", "evictor", [rule], kind="Group")
    alone, in_group = cluster.plane.kubeconfig_as("ops"), cluster.plane.kubeconfig_as("ops", ["evictors"])

    with pytest.raises(StoppedByWebhook, match="request: user 'ops' may not evict pods default/mine, default/theirs; "):
        store(alone, replace(PLAN, moves=moves))
    says = (
        "request: user 'ops' may not evict pod default/theirs; ask for `create` on pods/eviction in namespace default"
    )
    with pytest.raises(StoppedByWebhook, match=says):
        store(in_group, replace(PLAN, moves=moves))
    assert cluster.api.find(PATH) is None

    store(in_group, replace(PLAN, moves=moves[:1]))
    for data in ({PLAN_KEY: replace(PLAN, moves=moves).encode()}, {PROGRESS_KEY: PROGRESS.encode()}):
        with pytest.raises(StoppedByWebhook):
            as_user(in_group, lambda kube, data=data: kube.patch(PATH, {"data": data}))
    assert stored_plan_of(cluster.api.get(PATH), INSTALL).plan.moves == moves[:1]


def test_leaving_the_label_off_gains_nothing_and_the_role_reaches_no_other_object(cluster, changes):
    ops = f"--kubeconfig={cluster.plane.kubeconfig_as('ops')}"

    def apply(obj):
        return cluster.kubectl("apply", "--server-side", ops, "-f-", stdin=obj, check=False).stderr

    assert apply(whole(release=None)) == ""
    assert stored_plan_of(cluster.api.get(PATH), INSTALL) is None
    assert "may not evict pod web/api-1" in apply(whole())
    for name in ("another", INSTALL.settings_config_map):
        assert "cannot patch" in apply(whole(name=name))
    assert "cannot create" in cluster.kubectl("create", ops, "-f-", stdin=whole(name="another"), check=False).stderr


@pytest.fixture
def no_serve(control_plane):
    """An install that has only its settings."""
    install = Install("outage", "outage")
    control_plane.create_namespace(install.namespace)
    settings = find_object(
        render(control_plane.binaries, {}, install=install), "ConfigMap", install.settings_config_map
    )
    control_plane.api.apply(settings)
    with ExitStack() as undo:
        for path in (control_plane.api.path_of(settings), moves_path(install)):
            undo.callback(control_plane.api.delete, path)
        yield install, undo


def test_of_plans_that_are_stored_at_once_exactly_one_is(control_plane, no_serve):
    install, _ = no_serve
    api, plans = control_plane.api, [replace(PLAN, id=f"plan-{n}") for n in range(6)]

    async def race(kube):
        return await asyncio.gather(*(store_plan(kube, install, plan) for plan in plans), return_exceptions=True)

    for _ in ("the object is created", "it is there, and has no plan"):
        results = as_user(control_plane.kubeconfig, race)
        (winner,) = (plan for plan, result in zip(plans, results, strict=True) if type(result) is not AnotherPlanRuns)
        assert stored_plan_of(api.get(moves_path(install)), install).plan == winner
        api.patch(moves_path(install), {"data": None})


@pytest.mark.parametrize("version", ["1.25.0", None], ids=["without match conditions", "this cluster's"])
def test_an_outage_stops_plans_and_nothing_else(control_plane, no_serve, version):
    (install, undo), api = no_serve, control_plane.api
    as_user(control_plane.kubeconfig, lambda kube: store_plan(kube, install, PLAN))
    rendered = render(control_plane.binaries, {}, install=install, **({"version": version} if version else {}))
    hooks = find_object(rendered, "ValidatingWebhookConfiguration", install.name)
    hooks["webhooks"] = [hook for hook in hooks["webhooks"] if hook["name"].startswith("move-plans")]
    undo.callback(api.delete, api.path_of(api.apply(hooks)))

    def is_refused(patch):
        try:
            api.patch(moves_path(install), patch, params={"dryRun": "All"})
        except Refused as refusal:
            return 'failed calling webhook "move-plans.gpuslice.io"' in str(refusal)

    wait_for(lambda: is_refused({"data": {PLAN_KEY: ""}}), "the hook to take effect")
    assert is_refused({"data": {PLAN_KEY: ""}, "metadata": {"labels": {names.MOVES: None}}})
    for other in (whole(install, "another", release=None), whole(replace(install, namespace="default"))):
        api.delete(api.path_of(api.apply(other)))

    api.delete(api.path_of(whole(install, install.settings_config_map)))
    wait_for(lambda: not api.find(moves_path(install)), "the plan to go with the settings, as at an uninstall")
