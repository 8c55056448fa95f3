"""A program's run-time parameters: tensor types, sizes, and the check of arguments against them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import ArgumentError, CompileError, Loc
from pytile.frontend import packed
from pytile.frontend.buffers import Array, shape_text
from pytile.frontend.builder import active, current
from pytile.frontend.pointers import Pointer
from pytile.frontend.sizes import in_sizes
from pytile.frontend.values import Scalar, Value, any_dtype, as_dtype, as_index, as_tuple, describe
from pytile.irtools import visit
from pytile.irtools.arith import as_multiple


class TensorSpec(NamedTuple):
    """An array argument. Strides count elements."""

    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class TensorType:
    """What `T.Tensor(...)` gives. `consts` are the unsettled T.const sizes, by position in shape + strides."""

    dtype: DType
    shape: tuple[ir.Expr, ...]
    strides: tuple[ir.Expr, ...]
    consts: Mapping[int, str]

    @staticmethod
    def of(shape: object, dtype: DType, strides: object = None) -> TensorType:
        dims, steps = as_tuple(shape), () if strides is None else as_tuple(strides)
        extents = tuple(_host_expr(dim, "a tensor's extent") for dim in dims)
        if any((ir.static(extent) or 0) < 0 for extent in extents):
            raise CompileError(f"a tensor's extents cannot be negative, as in {shape_text(extents)}")
        if strides is not None and len(steps) != len(dims):
            raise CompileError(f"a tensor with {len(dims)} axes needs as many strides, not {len(steps)}")
        pitches = tuple(_host_expr(step, "a tensor's stride") for step in steps) or ir.dense_strides(extents)
        consts = {at: size.name for at, size in enumerate(dims + steps) if isinstance(size, Guess)}
        return TensorType(dtype, extents, pitches, consts)

    def buffer(self, name: str, base: ir.Buffer | None = None) -> ir.Buffer:
        return packed.checked(ir.Buffer(name, self.dtype, self.shape, "global", self.strides, base))

    def __repr__(self) -> str:
        return f"T.Tensor({shape_text(self.shape)}, {self.dtype})"


class AnyTensor:
    """The base of `T.Tensor` itself, which as an annotation takes the argument's own type."""


class AnyPointer(AnyTensor):
    """The base of TileLang's `T.ptr`: a parameter that takes an array or an address."""


class Handle(Scalar):
    """What such a parameter holds. It becomes a tensor if it is given a type before it is used as a number."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def value(self) -> Value:
        builder = current()
        held = builder.parameters.declared.setdefault(self.name, ir.Var(self.name, dtypes.int64))
        if isinstance(held, ir.Var):
            return Value(held, builder.root)
        return Pointer(Array(held, builder.root), [as_index(0, "an index")] * len(held.shape), "update").value()

    def __repr__(self) -> str:
        return f"<pointer {self.name}>"


class Guess(int):
    """A T.const size before the annotation that binds it. It is an ordinary int, so that any Python can use it."""

    name: str


class WrongGuess(BaseException):
    """Trace again: a T.const size is now known to differ from its guess."""


@cache
def dynamic_size(name: str, dtype: DType) -> Value:
    """The one T.dynamic size of this name."""
    return Value(ir.Var(name, dtype))


def _host_expr(thing: object, what: str) -> ir.Expr:
    """An integer in terms of sizes and scalar parameters alone, which can be evaluated before the program runs."""
    value = as_index(thing, what)
    expr = value.use() if active.builder is None or value.scope is None else in_sizes(value.use())
    if expr is None:
        raise CompileError(f"{what} must be made of constants, T.dynamic sizes and scalar parameters")
    return expr


def _own_type(spec: TensorSpec) -> TensorType:
    dense = TensorType.of(spec.shape, spec.dtype)
    return dense if _has_strides(spec, dense.strides) else TensorType.of(spec.shape, spec.dtype, spec.strides)


def _has_strides(spec: TensorSpec, strides: Sequence[ir.Expr]) -> bool:
    axes = zip(spec.shape, spec.strides, strides, strict=True)
    return 0 in spec.shape or all(extent == 1 or ir.static(want) in (None, got) for extent, got, want in axes)


class Parameters:
    """The parameters of one trace. `consts` holds the T.const sizes that are known; it outlives a `WrongGuess`."""

    def __init__(
        self, names: Sequence[str], arguments: Mapping[str, object], consts: dict[str, int], hints: Mapping[str, int]
    ) -> None:
        self.names, self.arguments, self.consts, self.hints = names, arguments, consts, hints
        self.declared: dict[str, ir.Var | ir.Buffer] = {}
        self.annotated: set[str] = set()
        self.pointers: set[str] = set()
        self.measured: set[ir.Buffer] = set()  # buffers whose extents or strides the program has read
        self.const_names: set[str] = set()
        self.guesses: dict[str, tuple[int, Loc]] = {}
        self._unchecked: list[tuple[str, TensorSpec, TensorType]] = []

    def scalar(self, name: str, var: ir.Var) -> Value:
        as_dtype(var.dtype)  # a vector is no parameter
        self.declared[name] = var
        return Value(var, current().root)

    def tensor(self, name: str, annotation: TensorType | None) -> Array:
        """A tensor parameter. Without an annotation it has its argument's type."""
        builder, spec = current(), self.arguments.get(name)
        if not isinstance(spec, TensorSpec) and (spec is not None or annotation is None):
            raise ArgumentError(f"`{name}` must be an array, not {describe(spec)}")
        if annotation is None:
            assert spec is not None
            annotation = _own_type(spec._replace(dtype=any_dtype(spec.dtype)))
        else:
            self.annotated.add(name)
            if spec is not None:
                self._match(name, TensorSpec(*packed.as_declared(name, spec, annotation.dtype)), annotation)
        for node in visit.nodes(*annotation.shape, *annotation.strides):
            if isinstance(node, ir.Var):
                builder.sizes.setdefault(node, builder.loc)
        self.declared[name] = buffer = annotation.buffer(name)
        return Array(buffer, builder.root)

    def pointer(self, name: str) -> Handle:
        self.pointers.add(name)
        return Handle(name)

    def declare(self, name: str, held: object, annotation: object) -> object:
        """The statement `name: annotation`. Gives what the name holds afterwards."""
        builder = current()
        if not isinstance(annotation, (TensorType, DType)):
            return held
        if name not in self.names or builder.call_depth > 1:
            raise CompileError(
                f"a bare annotation declares a parameter of the kernel, and `{name}` is not one; "
                "allocate with T.empty, T.alloc_shared or T.alloc_var"
            )
        builder.at_top_level("a parameter's annotation")
        if isinstance(annotation, DType):
            if not isinstance(var := self.declared.get(name), ir.Var) or var.dtype is not annotation:
                raise CompileError(f"annotate the scalar `{name}` once, with a dtype that no argument decides")
            return held
        if name in self.annotated or builder.has_launched:
            raise CompileError(f"annotate the tensor `{name}` once, before the first T.Kernel")
        if self.declared.get(name) in self.measured and visit.variables(*annotation.shape, *annotation.strides):
            raise CompileError(
                f"the shape or strides of `{name}` were read before this annotation makes them dynamic, which would "
                "fix them at the first call's values; annotate it first"
            )
        array = self.tensor(name, annotation)
        if not isinstance(held, Array):
            return array
        Array.__init__(held, array.buffer, array.scope)  # other names for the argument must see its type too
        return held

    def const(self, name: str) -> int:
        self.const_names.add(name)
        if name in self.consts:
            return self.consts[name]
        guess = Guess(self.hints.get(name, 1024))
        guess.name, self.guesses[name] = name, (int(guess), current().loc)
        return guess

    def require_consts(self) -> None:
        """From here on, no size may be a guess."""
        for name, (_, loc) in self.guesses.items():
            raise CompileError(
                f"the size `{name}` has no value: before the first T.Kernel, make it a whole extent or stride in the "
                f"annotation of an array that is passed, or give it as in `kernel.compile({name}=...)`",
                loc,
            )

    def _match(self, name: str, spec: TensorSpec, annotation: TensorType) -> None:
        if len(spec.shape) != len(annotation.shape):
            _check(name, spec, annotation)
        actual, is_wrong = spec.shape + spec.strides, False
        for at, const in annotation.consts.items():
            if const in self.guesses:
                self.consts[const] = actual[at]
                is_wrong |= self.guesses.pop(const)[0] != actual[at]
        if is_wrong:
            raise WrongGuess
        self._unchecked.append((name, spec, annotation))
        while self._unchecked and not self.guesses:  # an extent may be computed from a size that is bound later
            _check(*self._unchecked.pop(0))

    def signature(self) -> tuple[tuple[ir.Var | ir.Buffer, ...], tuple[ir.Var, ...]]:
        """`Program.params` and `Program.sizes`."""
        self.require_consts()
        for name in self.consts.keys() - self.const_names:
            raise ArgumentError(f"`{name}` is neither a parameter nor a T.const size of this kernel")
        for name in self.pointers.difference(self.declared):
            self.declared[name] = ir.Var(name, dtypes.int64)
        params = tuple(self.declared[name] for name in self.names if name in self.declared)
        bindable = {e for p in params for e in (p.shape + p.strides if isinstance(p, ir.Buffer) else (p,))}
        bindable |= {found.size for expr in bindable if (found := as_multiple(expr))}
        sizes, seen = current().sizes, set()
        for size, loc in sizes.items():
            if size not in bindable:
                raise CompileError(
                    f"no argument gives the dynamic size `{size.name}`: an extent or stride of a tensor parameter must "
                    f"be it, or like `2 * {size.name} + 1`; or a scalar parameter must share its name",
                    loc,
                )
            if size.name in seen:
                raise CompileError(f"two different sizes are called `{size.name}`; give them one dtype", loc)
            seen.add(size.name)
        return params, tuple(sizes)


def _check(name: str, spec: TensorSpec, annotation: TensorType) -> None:
    if spec.dtype is not annotation.dtype and (spec.dtype, annotation.dtype) != (dtypes.float32, dtypes.tfloat32):
        raise ArgumentError(f"`{name}` must have dtype {annotation.dtype}, not {spec.dtype}")
    extents = [ir.static(extent) for extent in annotation.shape]
    if len(extents) != len(spec.shape) or any(a not in (None, b) for a, b in zip(extents, spec.shape, strict=True)):
        raise ArgumentError(f"`{name}` must have shape {shape_text(annotation.shape)}, not {spec.shape}")
    if not _has_strides(spec, annotation.strides):
        raise ArgumentError(
            f"`{name}` must have strides {shape_text(annotation.strides)}, not {spec.strides}; "
            "pass a contiguous array, or annotate it with T.StridedTensor"
        )
