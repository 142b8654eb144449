"""The result of one admission review, with its text cut to the API server's limits."""

import re
import textwrap
from dataclasses import dataclass, field

from gpuslice.core.errors import Finding, counted, printable
from gpuslice.core.rawjson import Json

MOST_PROBLEMS_SHOWN = 100
# Once a response's warnings, every webhook's together, pass 4096 characters, the API server cuts each to 256
# and drops those that are still over. Ours fit the first limit with room to spare, and survive the second.
LONGEST_WARNING = 256
WARNINGS_BUDGET = 3500
_LONGEST_FINDING = 1000
_CONTINUED = "... "
# What stands in backticks gets copied, and a short last sentence says what happens next. Each stays on one line.
_UNBROKEN = re.compile(r"`[^`]*`|(?<=\. )[^.]{1,60}$")


@dataclass(slots=True)
class Outcome:
    """The problems, warnings, preview and patch for one object. Any problem denies it."""

    problems: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    preview: list[str] = field(default_factory=list)
    patch: list[Json] = field(default_factory=list)

    def denial(self) -> str:
        lines = [printable(_shortened(str(problem))) for problem in self.problems[:MOST_PROBLEMS_SHOWN]]
        if len(lines) == 1:
            return lines[0]
        if hidden := len(self.problems) - len(lines):
            lines.append(f"and {hidden} more")
        return "\n  - ".join([f"{len(self.problems)} problems:", *lines])

    def warning_lines(self) -> list[str]:
        """The response's warnings, followed by the preview. Each has its own share of the size limit."""
        # The preview's last line says what it did not consider, so that one always stays.
        caveat = _within(self.preview[-1:], WARNINGS_BUDGET, "preview line")
        room = WARNINGS_BUDGET // (2 if self.warnings else 1) - sum(map(len, caveat))
        preview = _within(self.preview[:-1], room, "preview line") + caveat
        warnings = [f"gpuslice: {warning}" for warning in self.warnings]
        return _within(warnings, WARNINGS_BUDGET - sum(map(len, preview)), "warning") + preview


def _within(texts: list[str], budget: int, noun: str) -> list[str]:
    lines: list[str] = []
    for shown, text in enumerate(texts):
        pieces = _split(_shortened(printable(_shortened(text))))
        budget -= sum(map(len, pieces))
        if budget < 0:
            return [*lines, f"gpuslice: no room for {counted(len(texts) - shown, 'more ' + noun)}"]
        lines += pieces
    return lines


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_FINDING else text[: _LONGEST_FINDING - 3] + "..."


def _split(text: str) -> list[str]:
    if len(text) <= LONGEST_WARNING:
        return [text]
    # The text is printable, and has no NUL of its own.
    glued = _UNBROKEN.sub(lambda part: part[0].replace(" ", "\0"), text)
    pieces = textwrap.wrap(glued, LONGEST_WARNING, subsequent_indent=_CONTINUED, break_on_hyphens=False)
    return [piece.replace("\0", " ") for piece in pieces]
