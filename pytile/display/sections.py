"""The parts of the page: signature, launches, remarks, layouts and CUDA. Each is of bounded size."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape

from pytile import ir
from pytile.backends.specialisation import Specialisation
from pytile.core.layout import Layout
from pytile.display import explain, pictures, source
from pytile.display.style import STYLE
from pytile.irtools import printer, visit
from pytile.lower.context import Placement
from pytile.runtime import hostcode
from pytile.runtime.nvrtc import Resources

MAX_LAUNCHES, MAX_REMARKS, MAX_PICTURES = 12, 120, 12
_LONGEST_TEXT = 400
_TIED_COMMA = ",\N{NO-BREAK SPACE}"


def page(
    code: Specialisation,
    program: ir.Program,
    config: Mapping[str, object] | None,
    latency: float | None,
    notes: tuple[ir.Remark, ...] = (),
) -> str:
    """`program` is what `code` was lowered from. `config` and `latency` are the autotuner's; `notes` are remarks."""
    parts = [_head(code, program), "" if config is None else _tuning(config, latency)]
    parts += [*_launches(code, program), _remarks((*notes, *code.remarks)), _layouts(code), _source(code, program)]
    # The last two classes keep MathJax away from dollar signs.
    return f'<div class="pytile tex2jax_ignore mathjax_ignore"><style>{STYLE}</style>{"".join(parts)}</div>'


def _span(kind: str, text: object) -> str:
    """All text passes through here or `_prose`, and is escaped."""
    shown = str(text) if len(str(text)) <= _LONGEST_TEXT else f"{str(text)[:_LONGEST_TEXT]} ..."
    return f'<span class="{" ".join(f"pytile-{each}" for each in kind.split())}">{escape(shown)}</span>'


def _prose(text: str) -> str:
    pieces = re.split(r"`([^`]*)`", text[: 2 * _LONGEST_TEXT])
    return "".join(_span("mono", piece) if at % 2 else escape(piece) for at, piece in enumerate(pieces))


def _section(title: str, note: str, content: str, is_open: bool) -> str:
    return f"<details{' open' * is_open}><summary>{title} &nbsp;{note}</summary>{content}</details>"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _type(value: ir.Var | ir.Buffer) -> str:
    if isinstance(value, ir.Var):
        return _span("t", value.dtype)
    return _span("t", value.dtype) + _span("mono", f"[{_TIED_COMMA.join(map(printer.show, value.shape))}]")


def _head(code: Specialisation, program: ir.Program) -> str:
    def listed(values: Sequence[ir.Var | ir.Buffer]) -> str:
        return ", ".join(
            [f"{_span('mono', v.name)}:&nbsp;{_type(v)}" for v in values[:32]] + ["..."] * (len(values) > 32)
        )

    results = f" &rarr; {listed(program.results)}" if program.results else ""
    target = code.target.arch + (", 64-bit indices" if code.variant.wide else "")
    signature = f"<b>{escape(program.name[:_LONGEST_TEXT])}</b>({listed(program.params)}){results}"
    return f'<div class="pytile-head"><div class="pytile-mono">{signature}</div>{_span("dim", target)}</div>'


def _tuning(config: Mapping[str, object], latency: float | None) -> str:
    choices = ", ".join(f"{name}={value!r}" for name, value in config.items())
    time = "" if latency is None else f"{latency:.3g} ms"
    return f'<div class="pytile-part"><b>Tuned</b> &nbsp;{_span("mono", choices)} &nbsp;{_span("dim", time)}</div>'


def _launches(code: Specialisation, program: ir.Program) -> Iterator[str]:
    resources, missing = explain.resources(code)
    launches = explain.launches(code, program)
    for kernel, launch in launches[:MAX_LAUNCHES]:
        function, used = launch.function, resources.get(launch.function.name)
        figures = [
            ("grid", " × ".join(map(printer.show, kernel.grid)), False),
            ("threads", str(function.threads), False),
            ("shared memory", _bytes(function.shared_bytes), False),
            *(_costs(used) if used else [("registers", "unknown", False)]),
        ]
        cells = "".join(
            f"<div>{_span('dim', name)}<b>{_span('warning' if is_bad else 'figure', value)}</b></div>"
            for name, value, is_bad in figures
        )
        notes = [_span("warning", warning) for warning in used.warnings] if used else [_span("dim", missing)]
        title = f"{_span('mono', function.name)} &nbsp;{_span('dim', explain.place(launch.loc))}"
        yield f'<div class="pytile-part">{title}<div class="pytile-figures">{cells}</div>{"<br>".join(notes)}</div>'
    if len(launches) > MAX_LAUNCHES:
        yield f'<div class="pytile-part">{_more(len(launches) - MAX_LAUNCHES, "launches")}</div>'


def _more(count: int, things: str) -> str:
    return _span("dim", f"{count:,} more {things}; explain() lists them all")


def _bytes(count: int) -> str:
    return "none" if not count else f"{count} B" if count < 1024 else f"{count / 1024:.3g} KiB"


def _costs(used: Resources) -> Iterable[tuple[str, str, bool]]:
    yield "registers", str(used.registers), False
    yield "spills", _bytes(used.spill_store_bytes), used.spill_store_bytes > 0
    if used.stack_bytes:
        yield "stack", _bytes(used.stack_bytes), False


def _remarks(given: tuple[ir.Remark, ...]) -> str:
    fallbacks = sum(remark.fallback for remark in dict.fromkeys(given))
    kept = sorted(dict.fromkeys(given), key=lambda remark: not remark.fallback)
    rows = []
    for remarks in explain.by_line(kept[:MAX_REMARKS]):
        loc = remarks[0].loc
        texts = [_span("warning", "fallback: ") * remark.fallback + _prose(remark.text) for remark in remarks]
        lines = [f"<b>{_span('mono', loc.text.strip())}</b>"] if loc else []
        rows.append(f"{_span('dim mono', explain.place(loc))}<div>{'<br>'.join([*lines, *dict.fromkeys(texts)])}</div>")
    more = _more(len(kept) - MAX_REMARKS, "remarks") if len(kept) > MAX_REMARKS else ""
    note = _span("warning", _count(fallbacks, "fallback")) if fallbacks else _span("dim", "no fallbacks")
    content = f'<div class="pytile-rows">{"".join(rows)}</div>{more}'
    return _section("Remarks", note, content, is_open=fallbacks > 0) if rows else ""


def _layouts(code: Specialisation) -> str:
    alike: dict[object, list[Placement]] = {}
    for tile in (tile for placements in code.placements for tile in placements if tile.buffer.size):
        held = tile.buffer.scope == "fragment" or tile.buffer
        alike.setdefault((tile.layout, tile.start, held), []).append(tile)
    groups = sorted(alike.values(), key=lambda group: -group[0].buffer.size)
    drawn = sorted(groups[:MAX_PICTURES], key=lambda group: group[0].buffer.scope)
    tiles = [f"<div>{_caption(group)}{pictures.picture(group[0])}</div>" for group in drawn]
    if len(groups) > MAX_PICTURES:
        tiles.append(_more(len(groups) - MAX_PICTURES, "layouts of smaller tiles"))
    note = _span("dim", "which thread or bank holds each element; point at a cell for its slot or byte")
    return _section("Layouts", note, f'<div class="pytile-tiles">{"".join(tiles)}</div>', True) if tiles else ""


def _caption(tiles: list[Placement]) -> str:
    buffer, _, layout, start = tiles[0]
    named = dict.fromkeys(f"<b>{_span('mono', tile.buffer.name)}</b> {_type(tile.buffer)}" for tile in tiles[:8])
    if isinstance(layout, Layout):
        copies = f"; the first of the {layout.replicas} that hold each element" if layout.replicas > 1 else ""
        text = _span(
            "dim", f"Fragment, {layout.slot_count} to a thread. Numbers are threads{copies}. Colours are warps: "
        )
        text += pictures.warp_key(start, layout.thread_count)
    else:
        text = _span("dim", f"Shared, at byte {start:,}, {layout or 'dense'}. Numbers are banks.")
    return f'<span class="pytile-mono">{", ".join(named)}</span><br>{text}'


def _source(code: Specialisation, program: ir.Program) -> str:
    bodies = [program.body, *(function.body for function in hostcode.functions(code.program))]
    html, lines = source.listing(code.source, (stmt.loc for body in bodies for stmt in visit.walk(body) if stmt.loc))
    return _section("CUDA", _span("dim", _count(lines, "line")), html, is_open=False)
