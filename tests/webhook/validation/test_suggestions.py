"""The names that advice suggests are of the dialect that the pod already uses."""

import pytest

from tests.builders import COUNT, MEMORY
from tests.cluster import container, gpu_pod
from tests.webhook.reviews import ALL_DIALECTS, context_of, denial

GIB, GPU_COUNT = "aliyun.com/gpu-mem", "aliyun.com/gpu-count"
VCORES, VMEMORY = "tencent.com/vcuda-core", "tencent.com/vcuda-memory"


@pytest.mark.parametrize(
    ("dialects", "limits", "advice"),
    [
        (ALL_DIALECTS, {GIB: 4, GPU_COUNT: 1}, ["a share in the aliyun dialect has nothing like it, so remove it"]),
        (ALL_DIALECTS, {MEMORY: 4096, GPU_COUNT: 1}, [f"write {COUNT}"]),
        (ALL_DIALECTS, {GPU_COUNT: 1}, [f"write {COUNT}, with {MEMORY}"]),
        (ALL_DIALECTS, {"volcano.sh/vgpu-memory": 4096, GPU_COUNT: 1}, ["write volcano.sh/vgpu-number"]),
        (ALL_DIALECTS, {MEMORY: 4096, "nvidia.com/vram": 1}, [f"{MEMORY} takes its place, so remove it"]),
        (["hami"], {GIB: 4, GPU_COUNT: 1}, [f"write {MEMORY}, in MiB, as 4096", f"write {COUNT}"]),
        (
            ["aliyun", "hami"],
            {VMEMORY: 8, "nvidia.com/gpucore": 30},
            [f"write {MEMORY}, in MiB, as 2048", "write nvidia.com/gpucores"],
        ),
        (["hami"], {VCORES: 200}, [f"write {COUNT}, as 2, with {MEMORY}, or have an operator add tencent to dialects"]),
    ],
)
def test_the_wrong_names_of_a_container_get_advice_in_one_dialect(dialects, limits, advice):
    said = denial(gpu_pod("p", limits), context_of(dialects=dialects))

    assert [line.partition("; ")[2] for line in said.splitlines() if "; " in line] == advice


def test_a_container_with_no_served_name_follows_the_rest_of_its_pod():
    pod = gpu_pod("p", containers=[container("a", {"lab.example/gib": 4}), container("b", {"nvidia.com/vram": 2048})])
    context = context_of(dialects=["hami", {"base": "aliyun", "memory": "lab.example/gib"}])

    assert denial(pod, context).endswith("write lab.example/gib, in GiB, as 2")
