"""Print, for one width of indices, the C function that checks a call, chooses its variant and runs its host code.

It takes the steps of `JITKernel._prepare_as`, in their order. The conditions and the messages are those of `checks`,
which is given `CTerm`s. What C adds is about the outputs and the scratch, which in Python no caller provides.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, cast

from pytile import ir
from pytile.aot.c_host import CHostPrinter, c_type, listed
from pytile.aot.c_text import CSource, CTerm, Shown, every, integer, spelt, string
from pytile.aot.contents import Code, Contents, Width
from pytile.aot.intervals import Intervals, Step
from pytile.core import dtypes
from pytile.ir import Buffer, Var
from pytile.irtools.arith import as_multiple, fits
from pytile.irtools.bits import in_elements
from pytile.lower.widening.readings import COPIES
from pytile.runtime import checks
from pytile.runtime.arrays import NUMPY
from pytile.runtime.binding import Call, NeedsWide, Signature
from pytile.runtime.terms import negated


def call_function(name: str, contents: Contents, width: Width, numbers: Mapping[ir.Function, int]) -> str:
    """It takes a `pt_call` and the scalar parameters."""
    call = _CCall(contents, width)
    scalars = [each for each in width.program.params if isinstance(each, Var)]
    parameters = [f"{c_type(var.dtype)} {call.take(var)}" for var in scalars]
    call.check_arguments()
    call.plan()
    call.place()
    call.run(numbers)
    return call.source.text(f"static int {name}({', '.join(['const pt_call *call', *parameters])})")


def optional_tensors(signature: Signature) -> list[Buffer]:
    """Those that may be NULL: the kernel does not use them, and can read its sizes from others."""
    used = [each for each in signature.inputs if each in signature.touched]
    known = {*signature.program.params, *(size for each in used for size in _supplied(each))}
    return [each for each in signature.inputs if each not in used and known.issuperset(_supplied(each))]


def _supplied(tensor: Buffer) -> set[Var]:
    return {var for expr in tensor.shape + tensor.strides for var in expr.variables}


class _CCall(Call):
    """A call as C sees it. Each tensor is a `pt_array`, in the variable that `variables` names."""

    def __init__(self, contents: Contents, width: Width) -> None:
        super().__init__({}, {}, NUMPY, None, {})
        self.contents, self.width, self.signature = contents, width, Signature(width.program, width.wide)
        self.source = CSource()
        self.printer = CHostPrinter(self.source)
        self.variables = {tensor: self.source.fresh(tensor.name) for tensor in width.program.tensors}
        self.positions = {tensor: at for at, tensor in enumerate(width.program.tensors)}
        self.allocated = [stmt.buffer for stmt in self.signature.allocations]
        self.outputs = [each for each in self.allocated if each in width.program.results]
        self.scratch = [each for each in self.allocated if each not in self.outputs]

    def evaluate(self, exprs: Sequence[ir.Expr]) -> tuple[Any, ...]:
        texts = self.printer.values(exprs)
        return tuple(CTerm(text) if ir.static(expr) is None else ir.static(expr) for expr, text in zip(exprs, texts))

    def take(self, param: Var) -> str:
        """The name of a scalar parameter."""
        name = self.source.fresh(param.name)
        is_narrowed = param.dtype.is_float and param.dtype.bits < 64
        value = self.source.constant("double", self.printer.rounded(name, param.dtype)) if is_narrowed else name
        self._define(param, value, param.name)
        return name

    def check_arguments(self) -> None:
        source, signature = self.source, self.signature
        optional = optional_tensors(signature)
        needed = [each for each in signature.inputs if each not in optional]
        for tensor in needed:
            self._describe(tensor)
        self._read_sizes()
        self._enforce(checks.of_declarations(signature, self))
        self._enforce(checks.of_memory(signature, self))
        given = self.arrays
        for tensor in optional:
            with source.block(f"if (call->tensors[{self.positions[tensor]}])"):
                self.arrays = {}
                self._describe(tensor)
                self._enforce(checks.of_declarations(signature, self))
            self.printer.names[tensor] = "0"
        self.arrays = given

    def plan(self) -> None:
        """Find the shapes of the outputs and the scratch. A call that only plans ends here."""
        source, width = self.source, self.width
        if width.intervals:
            self._prove(width.intervals)
        shapes = {tensor: source.fresh(f"{tensor.name} shape") for tensor in self.allocated}
        for tensor, name in shapes.items():
            source.line(f"int64_t {name}[{len(tensor.shape) or 1}] = {{0}};")
        if not width.wide:
            source.line("int overflow = 0;")
            source.line("(void)overflow;")
        for number, target in enumerate(self.contents.targets):
            with source.block(f"if (call->kernel->gpu.arch == {number} /* {target.arch} */)"):
                self.printer.plan(width.codes_for(target)[0].program, width.wide, shapes)
        extents = [tuple(CTerm(f"{name}[{at}]") for at in range(len(each.shape))) for each, name in shapes.items()]
        self._enforce(checks.of_allocations(self.signature, extents))
        for tensor, name in shapes.items():
            self._declare(tensor, f"pt_foresee(call, &pt_tensors[{self.positions[tensor]}], {name}")
        rooms = " + ".join(f"pt_room(&{self.variables[each]})" for each in self.scratch)
        self.needed = source.constant("int64_t", rooms or "0", "workspace bytes")
        with source.block("if (call->workspace_needed)"):
            for tensor in self.outputs:
                for axis in range(len(tensor.shape)):
                    source.line(f"call->shapes[{self.positions[tensor]}][{axis}] = {shapes[tensor]}[{axis}];")
            source.line(f"*call->workspace_needed = (size_t){self.needed};")
            source.line("return PYTILE_OK;")

    def place(self) -> None:
        source, variables = self.source, self.variables
        for tensor in self.outputs:
            source.line(
                f"PT_TRY(pt_place_output(call, call->tensors[{self.positions[tensor]}], &{variables[tensor]}));"
            )
        if self.scratch:
            source.line("int64_t workspace = 0;")
            source.line(f"PT_TRY(pt_find_workspace(call, {self.needed}, &workspace));")
        for tensor in self.scratch:
            source.line(f"pt_place_scratch(&workspace, &{variables[tensor]});")
        used = [each for each in self.signature.inputs if each in self.signature.touched]
        if self.allocated:
            every_one = [f"&{variables[each]}" for each in (*used, *self.outputs, *self.scratch)]
            arrays = source.constant("const pt_array *[]", listed(every_one), "arrays")
            source.line(f"PT_TRY(pt_keep_apart(call, {arrays}, {len(used)}, {len(every_one)}));")

    def run(self, numbers: Mapping[ir.Function, int]) -> None:
        source, signature, tensors = self.source, self.signature, self.width.program.tensors
        aligned, starts_aligned = {}, {}
        for at, conditions in checks.alignments(signature, self):
            aligned[at] = source.constant("int", every(conditions), f"{tensors[at].name} is aligned")
            starts_aligned[at] = source.constant("int", every(conditions[:1]), f"{tensors[at].name} starts aligned")
        apart = source.constant("int", every(checks.separations(signature, self)), "are apart")
        zeroed = [stmt.buffer for stmt in signature.allocations if stmt.zeroed]
        clears = [f"PT_TRY(pt_clear(call, &{self.variables[each]}));" for each in zeroed]

        def takes(code: Code) -> str:
            own = code.variant
            conditions = [aligned[at] for at in aligned if at not in own.unaligned]
            conditions += [starts_aligned[at] for at in sorted(own.odd_rows)] + [apart] * (not own.aliased)
            return " && ".join(conditions) or "1"

        for number, target in enumerate(self.contents.targets):
            with source.block(f"if (call->kernel->gpu.arch == {number} /* {target.arch} */)"):
                for code in (codes := self.width.codes_for(target)):
                    with source.block(f"if ({takes(code)})"):
                        self.printer.run(code.program, numbers, clears)
                        source.line("return PYTILE_OK;")
                if not any(code.variant.aliased for code in codes):
                    source.refuse(f"!{apart}", self.contents.overlapping())
        for at, name in aligned.items():
            source.refuse(f"!{name}", self.contents.unaligned(tensors[at]))
        source.line('return pt_fail(call->error, PYTILE_BAD_ARGUMENT, "the export has no code for this call");')

    def _enforce(self, found: Iterable[checks.Check]) -> None:
        for holds, refusal in found:
            if holds is True or (refusal is NeedsWide and self.width.wide):
                continue
            if (condition := spelt(negated(holds))) not in self.source.known:
                self.source.known[condition] = ""
                self.source.refuse(condition.removeprefix("(").removesuffix(")"), refusal())

    def _define(self, var: Var, value: str, origin: Any) -> None:
        self.printer.names[var], self.scalars[var], self.origins[var] = value, CTerm(value), origin

    def _describe(self, tensor: Buffer) -> None:
        at = self.positions[tensor]
        self._declare(tensor, f"pt_describe(call, &pt_tensors[{at}], call->tensors[{at}]")

    def _declare(self, tensor: Buffer, filling: str) -> None:
        name, axes = self.variables[tensor], range(len(tensor.shape))
        self.source.line(f"pt_array {name} = pt_no_array;")
        self.source.line(f"PT_TRY({filling}, &{name}));")
        fields: dict[str, Any] = {each: CTerm(f"{name}.{each}") for each in ("address", "size", "reach")}
        fields |= {each: tuple(CTerm(f"{name}.{each}[{axis}]") for axis in axes) for each in ("shape", "strides")}
        footprint = CTerm(f"{name}.start"), CTerm(f"{name}.span")
        self.arrays[tensor] = cast(Any, SimpleNamespace(device=None, writable=True, footprint=footprint, **fields))
        self.printer.names[tensor] = f"{name}.address"

    def _read_sizes(self) -> None:
        """As `Signature.bind` does: from an extent, a stride that matters, any stride, or a multiple of the size."""
        extents, strides, multiples = list[Any](), list[Any](), list[Any]()
        for tensor, array in self.arrays.items():
            for axis, extent in enumerate(array.shape):
                extents.append((*in_elements(tensor, tensor.shape[axis], extent), tensor, "1"))
                matters = every([extent > 1, array.size > 0])
                strides.append((*in_elements(tensor, tensor.strides[axis], array.strides[axis]), tensor, matters))
                multiples += [extents[-1], strides[-1]]
        for size in self.width.program.sizes:
            if size in self.scalars:
                continue
            if found := [each for each in extents if each[0] is size][:1] or [e for e in strides if e[0] is size]:
                choices = [(matters, spelt(value), string(tensor.name)) for _, value, tensor, matters in found]
                value, origin = (_first([(each[0], each[at]) for each in choices]) for at in (1, 2))
                self._define(size, self.source.constant("int64_t", value, size.name), Shown("%s", f"({origin})"))
                continue
            for expr, actual, tensor, _ in multiples:
                if (multiple := as_multiple(expr)) and multiple.size is size:
                    rest = f"pt_plus({spelt(actual)}, {integer(-multiple.offset)})"
                    value = f"pt_max(PT_INT(64), pt_floordiv(PT_INT(64), {rest}, {multiple.factor}, NULL), 0)"
                    self._define(size, self.source.constant("int64_t", value, size.name), tensor.name)
                    break
            else:
                self.printer.names[size], self.scalars[size] = "0", 0

    def _prove(self, intervals: Intervals) -> None:
        source, values = self.source, self.printer.values(intervals.arguments)
        shown = [Shown.of(value, dtypes.int64) for value in values]
        with source.block(""):
            source.line("static const pt_step steps[] = {")
            for step in intervals.steps:
                source.line(f"    {step_row(step)},")
            source.line("};")
            source.line(f"const int64_t scalars[] = {listed(values)};")
            source.line(f"pt_range ranges[{len(intervals.steps)}];")
            source.line(f"pt_find_ranges(steps, {len(intervals.steps)}, scalars, ranges);")
            for limit in intervals.limits:
                is_broken = f"!pt_is_within(ranges[{limit.step}], {', '.join(map(integer, limit.bounds))})"
                source.refuse(is_broken, intervals.refusal(limit, shown) if self.width.wide else NeedsWide())


def _first(choices: Sequence[tuple[object, str]]) -> str:
    """The first value whose condition holds, or else the first of all."""
    tried = [f"{condition} ? {value} : " for condition, value in choices if len(choices) > 1]
    return "".join(tried) + choices[0][1]


def step_row(step: Step) -> str:
    """A `pt_step`. One with fewer than three operands repeats its last."""
    rule, operands, constants = step
    wraps, constant = "0", "{0, 0, 0}"
    if rule == "argument":
        operands = constants
    elif rule == "range":
        low, high = map(int, constants)
        is_held = fits((low, high), dtypes.int64)
        constant = f"{{{integer(low)}, {integer(high)}, 0}}" if is_held else "{INT64_MIN, INT64_MAX, 1}"
    elif rule == "compared":
        (rule,) = constants
    elif rule == "operated":
        name, dtype, is_exact, _ = constants
        rule = "hull" if name in ("select", *COPIES) else name
        wraps = "0" if is_exact else {"int32": "PT_INT(32)", "int64": "PT_INT(64)"}[dtype]
    a, b, c = (*operands, *(operands[-1:] or (0,)) * 3)[:3]
    return f"{{PT_{rule.upper()}, {a}, {b}, {c}, {wraps}, {constant}}}"
