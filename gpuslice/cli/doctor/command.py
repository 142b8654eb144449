"""`gpuslice doctor`: finds what is wrong with an install, and names the fix."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import typer

from gpuslice.cli.doctor.admission import check_admission
from gpuslice.cli.doctor.autoscaler import check_autoscaler
from gpuslice.cli.doctor.cluster_state import ClusterState
from gpuslice.cli.doctor.device_classes import check_device_classes
from gpuslice.cli.doctor.diagnosis import Diagnosis
from gpuslice.cli.doctor.enforcement import check_enforcement, what_nodes_enforce
from gpuslice.cli.doctor.idle import check_idle_labels
from gpuslice.cli.doctor.kueue import check_kueue
from gpuslice.cli.doctor.lost_cards import check_lost_cards
from gpuslice.cli.doctor.nodes import check_nodes
from gpuslice.cli.doctor.old_systems import check_old_systems
from gpuslice.cli.doctor.permissions import check_permissions
from gpuslice.cli.doctor.plugin import check_plugin
from gpuslice.cli.doctor.quotas import check_quotas
from gpuslice.cli.doctor.scheduler import check_scheduler
from gpuslice.cli.doctor.settings import check_settings
from gpuslice.cli.doctor.unreadable import check_unreadable
from gpuslice.cli.doctor.usage import check_usage
from gpuslice.cli.inspection.installs import find_install
from gpuslice.cli.inspection.invocation import Format, InstallNamespace, Output, Release, on_cluster
from gpuslice.cli.inspection.terminal import Page, print_json, styled
from gpuslice.cli.options import Context, Kubeconfig
from gpuslice.core.confinement import confined
from gpuslice.core.errors import GpusliceError, counted, listed
from gpuslice.core.names import Install
from gpuslice.core.rawjson import Json
from gpuslice.kube.client import Kube

# Causes come before what they cause: a missing permission keeps the scheduler down, which silences the webhook.
_CHECKS: dict[str, list[Callable[[ClusterState], AsyncIterator[Diagnosis]]]] = {
    "settings": [check_settings],
    "permissions": [check_permissions],
    "scheduler": [check_scheduler, check_device_classes],
    "webhook": [check_admission],
    "device plugin": [check_plugin, check_idle_labels, check_usage],
    "nodes and cards": [check_unreadable, check_nodes, check_lost_cards, check_enforcement],
    "quotas": [check_quotas],
    "other systems": [check_old_systems, check_kueue, check_autoscaler],
}
_MARKS = {"ok": "green", "warning": "yellow", "problem": "bold red", "skipped": "yellow"}
_FOR_TENANTS = (
    "doctor reads the whole cluster, so ask an operator to run it. "
    "`gpuslice status`, `gpuslice top` and `gpuslice explain POD` work within your own namespace"
)
# What each node enforces, by its name.
Enforced: TypeAlias = dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class Result:
    check: str
    diagnoses: list[Diagnosis]
    # Why the check did not finish.
    skipped: str


def doctor(
    namespace: InstallNamespace = None,
    release: Release = None,
    output: Output = Format.TEXT,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Find what is wrong with an install, and name the fix. It changes nothing.

    Exits with 1 after a problem, otherwise with 2 if a check could not run, otherwise with 0.
    """

    async def examine(kube: Kube) -> tuple[Install, list[Result], Enforced]:
        survey = await ClusterState.take(kube, await find_install(kube, release, namespace))
        results = await asyncio.gather(*(_run(check, survey) for check in _CHECKS))
        return survey.install, results, what_nodes_enforce(survey)

    install, results, enforced = on_cluster(kubeconfig, context, examine, _FOR_TENANTS)
    if output is Format.JSON:
        print_json({**_as_json(install, results), "enforces": enforced})
    else:
        _show(install, results, enforced)
    if any(not diagnosis.only_a_warning for result in results for diagnosis in result.diagnoses):
        raise typer.Exit(1)
    raise typer.Exit(2 if any(result.skipped for result in results) else 0)


async def _run(check: str, survey: ClusterState) -> Result:
    """Runs one check, and merges a diagnosis that repeats on several nodes into one."""
    nodes: dict[Diagnosis, list[str]] = {}
    skipped = ""
    try:
        with confined("an object that this check looks at"):
            for part in _CHECKS[check]:
                async for diagnosis in part(survey):
                    nodes.setdefault(replace(diagnosis, nodes=()), []).extend(diagnosis.nodes)
    except GpusliceError as error:
        skipped = str(error)
    return Result(check, [_on(diagnosis, sorted(set(names))) for diagnosis, names in nodes.items()], skipped)


def _on(diagnosis: Diagnosis, nodes: list[str]) -> Diagnosis:
    fix = diagnosis.fix.replace(" NODE ", f" {' '.join(nodes)} ") if 0 < len(nodes) <= 3 else diagnosis.fix
    return replace(diagnosis, nodes=tuple(nodes), fix=fix)


def _severity(diagnosis: Diagnosis) -> str:
    return "warning" if diagnosis.only_a_warning else "problem"


def _as_json(install: Install, results: list[Result]) -> Json:
    findings = [
        {
            "check": r.check,
            "code": d.code,
            "severity": _severity(d),
            "problem": d.problem,
            "fix": d.fix,
            "nodes": d.nodes,
        }
        for r in results
        for d in r.diagnoses
    ]
    skipped = [{"check": result.check, "reason": result.skipped} for result in results if result.skipped]
    return {"release": install.name, "namespace": install.namespace, "findings": findings, "skipped": skipped}


def _show(install: Install, results: list[Result], enforced: Enforced) -> None:
    page = Page()
    indent = " " * 9

    def mark(word: str, *title: str) -> None:
        page.line(styled(word.ljust(len(indent)), _MARKS[word]), *title)

    for result in results:
        for diagnosis in result.diagnoses:
            where = f" on {listed(diagnosis.nodes)}" if diagnosis.nodes else ""
            mark(_severity(diagnosis), f"{result.check}: {diagnosis.code}{where}")
            page.paragraph(diagnosis.problem, indent)
            page.paragraph(diagnosis.fix, styled(f"{indent}Fix: ", "bold"))
        if result.skipped:
            mark("skipped", result.check)
            page.paragraph(result.skipped, indent)
        elif not result.diagnoses:
            mark("ok", result.check)

    severities = [_severity(diagnosis) for result in results for diagnosis in result.diagnoses]
    severities += ["skipped check" for result in results if result.skipped]
    counts = [
        counted(severities.count(kind), kind) for kind in ("problem", "warning", "skipped check") if kind in severities
    ]
    page.line()
    for kinds in sorted(set(enforced.values())):
        page.paragraph(
            f"Enforced on {listed([node for node in enforced if enforced[node] == kinds])}: {', '.join(kinds)}."
        )
    page.line(f"Release {install.name} in {install.namespace}: {', '.join(counts) or 'nothing is wrong'}.")
