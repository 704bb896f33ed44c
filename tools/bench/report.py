"""The results as JSON, as Markdown tables and as a chart."""

import os
import platform
import re
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from .results import Figure, Section

FORMAT_VERSION = 1
CHARTED_UNITS = OF_HOST, OF_LOOPBACK = "of host", "of loopback"
LABEL_WIDTH, BAR_WIDTH, PANEL_WIDTH, ROW_HEIGHT = 250, 170, 230, 24
WEFT_COLOUR, PEER_COLOUR = "#0b6bcb", "#9aa4b1"


def machine() -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": os.cpu_count(),
        "kernel": platform.release(),
        "loadAverage": round(os.getloadavg()[0], 2),
    }


def to_json(sections: Sequence[Section], host: dict[str, Any]) -> dict[str, Any]:
    figures = [
        {
            "section": section.key,
            "name": figure.name,
            "unit": figure.unit,
            "median": figure.value,
            "quartiles": figure.quartiles,
            "atLeast": figure.at_least,
            "atMost": figure.at_most,
            "met": figure.met,
            "samples": figure.samples,
        }
        for section in sections
        for figure in section.figures
    ]
    return {"version": FORMAT_VERSION, "machine": host, "figures": figures}


def _number(value: float) -> str:
    if abs(value) >= 100 or isinstance(value, int):
        return f"{value:,.0f}"
    return f"{value:.{1 if abs(value) >= 10 else 2 if abs(value) >= 0.1 else 3}f}"


def _cells(figure: Figure) -> list[str]:
    spread = " to ".join(map(_number, figure.quartiles)) if len(figure.samples) > 1 else ""
    target = ""
    if figure.met is not None:
        bound = figure.at_most if figure.at_least is None else figure.at_least
        sign = "<=" if figure.at_least is None else ">="
        target = f"{sign} {bound:.3g}: {'met' if figure.met else 'MISSED'}"
    return [figure.name, f"{_number(figure.value)} {figure.unit}".strip(), spread, target]


def to_markdown(section: Section) -> str:
    rows = [["", "Median", "Quartiles", "Target"], *map(_cells, section.figures)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = [" | ".join(map(str.ljust, row, widths)) for row in rows]
    return f"### {section.title}\n\n" + "".join(f"| {line} |\n" for line in lines)


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def _bar(x: float, y: float, figure: Figure) -> list[str]:
    colour = WEFT_COLOUR if figure.name.startswith("Weft") else PEER_COLOUR
    low, high = (x + BAR_WIDTH * quartile for quartile in figure.quartiles)
    return [
        f'<rect x="{x}" y="{y - 13}" width="{BAR_WIDTH}" height="17" fill="#eef1f4"/>',
        f'<rect x="{x}" y="{y - 13}" width="{BAR_WIDTH * figure.value:.1f}" height="17"'
        f' fill="{colour}"/>',
        f'<path d="M{low:.1f} {y - 4.5}H{high:.1f}" stroke="#1f2328"/>',
        _text(max(x + BAR_WIDTH, high) + 5, y, f"{figure.value:.2f}"),
    ]


def to_svg(sections: Sequence[Section]) -> str | None:
    """A panel for each section that has ratios to the host network, if any has."""
    panels = {
        section.title.partition(",")[0]: figures
        for section in sections
        if (figures := [figure for figure in section.figures if figure.unit in CHARTED_UNITS])
    }
    if not panels:
        return None
    names = list(dict.fromkeys(figure.name for figures in panels.values() for figure in figures))
    rows = {name: 78 + ROW_HEIGHT * index for index, name in enumerate(names)}
    caption = "Work per CPU-second, as a share of the host network's (on one node, of loopback's)"
    parts = [_text(12, 24, caption, 'font-size="15" font-weight="bold"')]
    parts += [_text(LABEL_WIDTH - 10, y, name, 'text-anchor="end"') for name, y in rows.items()]
    for index, (title, figures) in enumerate(panels.items()):
        x = LABEL_WIDTH + PANEL_WIDTH * index
        parts.append(_text(x, 54, title, 'font-weight="bold"'))
        parts += [part for figure in figures for part in _bar(x, rows[figure.name], figure)]
    width, height = max(LABEL_WIDTH + PANEL_WIDTH * len(panels), 700), max(rows.values()) + 20
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
            ' font-family="sans-serif" font-size="13" fill="#1f2328">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )
