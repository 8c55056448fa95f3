"""A table of results: the jobs that fill it, and its Markdown, which is also how docs/performance.md holds it."""

from __future__ import annotations

import functools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

Job = Callable[[], object]  # gives one value, or a list of them
MEAN = "geometric mean"
_TABLE = re.compile(r"^\*\*(.+)\*\*\n\n((?:\|.*\n)+)", re.MULTILINE)


class Peer(functools.partial):
    """A job that times only a peer. Its failure is a result, and no fault of the run."""


class Table(NamedTuple):
    """Making one runs nothing, and needs no GPU."""

    title: str
    columns: Sequence[str]
    rows: dict[str, Sequence[Job]]  # by the text of the first cell
    cold: Job | None = None  # if it times compilers: the warm-up that alone is run ahead of it
    paired: bool = False  # a cell holds two values: ours, and the peer's in brackets
    mean: bool = False  # it ends with the geometric mean of the last column

    def lines(self, results: Iterable[tuple[str, Sequence[object]]]) -> Iterator[str]:
        """The Markdown, a line at a time as each row's label and values arrive."""
        yield f"\n**{self.title}**\n"
        yield self._line(self.columns)
        yield "|---" * len(self.columns) + "|"
        lasts = []
        for label, values in results:
            cells = [_text(value) for value in values]
            if self.paired:
                cells = [f"{ours} ({theirs})" for ours, theirs in zip(cells[::2], cells[1::2], strict=True)]
            lasts.append(values[-1])
            yield self._line([label, *cells])
        if self.mean:
            mean = statistics.geometric_mean(lasts) if all(isinstance(last, float) for last in lasts) else None
            yield self._line([MEAN, *[""] * (len(self.columns) - 2), _text(mean)])

    def _line(self, cells: Sequence[str]) -> str:
        padded = [*cells, *[""] * (len(self.columns) - len(cells))]
        return "|" + "".join(f" {cell} |" if cell else " |" for cell in padded)


def _text(value: object) -> str:
    if isinstance(value, float):
        return "under 0.01" if value < 0.005 else f"{value:.2f}"
    return "" if value is None else str(value)


def label(shape: Sequence[int], dtype: object = None) -> str:
    """A shape as the tables write it, and then a dtype if one is given."""
    sizes = [f"2^{size.bit_length() - 1}" if size >= 1 << 20 and size.bit_count() == 1 else str(size) for size in shape]
    return " x ".join(sizes) + (f" {dtype}".replace("torch.", "") if dtype else "")


def read(text: str) -> dict[str, list[list[str]]]:
    """The cells of each table in some Markdown, by its title. The first row names the columns."""
    return {
        title: [[cell.strip() for cell in line.split("|")[1:-1]] for line in body.splitlines() if line[1] != "-"]
        for title, body in _TABLE.findall(text)
    }


def replaced(page: str, output: str) -> str:
    """A page with the tables that a run printed in place of its own. A table that was cut short is refused."""
    kept = re.findall(r"^(?:\|.*\||\*\*.+\*\*)$", output, re.MULTILINE)  # its errors may lie among the rows
    output = "".join(line + ("\n" if line[0] == "|" else "\n\n") for line in kept)
    old, new = read(page), read(output)
    for title, rows in new.items():
        if title not in old:
            raise ValueError(f"the page has no table **{title}**")
        if missing := {row[0] for row in old[title]} - {row[0] for row in rows}:
            raise ValueError(f"the run's **{title}** lacks the row {min(missing)}")
    printed = {match[1]: match[0] for match in _TABLE.finditer(output)}
    return _TABLE.sub(lambda match: printed.get(match[1], match[0]), page)
