"""An export's contents as JSON's lists and dicts, and back. docs/export.md states the format.

The data is spelt out here, field by field, so that the IR may change while old exports keep opening. It has host code
alone: a function comes back with no body, and a signature with one call that names what the kernels touch.
Reading makes numbers, dtypes and operators from it, and never code: no text of a manifest reaches `PySource`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from pytile import ir
from pytile import target as targets
from pytile.aot import intervals
from pytile.aot.contents import Code, Contents, Width
from pytile.aot.intervals import Intervals, Limit, Step
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.core.operators import OPERATORS
from pytile.core.options import Variant
from pytile.core.primitives import Trait
from pytile.errors import InternalError, Loc
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.addresses import outside
from pytile.irtools.grids import SM_COUNT
from pytile.irtools.proofs import Widened
from pytile.runtime import hostcode
from pytile.runtime.arrays import NUMPY
from pytile.runtime.binding import Call, Signature

Document = dict[str, Any]
_EXACT = 2**53  # past this, tools that read JSON's numbers as doubles would change them
_ARITIES = {"cast": 1, "reinterpret": 1, "select": 3}


def encode(contents: Contents) -> Document:
    first = contents.widths[0].program
    return {
        "name": first.name,
        "returns": contents.returns,
        "cuda": contents.cuda,
        "declined": dict(contents.declined),
        "signatures": [_Writer().width(width) for width in contents.widths],
    }


def decode(document: Document) -> Contents:
    """Raises the errors of Python's own containers and conversions for a document that `encode` did not make."""
    widths = [_Reader(each["nodes"]).width(str(document["name"]), each) for each in document["signatures"]]
    if len(widths) > 1 and (usual := widths[0].program.proof):
        same = dict(zip(*((*each.program.params, *each.program.sizes) for each in widths), strict=True))
        usual = usual._replace(arguments=tuple(same[var] for var in usual.arguments))
        widths[1] = widths[1]._replace(program=replace(widths[1].program, usual=usual))
    declined = {kind: str(why) for kind, why in document["declined"].items()}
    return Contents(str(document["returns"]), int(document["cuda"]), widths, declined)


def _number(value: Any) -> Any:
    if isinstance(value, float):
        return value.hex()
    return str(value) if isinstance(value, int) and abs(value) >= _EXACT else value


def _place(loc: Loc | None) -> list[Any] | None:
    return [loc.file, loc.line, loc.text, loc.column, loc.end_column] if loc else None


def _loc(place: Sequence[Any] | None) -> Loc | None:
    return Loc(str(place[0]), int(place[1]), str(place[2]), int(place[3]), int(place[4])) if place else None


def _dtype(name: str) -> DType:
    if (dtype := dtypes.lookup(str(name))) is None:
        raise ValueError(f"there is no dtype {name!r}")
    return dtype


def _mode(reads: bool, writes: bool) -> str:
    return "read" if not writes else "update" if reads else "write"


class _Writer:
    """Expressions and buffers go into one table, each after its operands, and are known by their positions."""

    def __init__(self) -> None:
        self._nodes: list[list[Any]] = []
        self._positions: dict[Expr | Buffer, int] = {}

    def width(self, width: Width) -> Document:
        program, signature = width.program, Signature(width.program, width.wide)
        no_call, away = Call({}, {}, NUMPY, None, {}), outside(program)
        read = [size for size in program.sizes if size not in program.params]
        return {
            "index_bits": 64 if width.wide else 32,
            "parameters": self.all(program.params),
            "sizes": self.all(program.sizes),
            "used_sizes": self.all(size for size in read if signature.source_if_used(size, no_call)),
            "pointers": [each.name for each in program.params if type(each) is Var and each.name in program.pointers],
            "allocations": [[self.node(each.buffer), each.zeroed, _place(each.loc)] for each in signature.allocations],
            "results": self.all(program.results),
            "accesses": self._accesses(program),
            "other_memory": away.first and _mode(bool(away.update), bool(away.write)),
            "ranges": width.intervals and self._intervals(width.intervals),
            "variants": [self._code(code) for code in width.codes],
            "nodes": self._nodes,
        }

    def all(self, nodes: Iterable[Expr | Buffer]) -> list[int]:
        return [self.node(each) for each in nodes]

    def node(self, node: Expr | Buffer) -> int:
        if node not in self._positions:
            self._nodes.append(self._spelt(node))
            self._positions[node] = len(self._nodes) - 1
        return self._positions[node]

    def _spelt(self, node: Expr | Buffer) -> list[Any]:
        match node:
            case Var():
                return ["sm_count"] if node is SM_COUNT else ["var", str(node.dtype), node.name]
            case ir.Const():
                return ["const", str(node.dtype), _number(float(node.value) if node.dtype.is_float else node.value)]
            case ir.Op():
                return ["op", str(node.dtype), node.name, self.all(node.args), node.exact]
            case ir.Load():
                return ["load", self.node(node.buffer)]
            case Buffer(scope="local"):
                return ["cell", str(node.dtype), node.name]
            case Buffer(scope="global"):
                geometry = self.all(node.shape), self.all(node.strides), node.base and self.node(node.base)
                return ["tensor", str(node.dtype), node.name, *geometry]
        raise InternalError(f"{type(node).__name__} cannot be in host code")

    def _accesses(self, program: ir.Program) -> list[list[Any]]:
        found: dict[tuple[Buffer, DType], tuple[bool, bool]] = {}
        tensors = set(program.tensors)
        for access in visit.accesses(program.body):
            if access.buffer.storage in tensors:
                reads, writes = found.get(key := (access.buffer.storage, access.buffer.dtype), (False, False))
                found[key] = reads or access.reads, writes or access.writes
        return [[self.node(tensor), str(dtype), _mode(*how)] for (tensor, dtype), how in found.items()]

    def _intervals(self, found: Intervals) -> Document:
        return {
            "arguments": self.all(found.arguments),
            "steps": [[rule, list(map(int, at)), *map(_number, constants)] for rule, at, constants in found.steps],
            "limits": [[int(step), *map(_number, bounds), _place(loc)] for step, bounds, loc in found.limits],
        }

    def _code(self, code: Code) -> Document:
        functions = hostcode.functions(code.program)
        return {
            "arch": code.target.arch,
            "unaligned": sorted(code.variant.unaligned),
            "odd_rows": sorted(code.variant.odd_rows),
            "aliased": code.variant.aliased,
            "cubin": code.cubin,
            "functions": [self._function(each) for each in functions],
            "host": self._body(code.program.body, functions),
        }

    def _function(self, function: ir.Function) -> Document:
        def report(stmt: ir.Print | ir.Assert) -> list[Any]:
            if isinstance(stmt, ir.Assert):
                return ["assert", stmt.message, len(stmt.place), _place(stmt.loc)]
            return ["print", *(part if isinstance(part, str) else [str(part.dtype)] for part in stmt.parts)]

        return {
            "name": function.name,
            "threads": function.threads,
            "shared_bytes": function.shared_bytes,
            "cluster": list(function.cluster_dims),
            "cooperative": function.cooperative,
            "dependent": bool(visit.calls(function.body, Trait.GRID_WAIT)),
            "reports": [report(each) for each in function.print_buffer.entries] if function.print_buffer else [],
        }

    def _body(self, body: Body, functions: list[ir.Function]) -> list[list[Any]]:
        return [self._statement(stmt, functions) for stmt in body]

    def _statement(self, stmt: Stmt, functions: list[ir.Function]) -> list[Any]:
        inside = [self._body(body, functions) for body in visit.bodies(stmt)]
        match stmt:
            case ir.Let():
                return ["let", self.node(stmt.var), self.node(stmt.value), _place(stmt.loc)]
            case ir.Call(result=Var() as var, args=(ir.Address() as first,)):
                return ["address", self.node(var), self.node(first.buffer.storage)]
            case ir.Allocate():
                return ["allocate", self.node(stmt.buffer)]
            case ir.Store():
                return ["store", self.node(stmt.buffer), self.node(stmt.value), _place(stmt.loc)]
            case ir.If():
                return ["if", self.node(stmt.condition), *inside, _place(stmt.loc)]
            case ir.For():
                return ["for", *self.all((stmt.var, stmt.start, stmt.stop, stmt.step)), *inside]
            case ir.Loop() | ir.Break() | ir.Continue():
                return [type(stmt).__name__.lower(), *inside]
            case ir.Assert():
                kind = "assume" if stmt.assumed else "assert"
                return [kind, self.node(stmt.condition), stmt.message, _place(stmt.loc)]
            case ir.Print():
                return ["print", *(part if isinstance(part, str) else self.node(part) for part in stmt.parts)]
            case ir.Launch():
                arguments = [self._argument(*each) for each in stmt.arguments]
                return ["launch", functions.index(stmt.function), self.all(stmt.grid), arguments, _place(stmt.loc)]
        raise InternalError(f"{type(stmt).__name__} cannot be host code", stmt.loc)

    def _argument(self, parameter: object, value: Expr | Buffer) -> Any:
        if isinstance(parameter, ir.TensorMap):
            return [self.node(value), list(parameter.box), parameter.swizzle]
        return self.node(value.storage if isinstance(value, Buffer) else value)


class _Reader:
    def __init__(self, nodes: Sequence[Sequence[Any]]) -> None:
        self._nodes: list[Any] = []
        for node in nodes:
            self._nodes.append(self._node(node))

    def width(self, name: str, given: Document) -> Width:
        found = given["ranges"] and self._intervals(given["ranges"])
        allocations = {
            self._nodes[at]: ir.Allocate(self._nodes[at], bool(zeroed), loc=_loc(place))
            for at, zeroed, place in given["allocations"]
        }
        work = ir.Call("extern", (*self._accesses(given), *self.all(given["used_sizes"])))
        program = Widened(
            name,
            self.all(given["parameters"]),
            self.all(given["sizes"]),
            (*allocations.values(), work),
            self.all(given["results"]),
            pointers=frozenset(map(str, given["pointers"])),
            proof=found and found.proof(),
        )
        wide = {32: False, 64: True}[given["index_bits"]]
        return Width(wide, program, found, [self._code(each, program, wide, allocations) for each in given["variants"]])

    def all(self, positions: Iterable[int]) -> tuple[Any, ...]:
        return tuple(self._nodes[at] for at in positions)

    def _node(self, node: Sequence[Any]) -> Expr | Buffer:
        match node:
            case ("sm_count",):
                return SM_COUNT
            case "var", dtype, str(name):
                return Var(name, _dtype(dtype))
            case "const", spelt, value:
                dtype = _dtype(spelt)
                return ir.Const((float.fromhex if dtype.is_float else int if dtype.is_integer else bool)(value), dtype)
            case "op", dtype, str(name), args, exact if len(args) == (_ARITIES.get(name) or OPERATORS[name].arity):
                return ir.Op(name, self.all(args), _dtype(dtype), bool(exact))
            case "load", cell:
                return ir.Load(self._nodes[cell], ())
            case "cell", dtype, str(name):
                return Buffer(name, _dtype(dtype), (), "local")
            case "tensor", dtype, str(name), shape, strides, base:
                storage = None if base is None else self._nodes[base]
                return Buffer(name, _dtype(dtype), self.all(shape), "global", self.all(strides), storage)
        raise ValueError(f"there is no node like {node}")

    def _accesses(self, given: Document) -> list[ir.Address]:
        found = []
        for at, name, mode in given["accesses"]:
            tensor, dtype = self._nodes[at], _dtype(name)
            view = tensor if dtype is tensor.dtype else replace(tensor, dtype=dtype, base=tensor)
            found.append(ir.Address(view, (ir.ZERO,) * len(view.shape), mode))
        if mode := given["other_memory"]:
            memory = Buffer("memory", dtypes.uint8, (ir.UNBOUNDED,), "global", (ir.ZERO,), alignment=1)
            found.append(ir.Address(memory, (ir.const(0, dtypes.int64),), mode))
        return found

    def _intervals(self, given: Document) -> Intervals:
        steps = [Step(rule, tuple(map(int, operands)), tuple(rest)) for rule, operands, *rest in given["steps"]]
        if unknown := {step.rule for step in steps} - {"argument", *intervals.RULES}:
            raise ValueError(f"there is no rule {unknown.pop()!r}")
        limits = [Limit(int(step), (int(low), int(high)), _loc(place)) for step, low, high, place in given["limits"]]
        return Intervals(self.all(given["arguments"]), steps, limits)

    def _code(self, given: Document, program: Widened, wide: bool, allocations: dict[Buffer, ir.Allocate]) -> Code:
        unaligned, odd_rows = (frozenset(map(int, given[key])) for key in ("unaligned", "odd_rows"))
        variant = Variant(unaligned, bool(given["aliased"]), wide, odd_rows=odd_rows)
        self._functions, self._allocations = [self._function(each) for each in given["functions"]], allocations
        lowered = replace(program, body=self._body(given["host"]))
        return Code(targets.TARGETS[given["arch"]], variant, lowered, str(given["cubin"]))

    def _function(self, given: Document) -> ir.Function:
        def report(kind: str, *fields: Any) -> ir.Print | ir.Assert:
            if kind == "assert":
                return ir.Assert(ir.FALSE, str(fields[0]), (ir.ZERO,) * int(fields[1]), loc=_loc(fields[2]))
            return ir.Print(tuple(part if isinstance(part, str) else Var("", _dtype(*part)) for part in fields))

        reports, (x, y, z) = tuple(report(*each) for each in given["reports"]), map(int, given["cluster"])
        return ir.Function(
            name=str(given["name"]),
            threads=int(given["threads"]),
            thread=Var("thread"),
            blocks=(),
            shared_bytes=int(given["shared_bytes"]),
            body=(ir.Call(Trait.GRID_WAIT.value),) if given["dependent"] else (),
            restrict=frozenset(),
            cluster=x * y * z,
            cluster_yz=(y, z),
            print_buffer=ir.PrintBuffer(Var("print_buffer", dtypes.uint64), reports, False) if reports else None,
            cooperative=bool(given["cooperative"]),
        )

    def _body(self, body: Iterable[Sequence[Any]]) -> Body:
        return tuple(map(self._statement, body))

    def _statement(self, stmt: Sequence[Any]) -> Stmt:
        nodes = self._nodes
        match stmt:
            case "let", var, value, place:
                return ir.Let(nodes[var], nodes[value], loc=_loc(place))
            case "address", var, tensor:
                return ir.Call("address_of", (ir.Address(nodes[tensor], ()),), nodes[var])
            case "allocate", buffer:
                return self._allocations.get(nodes[buffer]) or ir.Allocate(nodes[buffer])
            case "store", cell, value, place:
                return ir.Store(nodes[cell], (), nodes[value], loc=_loc(place))
            case "if", condition, then, otherwise, place:
                return ir.If(nodes[condition], self._body(then), self._body(otherwise), loc=_loc(place))
            case "for", var, start, stop, step, body:
                return ir.For(nodes[var], nodes[start], nodes[stop], nodes[step], self._body(body))
            case "loop", body:
                return ir.Loop(self._body(body))
            case ("break",):
                return ir.Break()
            case ("continue",):
                return ir.Continue()
            case "assert" | "assume" as kind, condition, str(message), place:
                return ir.Assert(nodes[condition], message, assumed=kind == "assume", loc=_loc(place))
            case "print", *parts:
                return ir.Print(tuple(part if isinstance(part, str) else nodes[part] for part in parts))
            case "launch", function, grid, arguments, place:
                given = tuple(map(self._argument, arguments))
                return ir.Launch(self._functions[function], self.all(grid), given, loc=_loc(place))
        raise ValueError(f"there is no statement like {stmt}")

    def _argument(self, given: Any) -> ir.Argument:
        if isinstance(given, int):
            value = self._nodes[given]
            return ir.Argument(value if isinstance(value, Buffer) else Var("", value.dtype), value)
        at, box, swizzle = given
        return ir.Argument(ir.TensorMap(self._nodes[at], tuple(map(int, box)), int(swizzle)), self._nodes[at])
