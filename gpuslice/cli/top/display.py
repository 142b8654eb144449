"""Prints the reports of `gpuslice top` as tables that fit 80 columns."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from rich.text import Text

from gpuslice.cli.inspection.terminal import Page, Piece, duration, styled
from gpuslice.cli.top.reports import total
from gpuslice.core.errors import counted
from gpuslice.core.rawjson import Json

_BAR_WIDTHS = {"memoryMiB": 10, "cores": 5}
_UNITS = {"memoryMiB": "MiB", "cores": "cores"}
# A pod that pauses for less is not worth calling idle.
_LEAST_IDLE_SECONDS = 60


class _Row(NamedTuple):
    name: str
    report: Json
    # The whole length of the bars, by resource, where that is more than the grant.
    sizes: dict[str, int | None]
    cells: list[str]
    # Each has a lead and a text.
    remarks: list[tuple[Piece, str]]


def show_cards(page: Page, cards: list[Json], *, limited: bool) -> None:
    def row(card: Json) -> _Row:
        name = f"{card['node']}/{card['uuid'].rpartition('/')[2][:12] if card['index'] is None else card['index']}"
        # What others hold is not known to a limited view, so it cannot draw any of the card as free.
        sizes = {} if limited else {"memoryMiB": card["sizeMiB"], "cores": 100}
        troubles = [
            word
            for word, applies in (
                ("unhealthy", card["healthy"] is False),
                ("cordoned", card["cordoned"]),
                ("not offered", card["sizeMiB"] is None and not limited),
            )
            if applies
        ]
        remarks: list[tuple[Piece, str]] = [(styled(f"{each}: ", "red"), "see `gpuslice status`") for each in troubles]
        return _Row(name, card, sizes, [_figure(card["sizeMiB"]), str(len(card["shares"]))], remarks)

    _show(page, "card", ["SIZE", "PODS"], cards, row)


def show_pods(page: Page, pods: list[Json], *, with_namespace: bool) -> None:
    def row(pod: Json) -> _Row:
        name = f"{pod['namespace']}/{pod['name']}" if with_namespace else pod["name"]
        idle = pod["idleSeconds"]
        idle_for = "?" if idle is None else duration(idle) if idle >= _LEAST_IDLE_SECONDS else "-"
        cells = [_figure(pod["peakMemoryMiB"]), idle_for] if measured else []
        return _Row(name, pod, {}, cells, list(_pod_remarks(pod, brief=with_namespace and len(pods) > 1)))

    measured = any(pod["observedSeconds"] is not None for pod in pods)
    _show(page, "pod", ["PEAK MiB", "IDLE"] if measured else [], pods, row)


def _pod_remarks(pod: Json, *, brief: bool) -> Iterator[tuple[Piece, str]]:
    if pod["problem"]:
        yield styled("unreadable: ", "red"), pod["problem"]
    if pod["terminating"]:
        yield styled("terminating: ", "dim"), "it keeps its share until it has gone"
    elif pod["starting"]:
        yield styled("not running yet: ", "dim"), "it holds its share meanwhile"
    for over in pod["overShare"] or ():
        use = f"{over['container']} uses {over['used']} {_UNITS[over['resource']]} of {over['granted']}"
        yield styled("over its share: ", "red" if over["resource"] == "memoryMiB" else "yellow"), use
    for suggestion in pod["suggestions"]:
        changes = [f"{name}: {amount}" if amount else f"no {name}" for name, amount in suggestion["limits"].items()]
        if changes:
            advice = "; ".join(filter(None, (", ".join(changes), suggestion["remark"])))
            yield styled(f"suggested for {suggestion['container']}: ", "cyan"), advice
        elif pod["overShare"] or not (brief or pod["starting"]):
            yield styled(f"no suggestion for {suggestion['container']}: ", "dim"), suggestion["remark"]


def show_namespaces(page: Page, namespaces: list[Json]) -> None:
    def row(namespace: Json) -> _Row:
        quotas = namespace["quotas"] or []
        whole = [quota for quota in quotas if not quota["scoped"]]
        sizes = {r: min((quota["hard"] for quota in whole if quota["resource"] == r), default=None) for r in _UNITS}
        cells = [str(namespace["pods"]), str(namespace["waiting"])]
        return _Row(namespace["name"], namespace, sizes, cells, [*map(_quota_remark, quotas)])

    _show(page, "namespace", ["PODS", "WAITING"], namespaces, row)


def _quota_remark(quota: Json) -> tuple[Piece, str]:
    lead, hard, charged = f"quota {quota['name']}: ", quota["hard"], quota["charged"]
    if quota["problem"]:
        return styled(lead, "red"), f"{quota['key']} allows nothing until it can be read: {quota['problem']}"
    over = charged > hard
    amounts = f"{charged} of {hard} {_UNITS[quota['resource']]} charged to {quota['key']}"
    remarks = [amounts, *(["by the pods in its scope"] * quota["scoped"]), *(["over the quota"] * over)]
    return styled(lead, "red" if over else "dim"), ", ".join(remarks)


def _show(page: Page, noun: str, headings: list[str], reports: list[Json], row_of: Callable[[Json], _Row]) -> None:
    rows, totals = [*map(row_of, reports)], total(reports)
    # A namespace with no pods uses nothing, measured or not.
    measured = any(each["memoryMiB"]["usedAtLeast"] is not None for each in reports if each.get("pods") != 0)
    table: list[list[Piece]] = [[styled(each, "bold") for each in ("MEMORY MiB", "CORES", *headings)]]
    columns = [_column(page, rows, resource, measured) for resource in _UNITS]
    table += ([*bars, *row.cells] for row, *bars in zip(rows, *columns, strict=True))
    leads: list[Piece] = [styled(noun.upper(), "bold"), *(row.name for row in rows)]
    for lines, remarks in zip(
        page.named(leads, page.aligned(table)), [[], *(row.remarks for row in rows)], strict=True
    ):
        for line in lines:
            page.line(line)
        for lead, text in remarks:
            page.paragraph(text, Text.assemble("  ", lead))

    page.line()
    used, held, free = page.shades
    legend = f"{held} granted  {free} free"
    if measured:
        legend = f"{used} used  {legend}  Figures: used/granted, ? unknown, + at least"
    page.line(styled(legend, "dim"))
    sums = (_sum(totals[resource], unit, measured) for resource, unit in _UNITS.items())
    page.paragraph(f"{counted(len(rows), noun)}: {'; '.join(sums)}.")


def _column(page: Page, rows: list[_Row], resource: str, measured: bool) -> list[Text]:
    """Each row's bar and figures for one resource."""
    amounts = [row.report[resource] for row in rows]
    used = [f"{_used(amount)}/" if measured else "" for amount in amounts]
    held = [_figure(amount["granted"]) for amount in amounts]
    used_width, held_width = max(map(len, used)), max(map(len, held))
    # Grants alone can only be drawn against each other.
    largest = 0 if measured else max(amount["granted"] or 0 for amount in amounts)
    cells = []
    for row, amount, left, right in zip(rows, amounts, used, held, strict=True):
        width, size = _BAR_WIDTHS[resource], row.sizes.get(resource)
        bar = page.use_bar(amount["usedAtLeast"] or 0, amount["granted"] or 0, size or 0, width)
        if size is None and not measured:
            bar = page.use_bar(0, amount["granted"] or 0, largest, width, free=False)
        elif size is None and amount["usedAtLeast"] is None:
            bar = Text(" " * width)
        figures = left.rjust(used_width) + (right.ljust if measured else right.rjust)(held_width)
        cells.append(Text.assemble(bar, " ", figures))
    return cells


def _used(amount: Json) -> str:
    if amount["used"] is not None:
        return str(amount["used"])
    return f"{amount['usedAtLeast']}+" if amount["usedAtLeast"] else "?"


def _sum(amount: Json, unit: str, measured: bool) -> str:
    held = f"{amount['granted']} {unit} granted"
    if not measured:
        return held
    if amount["used"] is not None:
        return f"{held}, {amount['used']} used"
    return f"{held}, at least {amount['usedAtLeast']} used" if amount["usedAtLeast"] else f"{held}, use unknown"


def _figure(number: int | None) -> str:
    return "?" if number is None else str(number)
