"""Pods of every shape, and what a ResourceQuota counts for one, worked out without the product's code."""

from tests.builders import CORES, COUNT, MEMORY, PERCENT
from tests.cluster import container

TOTAL = "gpuslice.io/total-memory"
# The dialects of the pods for our own plugin.
_SERVED = ("hami", "volcano-vgpu", "tencent")


def spec_of(apps, early=()):
    """`early` holds ("init" or "sidecar", limits) pairs. Limits may be a number of MiB."""
    policies = {"init": {}, "sidecar": {"restartPolicy": "Always"}}
    return {
        "initContainers": [container(f"i{n}", limits, **policies[kind]) for n, (kind, limits) in enumerate(early)],
        "containers": [container(f"c{n}", limits) for n, limits in enumerate(apps)],
    }


def random_spec(chance, plugin=None):
    """With another system's `plugin`, a pod in that dialect."""

    def limits():
        mib, cards = chance.choice((500, 2048, 4096, 6000, 8192, 12000, 16000)), chance.choice((1, 1, 1, 2, 2, 3))
        cores, percent = chance.choice((30, 50, 50, 70, 100)), chance.choice((10, 33, 50, 100))
        by_dialect = {
            "hami": [
                *[{MEMORY: mib, COUNT: cards}] * 5,
                {MEMORY: f"{mib * 1001}k"},
                {MEMORY: mib, CORES: cores},
                {PERCENT: percent, COUNT: cards},
                {COUNT: cards},
                {CORES: cores},
            ],
            "volcano-vgpu": [
                {"volcano.sh/vgpu-memory-percentage": percent, "volcano.sh/vgpu-number": cards},
                {"volcano.sh/vgpu-memory": mib, "volcano.sh/vgpu-cores": cores},
            ],
            "tencent": [{"tencent.com/vcuda-core": cores, "tencent.com/vcuda-memory": mib // 256}],
            "aliyun": [{"aliyun.com/gpu-mem": mib // 1024 + 1}],
            "volcano": [*[{"volcano.sh/gpu-memory": mib}] * 3, {"volcano.sh/gpu-number": cards}],
        }
        return chance.choice([each for dialect in ([plugin] if plugin else _SERVED) for each in by_dialect[dialect]])

    # Of the other plugins, only HAMi's serves init containers.
    count = chance.choice((0, 1, 1, 1, 2, 3)) if plugin in (None, "hami") else 0
    early = [(chance.choice(("init", "init", "sidecar")), limits()) for _ in range(count)]
    return spec_of([limits() for _ in range(chance.choice((1, 1, 2, 3)))], early)


def amounts_of(spec):
    return [each["resources"]["limits"] for each in (*spec.get("initContainers", ()), *spec["containers"])]


def charged_mib(spec):
    def mib(each):
        written = each["resources"].get("limits", {}).get(TOTAL, "0Mi")
        return int(written[:-2]) * {"Mi": 1, "Gi": 1024}[written[-2:]]

    sidecars, moments = 0, []
    for each in spec.get("initContainers", ()):
        moments.append(sidecars + mib(each))
        if each.get("restartPolicy") == "Always":
            sidecars += mib(each)
    return max([*moments, sidecars + sum(map(mib, spec["containers"]))])
