"""Sizes that PodGroups hold, on a real API server, with CRDs that have only the real group, version and plural."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from allocator.gangs import groups
from allocator.gangs.groups import GroupSizes
from gpuslice.core.gang import Convention, Gang
from gpuslice.core.settings.install import Settings
from gpuslice.kube import optional
from gpuslice.kube.client import connect
from tests.cluster import wait_for
from tests.kube.test_reflector import until
from tests.webhook.objects import definition_of, manifest

TRAIN = Gang("default", Convention.VOLCANO, "train")
OTHER = TRAIN._replace(name="other")


def pod_group(size, name="train"):
    group = manifest("scheduling.volcano.sh/v1beta1", "PodGroup", {"minMember": size}, name)
    group["metadata"]["namespace"] = "default"
    return group


class Volcano:
    """Installs and removes the CRD."""

    def __init__(self, api):
        self.api, self._definition = api, definition_of(pod_group(1))

    def install(self):
        self.api.apply(self._definition)
        wait_for(self._is_served, "the CRD")

    def remove(self):
        if self.api.find(path := self.api.path_of(self._definition)):
            self.api.delete(path)
        wait_for(lambda: not self.api.find(path) and not self._is_served(), "the CRD to go")

    def _is_served(self):
        return "podgroups" in str(self.api.find("/apis/scheduling.volcano.sh/v1beta1"))


@pytest.fixture
def volcano(control_plane, monkeypatch):
    monkeypatch.setattr(optional, "_SHORTEST_PAUSE_SECONDS", 0.01)
    # So that only what a test does can end a wait.
    monkeypatch.setattr(groups, "GRACE_SECONDS", 600)
    yield (volcano := Volcano(control_plane.api))
    volcano.remove()


@asynccontextmanager
async def following(kubeconfig):
    changes = []
    async with connect(kubeconfig) as kube:
        sizes = GroupSizes(kube, Settings(), changes.append)
        task = asyncio.create_task(sizes.run())
        await sizes.wait_until_synced()
        yield sizes, changes
        assert not task.done()
        task.cancel()


async def test_sizes_follow_a_kind_that_is_installed_removed_and_installed_again(control_plane, volcano, monkeypatch):
    api = control_plane.api
    async with following(control_plane.kubeconfig) as (sizes, changes):
        # With no such kind, one look ends the wait.
        await until(lambda: not sizes.is_awaited(OTHER))
        assert changes == [OTHER]

        volcano.install()
        # The pods come first.
        assert sizes.is_awaited(TRAIN) and sizes.size_of(TRAIN) is None
        api.apply(pod_group(3))
        await until(lambda: sizes.size_of(TRAIN) == 3)
        assert not sizes.is_awaited(TRAIN)
        assert sizes.size_of(TRAIN._replace(instance="1")) == 3
        assert sizes.size_of(TRAIN._replace(namespace="other")) is None
        assert sizes.size_of(TRAIN._replace(convention=Convention.COSCHEDULING)) is None

        api.patch(api.path_of(pod_group(3)), {"status": {"phase": "Inqueue"}})
        api.apply(pod_group("many"))
        await until(lambda: sizes.size_of(TRAIN) is None)
        assert not sizes.is_awaited(TRAIN)
        api.apply(pod_group(4))
        await until(lambda: sizes.size_of(TRAIN) == 4)
        assert changes == [OTHER, TRAIN, TRAIN, TRAIN]

        volcano.remove()
        await until(lambda: sizes.size_of(TRAIN) is None and not sizes.is_awaited(TRAIN))

        volcano.install()
        api.apply(pod_group(5))
        monkeypatch.setattr(groups, "GRACE_SECONDS", 0.05)
        # Any group that is new to us makes us look again. This one never comes.
        never = TRAIN._replace(name="never")
        assert sizes.is_awaited(never)
        await until(lambda: never in changes and sizes.size_of(TRAIN) == 5)
        assert not sizes.is_awaited(never)


async def test_a_group_that_was_awaited_in_vain_is_looked_for_again_for_new_pods(control_plane, volcano):
    async with following(control_plane.kubeconfig) as (sizes, _):
        await until(lambda: not sizes.is_awaited(TRAIN))
        volcano.install()
        control_plane.api.apply(pod_group(3))

        sizes.await_anew(TRAIN)

        assert sizes.is_awaited(TRAIN)
        await until(lambda: sizes.size_of(TRAIN) == 3)


async def test_a_kind_that_may_not_be_listed_is_said_once_and_holds_no_pod_up(control_plane, volcano, caplog):
    volcano.install()
    control_plane.api.apply(pod_group(3))

    async with following(control_plane.kubeconfig_as("nobody")) as (sizes, _):
        await until(lambda: not sizes.is_awaited(TRAIN))
        assert sizes.size_of(TRAIN) is None

    (said,) = (record.message for record in caplog.records if record.name == optional.__name__)
    assert "podgroups of scheduling.volcano.sh" in said and "gpuslice doctor" in said
