"""`gpuslice check`: runs the admission checks on files, for CI."""

import json
import sys
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import typer

from gpuslice.cli.manifest_files import Manifest, read_manifests
from gpuslice.cli.options import SettingsFile, load_settings
from gpuslice.core.cluster_view import ClusterView
from gpuslice.core.documents import DocumentError
from gpuslice.core.errors import Finding, counted, printable
from gpuslice.core.settings.install import Settings
from webhook.offline import Skipped, check_manifest, offline_context


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


@dataclass(frozen=True)
class _Remark:
    # `error` is for input that could not be read.
    severity: Literal["denied", "warning", "error"]
    file: str
    line: int | None
    message: str
    object: str | None = None
    path: str | None = None

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}:{self.line}"
        return printable(": ".join(filter(None, (place, self.severity, self.object, self.path, self.message))))


@dataclass
class _Report:
    checked: int = 0
    denied: int = 0
    skipped: int = 0
    findings: list[_Remark] = field(default_factory=list)

    def count(self, severity: str) -> int:
        return sum(remark.severity == severity for remark in self.findings)


def check(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Files, folders, or - for standard input.")],
    config: SettingsFile = None,
    output: Annotated[Format, typer.Option("--output", "-o", help="How to print the result.")] = Format.TEXT,
    namespace: Annotated[str, typer.Option("--namespace", "-n", help="For objects that name none.")] = "default",
    offered: Annotated[
        list[str] | None, typer.Option(metavar="RESOURCE", help="One that your nodes advertise, so it is no typo.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 on a warning too.")] = False,
) -> None:
    """Check manifests with no cluster. Exits with 1 on a denial, and 2 on input that it cannot read."""
    settings, inputs = load_settings(config), list(read_manifests(files, fragments=True))
    manifests = (found.value for found in inputs if not isinstance(found, DocumentError))
    context = offline_context(settings, offered or (), manifests, namespace, _view_of_pools(settings))
    report = _Report()
    for found in inputs:
        if isinstance(found, DocumentError):
            report.findings.append(_Remark("error", found.source, found.line, found.cause))
            continue
        outcome = check_manifest(found.value, context, namespace) or Skipped()
        if isinstance(outcome, Skipped):
            # Only an object has a title.
            report.skipped += bool(found.title)
        else:
            report.checked += 1
        report.denied += bool(outcome.problems)
        report.findings += [_remark("denied", found, problem) for problem in outcome.problems]
        report.findings += [_remark("warning", found, warning) for warning in outcome.warnings]

    text = json.dumps(asdict(report), indent=2) if output is Format.JSON else _as_text(report)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    if report.count("error"):
        raise typer.Exit(2)
    if report.denied or (strict and report.findings):
        raise typer.Exit(1)


def _view_of_pools(settings: Settings) -> ClusterView | None:
    if not settings.pools:
        return None
    # Imported late, because the allocator brings numpy and most checks need neither.
    from allocator.backends.registry import ConfiguredLedger
    from allocator.query.view import LedgerView
    from allocator.scheduling.placer import Placer

    ledger = ConfiguredLedger(settings)
    return LedgerView(ledger, Placer(ledger))


def _remark(severity: Literal["denied", "warning"], manifest: Manifest, finding: Finding) -> _Remark:
    line = manifest.line_of(finding.keys)
    return _Remark(severity, manifest.source, line, finding.message, manifest.title or None, finding.path)


def _as_text(report: _Report) -> str:
    summary = f"{counted(report.checked, 'object')} checked: {report.denied} denied"
    summary += f", {counted(report.count('warning'), 'warning')}"
    if report.skipped:
        summary += f"; {report.skipped} of other kinds skipped"
    if errors := report.count("error"):
        summary += f"; {counted(errors, 'input')} could not be read"
    return "\n".join([*map(str, report.findings), summary])
