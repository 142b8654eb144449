"""The self-test's steps. Each is a few checks, and a check measures on a bench of its own and returns a verdict."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean, median

from gpuslice.cli.limit.selftest import frameworks, judging
from gpuslice.cli.limit.selftest.allocators import ALLOCATORS
from gpuslice.cli.limit.selftest.bench import Bench, Child, Failed, Skipped
from gpuslice.cli.limit.selftest.cgroup import limited_cgroup
from gpuslice.cli.limit.selftest.judging import BEYOND, SHARE, Fill, Outcome, Verdict

Check = Callable[[Bench], Verdict]

_RACERS = 4
_JAX_FRACTION = 0.75
_ALONE_SECONDS, _SETTLING_SECONDS, _MEASURED_SECONDS = 2, 5, 8
# Samples are noisy: on the simulated card, a sound controller misses in one span of seven.
_MOST_SPANS = 4
# Microseconds, kernels between two waits, and whether those are one graph.
_WORK = {"short kernels": (1000, 10, False), "200 ms kernels": (200_000, 1, False), "graphs": (1000, 20, True)}
_PAIRS, _ROUNDS = 3, 40


def _fill(bench: Bench, child: Child, allocator: str = "cuMemAlloc") -> Fill:
    filled = bench.ask(child, "fill", allocator, BEYOND)
    # Nothing touches managed memory here, so it is on no card, and NVML does not show it.
    unseen = filled["granted"] if allocator == "cuMemAllocManaged" else 0
    return Fill(**filled, used=bench.used(child) + unseen)


def _no_library(bench: Bench) -> Verdict:
    (child,) = bench.workers(None)
    return judging.unlimited(_fill(bench, child))


def _totals(bench: Bench) -> Verdict:
    (child,) = bench.workers(bench.share())
    return judging.reported(bench.ask(child, "totals"))


def _allocator(name: str, bench: Bench) -> Verdict:
    (child,) = bench.workers(bench.share())
    first = _fill(bench, child, name)
    bench.ask(child, "free")
    return judging.repeated(first, _fill(bench, child, name))


def _race(bench: Bench) -> Verdict:
    racers = bench.workers(*[bench.share()] * _RACERS)
    fills = bench.ask_all(racers, "fill", "cuMemAlloc", BEYOND // _RACERS, time.monotonic() + 0.1)
    granted = [fill["granted"] for fill in fills]
    held = judging.held(Fill(sum(granted), any(fill["refused"] for fill in fills), bench.used(*racers)))
    if held.outcome is Outcome.FAILED:
        return held
    freed, regained = max(granted), 0
    racers.pop(granted.index(freed)).kill()
    # From when it has gone: the driver can take seconds to tear a context down.
    killed_at = time.monotonic()
    while True:
        regained += bench.ask(racers[0], "fill", "cuMemAlloc", freed - regained)["granted"]
        if (seconds := time.monotonic() - killed_at) > judging.REUSE_SECONDS or regained >= freed:
            return judging.together(held, judging.reused(freed, regained, seconds, bench.used(*racers)))
        time.sleep(0.05)


def _framework(name: str, bench: Bench, **variables: str) -> Verdict:
    # Not as a file, which would put its folder on the module path.
    command = (bench.python, "-c", Path(frameworks.__file__).read_text(), name)
    child = bench.start(folder := bench.share(), command, **variables)
    try:
        version, before = bench.ask(child, "version"), bench.ask(child, "multiply")
    except Failed:
        child.kill()
        control = bench.start(None, command, **variables, XLA_PYTHON_CLIENT_PREALLOCATE="false")
        try:
            bench.ask(control, "multiply")
        except Failed as error:
            raise Skipped(f"it cannot use this card with no library either: {error}") from None
        raise
    if name == "TorchGraph":
        # A launch that waits at the gate during a capture would spoil it.
        bench.throttle({folder: 25}, strict=True)
        bench.pause(1)
        before &= bench.ask(child, "multiply")
    fill = Fill(**bench.ask(child, "fill", BEYOND), used=bench.used(child))
    totals = bench.ask(child, "totals")
    bench.ask(child, "free")
    memory = [judging.preallocated(fill, _JAX_FRACTION)] if name == "Jax" else [judging.held(fill)]
    memory += [judging.reported(totals)] if totals else []
    verdict = judging.together(judging.computed(before, bench.ask(child, "multiply")), *memory)
    return Verdict(verdict.outcome, f"{version}: {verdict.detail}")


def _compute(work: str, cores: tuple[int, ...], bench: Bench) -> Verdict:
    """One tenant is capped strictly. Several contend, as they do under the plugin's default."""
    folders = [bench.share() for _ in cores]
    alone, *tenants = children = bench.workers(None, *folders)
    # The controller finds its tenants in NVML, so this fails early where it could not.
    bench.used(*children)
    bench.ask_all(children, "prepare", *_WORK[work], bench.ask(alone, "calibrate"))
    start = time.monotonic() + 0.2
    rate_alone = bench.ask(alone, "work", start, start + _ALONE_SECONDS)
    bench.throttle(dict(zip(folders, cores, strict=True)), strict=len(cores) == 1)
    start = time.monotonic() + _SETTLING_SECONDS
    spans = []
    while True:
        spans.append(bench.ask_all(tenants, "work", start, start + _MEASURED_SECONDS))
        if bench.throttle_problem:
            raise Failed(f"NVML does not say which process uses the card: {bench.throttle_problem}")
        rates = map(mean, zip(*spans, strict=True))
        verdict = judging.shared(rate_alone, dict(zip(cores, rates, strict=True)))
        if verdict.outcome is Outcome.PASSED or len(spans) == _MOST_SPANS:
            return Verdict(verdict.outcome, f"{verdict.detail}, over {len(spans) * _MEASURED_SECONDS} s")
        start = time.monotonic()


def _overhead(bench: Bench) -> Verdict:
    children = bench.workers(*[None, bench.share()] * _PAIRS)
    # In turns, so that a busy moment hits both sides. Noise only adds time, so each child's best round counts.
    rounds = [[bench.ask(child, "costs") for child in children] for _ in range(_ROUNDS)]
    launch, allocation = (
        [min(costs[kind] for costs in of_child) for of_child in zip(*rounds, strict=True)]
        for kind in ("launch", "allocation")
    )
    waits = []
    for _ in range(_ROUNDS):
        began = time.monotonic()
        bench.card.process_lists()
        waits.append(time.monotonic() - began)
    verdict = judging.slowdown(launch[::2], launch[1::2])
    under, without, nvml = (f"{median(each) * 1e6:.0f} us" for each in (allocation[1::2], allocation[::2], waits))
    recorded = f"allocating and freeing takes {under} against {without}; NVML lists the processes in {nvml}"
    return Verdict(verdict.outcome, f"{verdict.detail}; {recorded}")


def _driver_limit(bench: Bench) -> Verdict:
    cgroup = bench.enter_context(limited_cgroup(bench.card, SHARE))
    child = bench.start(None)
    # It has not touched the driver yet.
    (cgroup / "cgroup.procs").write_text(str(child.pid))
    bench.ask(child, "open", bench.card.uuid)
    return judging.held(_fill(bench, child))


STEPS: dict[str, dict[str, Check]] = {
    "baseline": {"no library": _no_library},
    "allocators": {"reported totals": _totals, **{name: partial(_allocator, name) for name in ALLOCATORS}},
    "race": {"four processes, one killed": _race},
    "frameworks": {
        "PyTorch": partial(_framework, "Torch"),
        "PyTorch, expandable segments": partial(
            _framework, "Torch", PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True"
        ),
        "PyTorch, async backend": partial(_framework, "Torch", PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync"),
        "PyTorch, graph capture": partial(_framework, "TorchGraph"),
        "CuPy": partial(_framework, "Cupy"),
        "JAX": partial(_framework, "Jax"),
    },
    "compute": {
        f"{work}, {label}": partial(_compute, work, cores)
        for work in _WORK
        for label, cores in (("strict 25", (25,)), ("25 beside 75", (25, 75)))
    },
    "overhead": {"launches and allocations": _overhead},
    "cgroup": {"the driver's own limit": _driver_limit},
}
