"""Prints the report of `gpuslice plan` as text."""

from collections import Counter
from collections.abc import Sequence

from rich.text import Text

from gpuslice.cli.inspection.terminal import Page, styled
from gpuslice.core.errors import counted, listed
from gpuslice.core.rawjson import Json

_MOST_ROWS = 10


def show(report: Json, has_manifests: bool) -> None:
    page, before = Page(), report["before"]
    page.paragraph(_verdict(report, has_manifests))
    for added in report["added"]:
        sizes = Counter(card["memoryMiB"] for card in added["cards"])
        cards = " and ".join(f"{counted(count, 'card')} of {mib} MiB" for mib, count in sizes.items())
        page.paragraph(f"{added['name']}, {counted(added['count'], 'node')} with {cards}. {added['basis']}.", "Added: ")

    page.heading("Manifests", when=report["workloads"])
    _show_rows(page, _workload_rows(report["workloads"], before["workloads"] if before else None), None)
    if drain := report["drain"]:
        _show_drain(page, drain, before["drain"] if before else None)
    _show_waiting(page, report, goes_first=has_manifests or bool(drain))

    is_after = has_manifests or drain or any(pod["node"] for pod in report["waiting"])
    page.heading("Free room after that" if is_after else "Free room", when=True)
    for line, was in zip(_free(report["free"]), _free((before or report)["free"]), strict=True):
        page.paragraph(line[0] + (f" (before: {was[1]})" if was[1] != line[1] else ""), "  ")

    notes = report["notes"] + [f"Not considered: {', '.join(report['notConsidered'])}."] * any(report["notConsidered"])
    if notes:
        page.line()
    for note in notes:
        page.paragraph(note)


def _verdict(report: Json, has_manifests: bool) -> str:
    workloads, drain, said = report["workloads"], report["drain"], []
    if drain:
        said.append(f"{listed(drain['nodes'], 3)} {'can' if drain['possible'] else 'cannot'} be drained")
    if misfits := sum(not each["fits"] for each in workloads):
        of_all = f"{misfits} of {len(workloads)} workloads {'does' if misfits == 1 else 'do'} not"
        said.append(f"{of_all if len(workloads) > 1 else workloads[0]['object'] + ' does not'} fit")
    elif has_manifests:
        said.append("the manifests fit" if workloads else "no manifest asks for a share")
    lines = []
    if said:
        answer = "Yes" if report["fitsNow"] else "Not yet" if report["fits"] else "No"
        lines.append(f"{answer}: {', and '.join(said)}.")
    else:
        unplaced = sum(not pod["node"] for pod in report["waiting"])
        free, verb = report["free"]["freeMiB"], "would be" if report["added"] else "is"
        lines.append(f"{free} MiB {verb} free, with {counted(unplaced, 'pod')} waiting.")
    for each in report["growth"]:
        nodes = "at least " * each["atLeast"] + counted(each["nodes"], "node")
        whose = f", {each['forWaiting']} for pods that already wait" if each["forWaiting"] and said else ""
        lines.append(f"Pool {each['pool']} would grow by {nodes}{whose}.")
    if report["growth"] and not report["fitsNow"]:
        lines.append("That is enough." if report["fits"] else "That is not enough.")
    return " ".join(lines)


def _workload_rows(workloads: list[Json], before: list[Json] | None) -> list[tuple[Text, str]]:
    rows = []
    earlier = {(each["file"], each["namespace"], each["object"]): each for each in before or ()}
    several_homes = len({each["namespace"] for each in workloads}) > 1
    for each in workloads:
        title = each["object"] + f" in {each['namespace']}" * several_homes
        style = "green" if each["fits"] else "red"
        for word, findings in (("denied", each["denials"]), ("would not start", each["obstacles"])):
            for found in findings:
                where = ": ".join(filter(None, (f"{each['file']}:{found['line']}", found["path"])))
                rows.append((styled(title, style), f"{word}: {where}: {found['message']}"))
        was = earlier.get((each["file"], each["namespace"], each["object"]))
        for position, template in enumerate(each["templates"]):
            text = _count(template)
            if was and (old := "".join(map(_count, was["templates"][position : position + 1])) or "denied") != text:
                text += f" (before: {old})"
            text += f"; {template['running']} placed already" * bool(template["running"])
            text += f"; new on {listed(list(template['nodes']), 3)}" * bool(template["nodes"])
            text += f"; {'the next: ' * bool(template['fitting'])}{template['reason']}" * bool(template["reason"])
            name = f"{title} {template['path']}" if len(each["templates"]) > 1 else title
            rows.append(
                (styled(name, style), "update: " * each["update"] + "apart from that, " * any(each["obstacles"]) + text)
            )
    return rows


def _count(template: Json) -> str:
    fitting, wanted, more = template["fitting"], template["wanted"], template["more"]
    text = f"{fitting} of {counted(wanted, 'pod')} {'fits' if fitting == 1 or wanted == 1 else 'fit'}"
    if not more:
        return text
    text = f"{text}, and" if wanted else "it asks for no pod, and"
    number = "at least " * more["atLeast"] + str(more["pods"])
    size = template["gangSize"]
    gangs = f", or {counted(more['pods'] // size, 'gang')} of {size}," if size and more["pods"] >= size else ""
    return f"{text} {number} more{gangs} would{' within quota' * more['byQuota']}"


def _show_drain(page: Page, drain: Json, before: Json | None) -> None:
    homeless = [pod for pod in drain["pods"] if not pod["node"]]
    page.heading(f"Drain of {listed(drain['nodes'], 3)}", when=True)
    text = f"{len(homeless)} of {counted(len(drain['pods']), 'GPU pod')} with a controller would be left without a card"
    was = sum(not pod["node"] for pod in before["pods"]) if before else len(homeless)
    text += f" (before: {was})" * (was != len(homeless))
    page.paragraph(text if drain["pods"] else "No pod with a share would need another card", "  ")
    _show_rows(page, [_pod_row(pod, "would move to", "no card: ") for pod in _unplaced_first(drain["pods"])])
    if drain["fitsInBestOrder"]:
        fix = f" `gpuslice defrag --node {drain['nodes'][0]}` moves them so." * drain["defragHelps"]
        page.paragraph(f"All would have a card in the best arrangement, which a drain does not promise.{fix}", "  ")
    for heading, blocks, style in (("What holds it up", True, "red"), ("Also to know", False, "yellow")):
        rows = [(styled(each["subject"], style), each["reason"]) for each in drain["holds"] if each["blocks"] == blocks]
        page.heading(heading, when=rows)
        _show_rows(page, rows)


def _show_waiting(page: Page, report: Json, goes_first: bool) -> None:
    waiting, before = report["waiting"], report["before"]
    page.heading("Already waiting" + ", so these go first" * goes_first, when=waiting)
    if waiting and before:
        now, was = (sum(bool(pod["node"]) for pod in each["waiting"]) for each in (report, before))
        page.paragraph(f"{now} of {counted(len(waiting), 'pod')} would run (before: {was})", "  ")
    placed_first = sorted(waiting, key=lambda pod: not pod["node"])
    _show_rows(page, [_pod_row(pod, "would run on", "") for pod in placed_first])


def _unplaced_first(pods: list[Json]) -> list[Json]:
    return sorted(pods, key=lambda pod: bool(pod["node"]))


def _pod_row(pod: Json, placed: str, unplaced: str) -> tuple[Text, str]:
    text = f"{placed} {pod['node']}" if pod["node"] else unplaced + (pod["reason"] or "has no place")
    return styled(f"{pod['namespace']}/{pod['name']}", ""), text


def _show_rows(page: Page, rows: Sequence[tuple[Text, str]], most: int | None = _MOST_ROWS) -> None:
    shown = rows[:most]
    for lead, (_, text) in zip(page.aligned([[name] for name, _ in shown]), shown, strict=True):
        page.paragraph(text, Text("  ") + lead)
    if len(rows) > len(shown):
        page.line(f"  and {len(rows) - len(shown)} more; -o json lists them all")


def _free(free: Json) -> list[tuple[str, str]]:
    """Each line, and the figure in it to compare."""
    share, idle = free["largestShare"], free["mostIdleCards"]
    cards = f"{counted(free['cards'], 'card')} of {counted(free['nodes'], 'node')}"
    largest = [f"{share['memoryMiB']} MiB of one card on {share['node']}"] * bool(share["node"])
    largest += [f"{counted(idle['cards'], 'whole card')} on {idle['node']}"] * bool(idle["node"])
    figure = (
        f"{share['memoryMiB']} MiB, or {counted(idle['cards'], 'whole card')}"
        if idle["node"]
        else f"{share['memoryMiB']} MiB"
    )
    return [
        (
            f"{free['freeMiB']} of {free['memoryMiB']} MiB on {cards}, {free['idleCards']} idle",
            f"{free['freeMiB']} MiB",
        ),
        (f"The largest pod that fits: {', or '.join(largest) or 'none'}", figure),
    ]
