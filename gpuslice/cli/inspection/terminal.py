"""Prints text, tables and JSON. Text from the cluster is never read as markup or as a terminal command."""

import json
import re
import textwrap
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import TypeAlias

from rich.console import Console
from rich.text import Text

from gpuslice.core.errors import printable

Piece: TypeAlias = str | Text
_WIDEST_PROSE = 120


def styled(text: str, style: str) -> Text:
    return Text(printable(text), style)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


class Page:
    def __init__(self) -> None:
        self._console = Console(soft_wrap=True)

    def line(self, *pieces: Piece) -> None:
        line = Text.assemble(*map(self._text, pieces))
        line.rstrip()
        self._console.print(line)

    def paragraph(self, text: str, lead: Piece = "") -> None:
        """Prints `text` after `lead`, wrapped on a terminal. In a pipe it stays one line, for grep."""
        lead, lines = self._text(lead), [printable(text)]
        if self._console.is_terminal:
            width = max(30, min(self._console.width, _WIDEST_PROSE) - lead.cell_len)
            # A command stays on one line, to be copied. No NUL is left in printable text.
            glued = re.sub(r"`[^`]*`", lambda command: command[0].replace(" ", "\0"), lines[0])
            wrapped = textwrap.wrap(glued, width, break_long_words=False, break_on_hyphens=False)
            lines = [line.replace("\0", " ") for line in wrapped] or [""]
        for position, line in enumerate(lines):
            self.line(" " * lead.cell_len if position else lead, line)

    def heading(self, text: str, *, when: object) -> None:
        if when:
            self.line()
            self.line(styled(text, "bold"))

    def table(self, rows: Iterable[Sequence[Piece]], indent: str = "") -> None:
        for line in self.aligned(rows):
            self.line(indent, line)

    def aligned(self, rows: Iterable[Sequence[Piece]]) -> list[Text]:
        cells = [[self._text(cell) for cell in row] for row in rows]
        widths = [max(cell.cell_len for cell in column) for column in zip(*cells, strict=True)]
        for row in cells:
            for cell, width in zip(row, widths, strict=True):
                cell.pad_right(width + 2 - cell.cell_len)
        return [Text.assemble(*row) for row in cells]

    def named(self, names: Sequence[Piece], rows: Sequence[Text]) -> list[list[Text]]:
        """Each row's lines, with its name first. On a terminal, a name that would wrap its row has its own line."""
        leads = [self._text(name) for name in names]
        widths = [lead.cell_len + 2 for lead in leads]
        room = self._console.width - max(len(row.plain.rstrip()) for row in rows)
        width = max((w for w in widths if w <= room or not self._console.is_terminal), default=2)
        return [
            [lead + " " * (width - lead.cell_len) + row] if wide <= width else [lead, Text(" " * width) + row]
            for lead, wide, row in zip(leads, widths, rows, strict=True)
        ]

    def bar(self, used: int, total: int, style: str, width: int = 20) -> Text:
        """Draws a usage bar that is empty only when nothing is used, and full only when nothing is left."""
        filled, (full, _, empty) = _filled(used, total, width), self.shades
        return Text.assemble((full * filled, style), (empty * (width - filled), "dim"))

    def use_bar(self, used: int, granted: int, size: int, width: int, *, free: bool = True) -> Text:
        """Draws use over the grant, and that over `size`. Without `free`, what neither reaches is left blank."""
        total, (full, half, empty) = max(used, granted, size, 1), self.shades
        of_use, of_grant = _filled(used, total, width), _filled(granted, total, width)
        rest = (empty if free and size else " ") * (width - max(of_use, of_grant))
        colour = "yellow" if used > granted > 0 else "green"
        return Text.assemble((full * of_use, colour), (half * (of_grant - of_use), "cyan"), (rest, "dim"))

    @property
    def shades(self) -> tuple[str, str, str]:
        """The characters of bars, from full to empty. They differ without colour too."""
        return ("█", "▒", "░") if self._console.encoding.startswith("utf") else ("#", "=", ".")

    def _text(self, piece: Piece) -> Text:
        text = Text(printable(piece)) if isinstance(piece, str) else piece.copy()
        encoding = self._console.encoding
        text.plain = text.plain.encode(encoding, "replace").decode(encoding)
        return text


def _filled(used: int, total: int, width: int) -> int:
    return width if used >= total else min(width - 1, max(int(used > 0), round(width * used / total)))


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def seconds_since(timestamp: str) -> float:
    return (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds()


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{int(seconds // size)}{unit}"
    return f"{max(0, int(seconds))}s"
