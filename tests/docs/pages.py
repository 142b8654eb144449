"""Reads the README and the manual as Markdown."""

import re
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from gpuslice.sandbox.nodes import Node, simulated_cards

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
# Every example fits on these.
NODES = ["gpu-1=2x81920", Node("gpu-2", simulated_cards("gpu-2", [22500], "NVIDIA L4"))]


def elements(page, *types):
    tree = SyntaxTreeNode(MarkdownIt().enable("table").parse(page.read_text()))
    return [node for node in tree.walk() if node.type in types]


def anchor_of(heading):
    """The anchor that GitHub gives a heading."""
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def table_rows(page, first_heading):
    """The rows of every table whose first column has this heading, each as heading -> the cell's Markdown."""
    for table in elements(page, "table"):
        headings, *rows = ([cell[0].content for cell in row] for row in table.walk() if row.type == "tr")
        if headings[0] == first_heading:
            yield from (dict(zip(headings, row, strict=True)) for row in rows)


def blocks(page, language):
    """The text of each code block in this language."""
    return [block.content for block in elements(page, "fence") if block.info == language]
