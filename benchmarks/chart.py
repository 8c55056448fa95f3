"""Draw docs/performance.svg from the tables of docs/performance.md. No GPU is needed.

Given what a run of the benchmark printed, first put its tables into that page.
"""

from __future__ import annotations

import argparse
import hashlib
import io
import re
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import tables

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")
LEVEL = 0.02  # two speeds this close are level

# Each has a contrast of at least 3 to 1 with both white and black.
_INK, _AHEAD, _LEVEL, _BEHIND = "#7b848e", "#2f81f7", "#7b848e", "#d4690f"
_WIDTH, _LINE, _GAP, _SWEEP_HEIGHT = 9.0, 0.17, 0.62, 2.6  # inches
_REACH = 0.5, 2.0  # of the ratios' axis; a longer bar is cut short
Rows = list[list[str]]


class Figures(NamedTuple):
    """All that the chart shows."""

    panels: dict[str, dict[str, float]]  # our speed over the peer's, by heading and row
    sweep: dict[str, list[tuple[float, float]]]  # torch.compile's fraction of a copy and ours, by operation

    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:16]


def _number(cell: str) -> float | None:
    match = re.fullmatch(r"(?:under )?(\d+(?:\.\d+)?)", cell)
    return float(match[1]) if match else None


def _against_the_best(rows: Rows, ours: int, peers: slice) -> dict[str, float]:
    """From a table of speeds, ours over that of each row's fastest peer."""
    ratios = {}
    for row in rows[1:]:
        speeds = {peer: speed for peer, cell in zip(rows[0][peers], row[peers]) if (speed := _number(cell))}
        if speeds and (own := _number(row[ours])):
            best = max(speeds, key=speeds.__getitem__)
            ratios[f"{row[0]} / {best.split(',')[0]}"] = own / speeds[best]
    return ratios


def _ratios(rows: Rows) -> dict[str, float]:
    """From a table that states them."""
    column = next(at for at, name in enumerate(rows[0]) if name.startswith("Ratio"))
    return {
        row[0] + (f" / {row[1]}" if rows[0][1] == "Peer" else ""): ratio
        for row in rows[1:]
        if (ratio := _number(row[column])) and row[0] != tables.MEAN
    }


def figures(page: str) -> Figures:
    found = tables.read(page)
    panels = {
        "Whole arrays, against the fastest peer": _against_the_best(found["Whole arrays"], 1, slice(2, None)),
        "Plain kernels, from the same source": _against_the_best(found["Plain kernels"], 2, slice(3, None)),
        "pytile.fuse": _against_the_best(found["`pytile.fuse`"], 1, slice(4, 5)),
        "GEMM and attention on Hopper": _ratios(found["GEMM and attention on Hopper"]),
        "Linear layers, in bfloat16": _ratios(found["Linear layers, in bfloat16"]),
        "GEMM and attention without wgmma, which cuBLAS still uses": _ratios(found["GEMM and attention without wgmma"]),
        "Backward passes, against torch": _ratios(found["Backward passes"]),
        "The examples, against TileLang": _ratios(found["The examples, in microseconds"]),
    }
    sweep: dict[str, list[tuple[float, float]]] = {}
    for header, *rows in found.values():
        for operation, cell in (pair for row in rows for pair in zip(header, row)):
            if (pair := re.fullmatch(r"(.+) \((.+)\)", cell)) and all(speeds := [*map(_number, pair.groups())]):
                sweep.setdefault(operation, []).append((speeds[1], speeds[0]))
    return Figures({heading: ratios for heading, ratios in panels.items() if ratios}, sweep)


def _colour(ratio: float) -> str:
    return _LEVEL if round(abs(round(ratio, 2) - 1), 2) < LEVEL else _AHEAD if ratio > 1 else _BEHIND


def _draw_bars(axes: Any, heading: str, ratios: dict[str, float]) -> None:
    axes.set_axis_off()
    axes.set(xscale="log", xlim=_REACH, ylim=(len(ratios) - 0.5, -0.5))
    axes.axvline(1, color=_INK, linewidth=0.6)
    axes.text(-1.2, -1.1, heading, weight="bold", size=10, transform=axes.get_yaxis_transform())
    for line, (name, ratio) in enumerate(ratios.items()):
        end, colour = min(max(ratio, _REACH[0]), _REACH[1]), _colour(ratio)
        if line % 2 == 0:
            axes.axhspan(line - 0.5, line + 0.5, -1.22, 1.13, facecolor=_INK, alpha=0.08, clip_on=False)
        axes.barh(line, end - 1, left=1, height=0.7, color=colour)
        axes.text(-1.2, line, name.replace("`", ""), va="center", transform=axes.get_yaxis_transform())
        text = f"{ratio:.2f}" if ratio <= end else f"over {end:.0f}"
        x, side = (end * 1.015, "left") if ratio >= 1 else (end / 1.015, "right")
        axes.text(x, line, text, va="center", ha=side, color=colour)


def _draw_points(axes: Any, operation: str, points: list[tuple[float, float]]) -> None:
    top = max(1.1, *(speed + 0.05 for point in points for speed in point))
    axes.set(xlim=(0, top), ylim=(0, top), xticks=(0, 0.5, 1), yticks=(0, 0.5, 1), xlabel="torch.compile")
    axes.set_title(operation.replace("`", ""), size=8.5)
    axes.axline((0, 0), slope=1, color=_INK, linewidth=0.6)
    for colour in (_LEVEL, _AHEAD, _BEHIND):
        if chosen := [point for point in points if _colour(point[1] / point[0]) == colour]:
            axes.plot(*zip(*chosen), "o", markersize=2.5, color=colour, clip_on=False)


def draw(shown: Figures) -> str:
    import matplotlib
    from matplotlib.figure import Figure

    style = dict.fromkeys(["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], _INK)
    style |= {"font.size": 8.5, "axes.spines.top": False, "axes.spines.right": False, "axes.linewidth": 0.6}
    style |= {"font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"], "svg.fonttype": "none", "svg.hashsalt": ""}
    with matplotlib.rc_context(matplotlib.rcParamsDefault | style):
        height = 0.5 + sum(_GAP / 2 + _LINE * (len(rows) + 1) for rows in shown.panels.values())
        height += _SWEEP_HEIGHT * bool(shown.sweep)
        figure = Figure((_WIDTH, height))
        title = "pytile's speed as a multiple of its peer's: blue is ahead, grey is level, orange is behind"
        figure.text(0.012, 1 - 0.25 / height, title, size=11, weight="bold")
        top = height - 0.35
        for heading, ratios in shown.panels.items():
            top -= _GAP / 2 + _LINE * (len(ratios) + 1)
            _draw_bars(figure.add_axes((0.52, top / height, 0.42, _LINE * len(ratios) / height)), heading, ratios)
        if shown.sweep:
            heading = "Awkward sizes, as fractions of a device copy: a point for each cell"
            figure.text(0.012, (top - 0.45) / height, heading, size=10, weight="bold")
            grid = {"left": 0.06, "right": 0.99, "bottom": 0.5 / height, "top": 1.9 / height, "wspace": 0.25}
            row = figure.subplots(1, len(shown.sweep), gridspec_kw=grid, squeeze=False)[0]
            row[0].set_ylabel("pytile")
            for axes, (operation, points) in zip(row, shown.sweep.items()):
                _draw_points(axes, operation, points)
        metadata = {"Title": title, "Identifier": shown.digest(), "Date": None, "Creator": None}
        figure.savefig(svg := io.StringIO(), format="svg", transparent=True, metadata=metadata)
    return _compact(svg.getvalue())


def _compact(svg: str) -> str:
    """Without indents, names that nothing uses, or digits beyond a hundredth of a point."""
    svg = re.sub(r'<g id="[^"]*">', "<g>", re.sub(r" *\n *", "\n", svg))
    return re.sub(r"(\d\.\d\d)\d{3,}", r"\1", svg)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, help="a file that holds what `python -m benchmarks` printed")
    output, page = parser.parse_args().output, PAGE.read_text("utf-8")
    try:
        page = tables.replaced(page, output.read_text("utf-8")) if output else page
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    chart = draw(figures(page))
    PAGE.write_text(page, "utf-8")
    CHART.write_text(chart, "utf-8")


if __name__ == "__main__":
    main()
