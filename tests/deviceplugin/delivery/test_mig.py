"""How a container is given a MIG instance."""

from dataclasses import replace

import pytest

from gpuslice.core import names
from gpuslice.core.allocation import Grant
from gpuslice.core.mig import InstanceId
from gpuslice.core.settings.install import settings_from
from gpuslice.deviceplugin.delivery import container_edits
from gpuslice.deviceplugin.delivery.configuration import Handler, Kind, Toolkit
from gpuslice.deviceplugin.delivery.driver import CAPABILITIES
from gpuslice.deviceplugin.delivery.methods import Undeliverable, edits_for, why_no_card
from tests.deviceplugin.delivery.test_delivery import DRIVER, SETUP

# By the card's minor number, 2, which is not its index.
GPU_INSTANCE, COMPUTE_INSTANCE = (f"{CAPABILITIES}/gpu2/mig/gi3/{file}" for file in ("access", "ci1/access"))
NODES = {GPU_INSTANCE: "nvidia-caps/nvidia-cap300", COMPUTE_INSTANCE: "nvidia-caps/nvidia-cap302"}
BOTH = tuple(NODES.values())
GRANTS, MINORS = [Grant("MIG-a", 4864)], {"MIG-a": 2}
NVIDIAS = Handler(
    Kind.NVIDIA, Toolkit("config.toml", accepts_variable=True, accepts_mounts=True, cdi_kind=None, driver_root="")
)


def setup_with(capabilities=NODES, present=BOTH):
    nodes = {**DRIVER.device_nodes, **{name: f"/root/dev/{name}" for name in (*present, "nvidia-caps/nvidia-cap2")}}
    driver = replace(DRIVER, device_nodes=nodes, capabilities=capabilities)
    return replace(SETUP, driver=driver, instance_ids={"MIG-a": InstanceId(3, 1)})


def edits(setup, way="auto", handler=None):
    plugin = settings_from({"plugin": {"passCardsBy": way}}).plugin
    return edits_for(setup, plugin, handler or Handler(Kind.PLAIN), GRANTS, MINORS)


def test_direct_delivery_passes_the_card_and_the_instances_two_nodes():
    passed = {device.container_path for device in edits(setup_with()).devices}
    assert passed == {f"/dev/{name}" for name in ("nvidia2", *NODES.values(), "nvidiactl", "nvidia-uvm")}


@pytest.mark.parametrize("way", ["auto", *container_edits.TOOLKIT_WAYS])
def test_the_toolkit_is_asked_by_the_instances_uuid(way):
    made = edits(setup_with(), way, NVIDIAS)
    asked = [made.envs[names.VISIBLE_DEVICES_ENV], *(m.container_path for m in made.mounts)]
    assert sum(text.endswith("MIG-a") for text in (*asked, *(device.name for device in made.cdi_devices))) == 1
    assert not made.devices and container_edits.gives(made, GRANTS)


@pytest.mark.parametrize(
    ("setup", "words"),
    [
        (setup_with(present=[NODES[GPU_INSTANCE]]), f"cap302 is missing; run nvidia-modprobe -f {COMPUTE_INSTANCE}"),
        (setup_with(capabilities={}), f"{GPU_INSTANCE} names no device node"),
    ],
)
def test_an_instance_without_its_nodes_is_neither_offered_nor_passed(setup, words):
    assert words in why_no_card(setup, settings_from({}), "MIG-a", 2)
    with pytest.raises(Undeliverable, match=words):
        edits(setup)
