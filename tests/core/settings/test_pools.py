import re

import pytest

from gpuslice.core.settings.install import SettingsError, settings_from
from tests.builders import pool

# Settings, and what the error says. Helm refuses them too; see tests/chart/test_pools.py.
MISTAKES = [
    (
        {"pools": [pool("a"), pool("a", nodeSelector={"x": "y"})]},
        "pools[1].name: a is also the name of pools[0]; rename",
    ),
    ({"pools": [pool("a") | {"name": "A100_pool"}]}, "pools[0].name: 'A100_pool' cannot go into the names and labels"),
    ({"pools": [pool("a", nodeSelector={})]}, "nodeSelector: an empty one selects every node; name the pool's label"),
    (
        {"pools": [pool("a", nodeSelector={"gpu": True})]},
        "nodeSelector.gpu: YAML does not read this value as text; put",
    ),
    ({"pools": [pool("a", nodeSelector={"a b": "c"})]}, "pools[0].nodeSelector: 'a b' is not a valid key; write"),
    ({"pools": [pool("a", labels={"gpu": "A 100"})]}, "pools[0].labels.gpu: 'A 100' is not a label value; use"),
    ({"pools": [pool("a", nodeSelector={"kubernetes.io/hostname": "n"})]}, "differs on each node; use a label"),
    ({"pools": [pool("a", labels={"pool": "b"})]}, "labels: pool is in nodeSelector already; remove it"),
    (
        {"pools": [pool("a", labels={"spot": "yes"}), pool("b", nodeSelector={"spot": "yes"})]},
        "pools[1].nodeSelector: it also selects the nodes of pool a; add a label",
    ),
    ({"pools": [pool("a", cpu="8 cores")]}, "pools[0].cpu: '8 cores' is not a quantity above zero; write one such as"),
    ({"pools": [pool("a", cpu=0)]}, "pools[0].cpu: '0' is not a quantity above zero"),
    ({"pools": [pool("a", memory="64GB")]}, "pools[0].memory: '64GB' is not a quantity"),
    ({"pools": [pool("a", memory=65536)]}, "memory: 65536 is only 65536 bytes; add a unit"),
    ({"pools": [pool("a", memoryMiB="16Gi")]}, "pools[0].memoryMiB: '16Gi' is not valid"),
    ({"pools": [pool("a", memoryMiB=40)], "headroomMiB": 256}, "pools[0].memoryMiB: headroomMiB leaves nothing"),
    ({"pools": [pool("a", resources={"cpu": 1})]}, "resources: cpu has a key of its own"),
    ({"pools": [pool("a", resources={"nvidia.com/gpu": 1})]}, "resources: nvidia.com/gpu follows from gpus"),
    ({"pools": [pool("a", tolerations=[{"operator": "Exists"}])]}, "pools[0].tolerations[0].key: this key is required"),
    ({"pools": [pool("a", tolerations=[{"key": "k", "operator": "Exists", "value": "v"}])]}, "Exists takes none"),
    ({"pools": [pool("a", maxNodes=0)]}, "pools[0].maxNodes: '0' is not valid"),
    ({"pools": [pool("a", maxNode=1)]}, "pools[0].maxNode: unknown key; did you mean maxNodes?"),
    ({"consolidation": {"enabled": True}}, "consolidation.enabled: it empties only the nodes of pools; declare one"),
]


@pytest.mark.parametrize(("written", "says"), MISTAKES)
def test_a_mistake_names_the_key_and_the_fix(written, says):
    with pytest.raises(SettingsError, match=re.escape(says)):
        settings_from(written)


def test_the_digest_follows_what_pools_say_and_not_how_they_are_written():
    def digest(**more):
        return settings_from({"pools": [pool("a", **more)]}).digest

    assert digest(cpu=8, labels={"x": "1", "y": "2"}) == digest(cpu="8", labels={"y": "2", "x": "1"}) != digest(cpu=8)
    assert settings_from({"pools": [], "consolidation": {"enabled": False}}).digest == settings_from({}).digest


@pytest.mark.parametrize("written", ["NVIDIA\N{NO-BREAK SPACE}L4", " NVIDIA  L4\n"])
def test_a_pasted_model_is_read_as_the_driver_spells_it(written):
    assert settings_from({"pools": [pool("a", model=written)]}).pools[0].model == "NVIDIA L4"
