"""Chooses the card, runs the steps, and reports."""

import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pynvml

from gpuslice.cli.limit.cards import Card, open_cards
from gpuslice.cli.limit.selftest.bench import WORKER, Bench, Failed, Skipped
from gpuslice.cli.limit.selftest.judging import BEYOND, SHARE, Outcome, Verdict, exit_status, mib
from gpuslice.cli.limit.selftest.steps import STEPS, Check
from gpuslice.core.errors import GpusliceError, printable, quoted
from gpuslice.core.quantity import MIB
from gpuslice.limiter import build

# With room for a context.
_NEEDED = BEYOND + 1024 * MIB
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def run_self_test(wanted_card: str | None, steps: Sequence[str], python: str | None, report: Path | None) -> int:
    """Returns the exit status."""
    if unknown := [step for step in steps if step not in STEPS]:
        raise GpusliceError(f"--step: there is no step {quoted(unknown[0])}; choose from {', '.join(STEPS)}")
    if python is not None and not shutil.which(python):
        raise GpusliceError(f"--python: cannot run {quoted(python)}; give the path of a Python interpreter")
    with ExitStack() as stack:
        cards, problem = stack.enter_context(open_cards())
        if not cards:
            raise GpusliceError(
                f"the self-test needs an NVIDIA GPU, and found none ({problem}); see if nvidia-smi does"
            )
        try:
            card = _choose(cards, wanted_card)
            machine = _describe(card)
        except pynvml.NVMLError as error:
            raise GpusliceError(f"NVML cannot describe the card: {error}; choose another with --card") from None
        library = build.library()
        checks: list[dict[str, Any]] = []
        if report:
            # Now, so that a bad path does not cost a whole run, and last, so that an interrupted run leaves one.
            _write(report, machine, checks)
            stack.callback(_write, report, machine, checks)
        for number in _ENDING:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, _interrupt)
        _introduce(machine)
        for step in (step for step in STEPS if step in steps or not steps):
            for name, check in STEPS[step].items():
                checks.append(
                    {"step": step, "check": name, **_run(check, Bench(card, library, python or sys.executable))}
                )
                print(printable("{outcome:<8}{step:<11}{check}: {detail}".format(**checks[-1])), flush=True)
    outcomes = [check["outcome"] for check in checks]
    print(", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in Outcome))
    if Outcome.FAILED in outcomes and not report:
        print("For the children's output and NVML's samples, run it again with --report FILE.")
    return exit_status(outcomes)


def _run(check: Check, bench: Bench) -> dict[str, Any]:
    began = time.monotonic()
    try:
        with bench:
            verdict = check(bench)
    except Skipped as reason:
        verdict = Verdict(Outcome.SKIPPED, str(reason))
    except Exception as error:  # whatever a real driver does to one check, the others still run
        known = isinstance(error, Failed | GpusliceError)
        verdict = Verdict(Outcome.FAILED, str(error) if known else f"{type(error).__name__}: {error}")
    return {
        "outcome": verdict.outcome,
        "detail": " ".join(verdict.detail.split())[:600],
        "seconds": round(time.monotonic() - began, 1),
        "children": bench.children,
        "samples": bench.samples,
    }


def _choose(cards: Sequence[Card], wanted: str | None) -> Card:
    if wanted is not None:
        if not (candidates := [card for card in cards if wanted in (str(card.index), card.uuid)]):
            known = ", ".join(f"{card.index} ({card.uuid})" for card in cards)
            raise GpusliceError(f"--card: there is no card {quoted(wanted)}; this machine has {known}")
        cards = candidates
    if not (cards := [card for card in cards if not _is_mig(card)]):
        raise GpusliceError("the self-test needs a whole card, and MIG is on; choose one without it")
    # CUDA_VISIBLE_DEVICES may say which cards are ours to use, and only CUDA can read its indexes.
    visible = _cuda_cards({"CUDA_VISIBLE_DEVICES": cards[0].uuid} if wanted else {})
    if not (cards := [card for card in cards if card.uuid in visible]):
        # Beside a MIG instance, CUDA may list no whole card until one is named.
        fix = "choose another with --card" if wanted else "name one with --card, which overrides CUDA_VISIBLE_DEVICES"
        raise GpusliceError(f"CUDA does not list {'that card' if wanted else 'a whole card that NVML does'}; {fix}")
    card = max(cards, key=lambda each: each.memory().free)
    if (free := card.memory().free) < _NEEDED:
        raise GpusliceError(
            f"card {card.index} has {mib(free)} free, and the self-test needs {mib(_NEEDED)}; "
            "stop what uses it, or choose another with --card"
        )
    return card


def _is_mig(card: Card) -> bool:
    with suppress(pynvml.NVMLError):
        return bool(pynvml.nvmlDeviceGetMigMode(card.handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    return False


def _cuda_cards(variables: dict[str, str]) -> list[str]:
    asked = subprocess.run(WORKER, input='["cards"]\n', capture_output=True, text=True, env=os.environ | variables)
    ended = {"error": f"its process ended with status {asked.returncode} {asked.stderr[-300:]}".strip()}
    reply: dict[str, Any] = ended if asked.returncode else json.loads(asked.stdout.splitlines()[-1])
    if (error := reply.get("error") or reply.get("absent")) and "CUDA_ERROR_NO_DEVICE" not in error:
        raise GpusliceError(f"NVML lists a card, but CUDA cannot start: {error}")
    return list(reply.get("value", ()))


def _describe(card: Card) -> dict[str, Any]:
    return {
        "gpuslice": version("gpuslice"),
        "platform": platform.platform(),
        "driver": pynvml.nvmlSystemGetDriverVersion(),
        "card": card.uuid,
        "model": pynvml.nvmlDeviceGetName(card.handle),
        "totalBytes": card.memory().total,
        "shareBytes": SHARE,
        "otherPids": sorted(card.processes()),
    }


def _introduce(machine: dict[str, Any]) -> None:
    print("Testing {model} ({card}), driver {driver}, with a share of ".format(**machine) + mib(SHARE), flush=True)
    if machine["otherPids"]:
        print("Other processes have this card open. If they are busy, `compute` and `overhead` may fail for that.")


def _write(report: Path, machine: dict[str, Any], checks: list[dict[str, Any]]) -> None:
    try:
        report.write_text(json.dumps({**machine, "checks": checks}) + "\n")
    except OSError as error:
        raise GpusliceError(f"--report: cannot write {quoted(report)}: {error.strerror}") from None


def _interrupt(number: int, _: object) -> None:
    # A second Ctrl-C must not cut the clean-up short.
    for each in _ENDING:
        signal.signal(each, signal.SIG_IGN)
    sys.exit(128 + number)
