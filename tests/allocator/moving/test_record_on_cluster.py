"""The stored progress, on a real API server: who may still write it."""

import pytest

from allocator.moving.record import Deposed, Record, Withdrawn
from allocator.moving.store import Store
from gpuslice.core.move_plan import PLAN_KEY, MoveProgress, Stage, stored_plan_of
from gpuslice.core.names import Install
from gpuslice.kube.move_plans import store_plan
from gpuslice.kube.paths import object_path
from tests.allocator.moving.test_bookings import plan_of

INSTALL = Install("records", "default")
PATH = object_path("v1", "configmaps", INSTALL.moves_config_map, INSTALL.namespace)


def test_only_the_latest_leader_writes_on_and_only_while_the_plan_stands(control_plane):
    store, call, plan = Store(control_plane.api.kube, INSTALL), control_plane.background.call, plan_of()

    def take_up(term):
        config_map = call(store.read())
        record = Record(store, config_map, plan, stored_plan_of(config_map, INSTALL).progress)
        record.term = term
        call(record.write(record.progress))
        return record

    def evicting(record):
        call(record.write(record.progress.with_move(0, MoveProgress(Stage.EVICTING))))

    metadata = {"name": INSTALL.settings_config_map, "namespace": INSTALL.namespace}
    settings = control_plane.api.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})
    call(store_plan(control_plane.api.kube, INSTALL, plan))
    try:
        former, latest = take_up("first"), take_up("second")
        with pytest.raises(Deposed):
            evicting(former)
        control_plane.api.patch(PATH, {"metadata": {"annotations": {"edited": "by someone"}}})
        evicting(latest)
        read = call(store.read())
        assert stored_plan_of(read, INSTALL).progress == latest.progress
        control_plane.api.patch(PATH, {"data": {PLAN_KEY: plan_of().encode()}})
        with pytest.raises(Withdrawn):
            evicting(latest)
    finally:
        control_plane.api.delete(PATH)
        control_plane.api.delete(control_plane.api.path_of(settings))
    with pytest.raises(Withdrawn):
        evicting(latest)
