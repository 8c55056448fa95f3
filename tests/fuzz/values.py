"""Random programs of tile values, which must give what NumPy gives: `python -m tests.fuzz.values --programs 1000`.

A program is written twice, a statement at a time: for pytile, and for NumPy, which runs its own at once. So no part of
the front end has a say in what is expected. Every element is a small whole number, and no result depends on rounding.
To add a construct, write a function under `@statement`, or under `@expression` for one that may stand in others.
"""

import argparse
import copy
import math
import random
import sys
import textwrap
import traceback
from typing import NamedTuple

import numpy as np

import pytile

from . import case

_LARGEST, _MOST_ELEMENTS = 2000, 2500  # a float16 holds every whole number up to the first
_EXTENTS = 1, 2, 3, 5, 8, 16, 24, 33, 70
_THREADS = 1, 7, 32, 33, 64, 96, 128, 128, 200, 256
STATEMENTS, EXPRESSIONS = [], []


class Code(NamedTuple):
    """The same thing for pytile and for NumPy. The second is given only where it differs."""

    kernel: str
    numpy: str

    def __format__(self, _):
        raise TypeError("join code with `code`")


def code(template, *parts, numpy=None):
    """Fill the `{}`s of a template, and of its NumPy spelling."""
    sides = zip(*((part.kernel, part.numpy) if isinstance(part, Code) else (part, part) for part in parts))
    kernel, plain = sides if parts else ((), ())
    return Code(template.format(*kernel), (numpy or template).format(*plain))


def nested(head, *body):
    """A compound statement."""
    return Code(*(first + "\n" + textwrap.indent("\n".join(rest), "    ") for first, *rest in zip(head, *body)))


class Unfit(Exception):
    """The rule has nothing to work on, or what it made is too large."""


def statement(rule):
    STATEMENTS.append(rule)
    return rule


def expression(rule):
    EXPRESSIONS.append(rule)
    return rule


def _padded(array, start, count):
    """Rows `start` on, under the edge rule."""
    return _gathered(array, start + np.arange(count))


def _gathered(array, rows):
    inside = ((rows >= 0) & (rows < len(array))).reshape(rows.shape + (1,) * (array.ndim - 1))
    return np.where(inside, array[np.clip(rows, 0, len(array) - 1)], 0)


def _add_at(array, rows, terms):
    """`np.add.at` itself reads past the end of terms that it should broadcast."""
    np.add.at(array, np.array(rows), np.broadcast_to(terms, array[rows].shape).copy())


def _scanned(function, array, axis, reverse):
    return np.flip(function(np.flip(array, axis), axis), axis) if reverse else function(array, axis)


class Program:
    """`names` is NumPy's state. Its floats are float64 and its integers int64, whatever the kernel's are."""

    def __init__(self, seed, steps=12):
        self.rng = rng = random.Random(seed)
        self.extents = rng.sample(_EXTENTS, 3)
        self.names = {"np": np, "padded": _padded, "gathered": _gathered, "scanned": _scanned, "add_at": _add_at}
        self.tensors, self.buffers, self.values, self.lines, self.count = {}, [], [], [], 0
        self.arch, self.threads = rng.choice(["sm_80", "sm_90a", "sm_75"]), rng.choice(_THREADS)
        self.k = self.names["k"] = rng.randint(0, 2)  # a scalar parameter
        self.origins = ["k"]  # run-time integers from 0 to 2
        for dtype in ("float32", "float32", "int32", rng.choice(["float32", "int32"])):
            self.tensor(self.shape(), dtype)
        self.twins = {}
        if rng.random() < 0.15:  # the same array under two names
            first = self.buffers[0]
            twin = self.tensor(self.names[first].shape, "float32")
            self.names[twin], self.twins[twin] = self.names[first], first
        while len(self.lines) < steps:
            try:
                rng.choice(STATEMENTS)(self)
            except Unfit:
                continue
        on_chip = [name for name in self.buffers if name not in self.tensors]
        for name in on_chip + [name for name in self.values if rng.random() < 0.4 or name == self.values[-1]]:
            self.add(code("{}[...] = {}", self.tensor(np.shape(self.names[name]) or (1,), "float32"), name))

    # ------------------------------------------------------------------ choices

    def fresh(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def shape(self):
        while True:
            shape = tuple(self.rng.choices(self.extents, k=self.rng.choice([1, 1, 2, 2, 2, 3])))
            if math.prod(shape) <= _MOST_ELEMENTS:
                return shape

    def tensor(self, shape, dtype):
        name = self.fresh("X")
        data = np.random.default_rng(self.rng.getrandbits(32)).integers(-4, 5, shape)
        self.tensors[name] = data.astype(dtype)
        self.names[name] = data.astype("int64" if dtype == "int32" else "float64")
        self.buffers.append(name)
        return name

    def of(self, part):
        """What NumPy makes of an expression now."""
        try:
            result = np.asarray(eval(part.numpy, self.names))
        except (ValueError, IndexError):
            raise Unfit from None
        if not 0 < result.size <= _MOST_ELEMENTS or result.ndim > 3 or np.abs(result * 1.0).max() > _LARGEST:
            raise Unfit
        return result

    def tile(self, depth=1, kinds="fib", fits=lambda array: True):
        """An expression that is a tile, with a NumPy dtype of one of those kinds."""
        for _ in range(20):
            try:
                if depth and self.rng.random() < 0.6:
                    part = self.rng.choice(EXPRESSIONS)(self, depth - 1)
                else:
                    part = code(self.rng.choice(self.values[-3:] * 3 + self.values + self.buffers))
                if (array := self.of(part)).ndim and array.dtype.kind in kinds and fits(array):
                    return part
            except Unfit:
                continue
        raise Unfit

    def beside(self, shape, depth=1, kinds="fi"):
        """A tile or a scalar that broadcasts to a shape."""
        if self.rng.random() < 0.25:
            scalars = [name for name in self.values if not np.ndim(self.names[name])]
            scalars = [name for name in scalars if np.asarray(self.names[name]).dtype.kind in kinds]
            return code(self.rng.choice([str(self.rng.randint(1, 3)), *self.origins, *scalars]))
        return self.tile(depth, kinds, lambda array: _broadcasts(array.shape, shape))

    def key(self, shape, may_drop=True):
        """A basic index that stays inside."""
        rng, keys = self.rng, []
        for n in shape:
            start = rng.randrange(n)
            forms = [":", ":", "::-1", "::2", f"{start}:", f":{start + 1}", f"{start - n}:", f"{start}::-2"]
            forms += [f"{(at := rng.choice(self.origins))}:{at} + {n - 2}"] * (n > 2)
            keys.append(rng.choice(forms + [str(start), str(start - n)] * may_drop))
        return ", ".join(keys)

    # ------------------------------------------------------------------ writing

    def after(self, *parts):
        """NumPy's state after some statements, which must leave every number small."""
        arrays = {name: each for name, each in self.names.items() if isinstance(each, np.ndarray)}
        trial = self.names | copy.deepcopy(arrays)
        try:
            exec("\n".join(part.numpy for part in parts), trial)
        except (ValueError, IndexError):
            raise Unfit from None
        if any(np.abs(x * 1.0).max() > _LARGEST for x in trial.values() if isinstance(x, (np.ndarray, np.number))):
            raise Unfit
        return trial

    def add(self, *parts):
        self.names = self.after(*parts)
        self.lines += [part.kernel for part in parts]

    def define(self, part):
        """Name a value. A bare slice would stay a view."""
        name, array = self.fresh("v"), self.of(part)
        self.add(code("{} = +({})" if array.ndim else "{} = {}", name, part, numpy="{} = np.array({})[()]"))
        self.values.append(name)
        return name

    @property
    def source(self):
        body = textwrap.indent("\n".join(self.lines), " " * 8)
        head = "import pytile\nimport pytile.language as T\n@pytile.kernel\n"
        head += f"def main({', '.join(self.tensors)}, k: T.int32):"
        return f"{head}\n    with T.Kernel(1, threads={self.threads}):\n{body}\n"

    def check(self, backend):
        arrays = {name: array.copy() for name, array in self.tensors.items()}
        arrays |= {twin: arrays[first] for twin, first in self.twins.items()}
        with case.loaded(self.source) as names, case.environment(backend, self.arch):
            names["main"](**arrays, k=self.k)
        for name, array in arrays.items():
            np.testing.assert_array_equal(array, self.names[name], f"{name} on {backend}, in\n{self.source}")


def _broadcasts(shape, to):
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1]))


# ---------------------------------------------------------------------------------- expressions


@expression
@expression
def arithmetic(p, depth):
    a, b = p.tile(depth, "fi"), p.rng.choice([p.tile, lambda *_: p.beside(p.shape(), depth)])(depth, "fi")
    a, b = p.rng.sample([a, b], 2)
    symbol = p.rng.choice(["+", "+", "-", "*", "<", ">=", "!=", "max", "min"])
    if symbol.isalpha():
        return code(f"T.{symbol}({{}}, {{}})", a, b, numpy=f"np.{symbol}imum({{}}, {{}})")
    return code(f"({{}} {symbol} {{}})", a, b)


@expression
def unary(p, depth):
    kinds, form, plain = p.rng.choice(
        [
            *(("fi", form, None) for form in ("(-{})", "abs({})", "({} % 3)", "({} // 2)", "({} ** 2)")),
            *(("i", form, None) for form in ("({} & 5)", "({} << 1)", "(~{})")),
            ("b", "(~{})", None),
            ("fib", '{}.astype("float32")', "{}.astype(float)"),
            ("fib", '{}.astype("int32")', "{}.astype(int)"),
            ("fib", '{}.astype("float16").astype("float32")', "{}.astype(float)"),
            ("f", "T.floor({} / 2)", "np.floor({} / 2)"),
            ("fi", "T.clamp({}, -2, 3)", "np.clip({}, -2, 3)"),
        ]
    )
    return code(form, p.tile(depth, kinds), numpy=plain)


@expression
def where(p, depth):
    mask = p.tile(depth + 1, "b")
    sides = (p.beside(p.of(mask).shape, depth) for _ in range(2))
    return code("T.where({}, {}, {})", mask, *sides, numpy="np.where({}, {}, {})")


@expression
def constant(p, depth):
    n, at, shape = p.rng.choice(p.extents), p.rng.choice(p.origins), p.shape()
    return p.rng.choice(
        [
            code("T.arange({})", n, numpy="np.arange({})"),
            code("T.arange({0}, {0} - {1}, -2)", at, 2 * n, numpy="np.arange({0}, {0} - {1}, -2)"),
            code("T.zeros({})", shape, numpy="np.zeros({})"),
            code('T.full({}, {}, "int32")', shape, at, numpy="np.full({}, {})"),
        ]
    )


@expression
@expression
def rearranged(p, depth):
    a = p.tile(depth)
    shape = p.of(a).shape
    forms = [f"[{p.key(shape)}]"] * 3 + ["[:, None]", "[None]", "[..., None]", ".T", ".reshape(-1)"]
    return code("{}" + p.rng.choice([*forms, f".reshape({shape[::-1]})", f".reshape(-1, {p.rng.choice(shape)})"]), a)


@expression
def joined(p, depth):
    a, name = p.tile(depth, "fi"), p.rng.choice(["concatenate", "stack"])
    shape = p.of(a).shape
    dim = p.rng.randrange(len(shape) + (name == "stack"))
    others = [code("{}[" + ":, " * dim + f"{p.rng.choice(['::-1', '-2:', ':1'])}]", a), code("(-{})", a)]
    parts = [a, p.rng.choice(others), p.tile(0, "fi", lambda x: x.shape == shape) if p.rng.random() < 0.3 else a]
    return code(f"T.{name}(({{}}, {{}}, {{}}), {dim})", *parts, numpy=f"np.{name}(({{}}, {{}}, {{}}), {dim})")


@expression
def past_the_edge(p, depth):
    tensor, at, count = p.rng.choice(list(p.tensors)), p.rng.choice(p.origins), p.rng.choice(p.extents)
    return code("{0}[{1} * 3 : {1} * 3 + {2}]", tensor, at, count, numpy="padded({0}, {1} * 3, {2})")


@expression
def gather(p, depth):
    ids = p.tile(depth, "i")
    if p.rng.random() < 0.4:
        return code("{}[{}]", p.rng.choice(list(p.tensors)), ids, numpy="gathered({}, {})")
    table = p.tile(depth)
    shape = p.of(table).shape
    keys = [code(p.rng.choice([":", "::-1", "0"])) for _ in shape]
    for axis in p.rng.sample(range(len(shape)), p.rng.randint(1, min(2, len(shape)))):
        keys[axis] = code("{} % {}", ids, shape[axis])
    return code("{}[" + ", ".join(["{}"] * len(keys)) + "]", table, *keys)


@expression
@expression
def reduction(p, depth):
    a, name = p.tile(depth), p.rng.choice(["sum", "sum", "max", "min", "any", "all", "prod"])
    array = p.of(a)
    if name == "prod":
        a = code("T.where({} != 0, -1, 1)", a, numpy="np.where({} != 0, -1, 1)")
    dim = p.rng.choice([None, (0, -1) if array.ndim > 1 else 0, *range(-1, array.ndim)])
    call = f"{{}}.{name}({dim}, keepdim={p.rng.random() < 0.4})"
    return code(call, a, numpy=call.replace("keepdim", "keepdims"))


@expression
def scan(p, depth):
    a, name = p.tile(depth, "fi"), p.rng.choice(["sum", "max", "min"])
    function = {"sum": "add", "max": "maximum", "min": "minimum"}[name]
    dim, reverse = p.rng.randrange(p.of(a).ndim), p.rng.random() < 0.3
    return code(
        f"{{}}.cum{name}({dim}, {reverse})", a, numpy=f"scanned(np.{function}.accumulate, {{}}, {dim}, {reverse})"
    )


@expression
def own_scan(p, depth):
    """The last element that is not 0, which does not commute."""
    a, pick = p.tile(depth, "fi"), "lambda a, b: {}.where(b != 0, b, a)"
    dim, reverse = p.rng.randrange(p.of(a).ndim), p.rng.random() < 0.3
    plain = f"lambda x, dim: np.frompyfunc({pick.format('np')}, 2, 1).accumulate(x, dim, object).astype(x.dtype)"
    call = f"T.associative_scan({{}}, {dim}, {pick.format('T')}, {reverse})"
    return code(call, a, numpy=f"scanned({plain}, {{}}, {dim}, {reverse})")


@expression
def position(p, depth):
    a = p.tile(depth)
    dim = p.rng.choice([None, *range(-1, p.of(a).ndim)])
    return code(f"{{}}.arg{p.rng.choice(['max', 'min'])}({dim}, keepdims={p.rng.random() < 0.4})", a)


@expression
def product(p, depth, shape=None):
    a = p.tile(depth, "fi", lambda x: x.ndim == 2 and x.shape[0] == shape[0] if shape else x.ndim <= 2)
    wanted = (p.of(a).shape[-1], shape[1] if shape else p.rng.choice(p.extents))
    if len(p.tensors) < 8 and math.prod(wanted) <= _MOST_ELEMENTS and p.rng.random() < 0.3:
        b = code("{}.T", p.tensor(wanted[::-1], "float32"))
    else:
        b = p.tile(depth, "fi", lambda x: x.shape == wanted or (not shape and x.ndim <= 2 and len(x) == wanted[0]))
    dtype = p.rng.choice(["float16", "float16", "float32"])
    p.of(code("abs({}) @ abs({})", a, b))  # no partial sum is large either
    return code(f'({{}}.astype("{dtype}") @ {{}}.astype("{dtype}"))', a, b, numpy="({} @ ({} * 1.0))")


# ---------------------------------------------------------------------------------- statements


@statement
@statement
@statement
def definition(p):
    p.define(p.rng.choice(EXPRESSIONS)(p, p.rng.randint(0, 2)))


@statement
def allocation(p):
    name, first = p.fresh("b"), p.tile(1, "fi")
    array, scope = p.of(first), p.rng.choice(["shared", "fragment"])
    dtype = "int32" if array.dtype.kind == "i" else "float32"
    made = code(
        f'{name} = T.alloc_{scope}({array.shape}, "{dtype}")',
        numpy=f"{name} = np.zeros({array.shape}, '{array.dtype}')",
    )
    p.add(made, code("{}[...] = {}", name, first))
    p.buffers.append(name)


def _store(p):
    name = p.rng.choice(p.buffers)
    target = code(f"{name}[{p.key(p.names[name].shape, may_drop=p.rng.random() < 0.3)}]")
    if not (old := p.of(target)).ndim:
        raise Unfit
    kinds = "fi" if old.dtype.kind == "f" else "i"
    if p.rng.random() < 0.3:  # it overlaps its own source
        source = code(f"{name}[{p.key(p.names[name].shape)}]{p.rng.choice(['', ' + 1', '.T * 2'])}")
        if ".T" in source.kernel and not p.of(source).ndim:
            raise Unfit
    elif old.ndim == 2 and kinds == "fi" and p.rng.random() < 0.4:
        source = product(p, 1, old.shape)
    else:
        source = p.beside(old.shape, 2, kinds)
    symbol = p.rng.choice(["", "", "+", "+", "-"])
    target = code(name) if symbol and old.shape == p.names[name].shape and p.rng.random() < 0.5 else target
    part = code(f"{{}} {symbol}= {{}}", target, source, numpy=f"{{}} {symbol}= np.array({{}})")
    p.after(part)  # a loop around it may make no trip
    return part


@statement
@statement
def store(p):
    p.add(_store(p))


@statement
def scatter(p):
    name, ids = p.rng.choice(list(p.tensors)), p.tile(1, "i")
    array = p.names[name]
    kinds = "fi" if array.dtype.kind == "f" else "i"
    if p.rng.random() < 0.6:
        ids = code("{} % {}", ids, len(array))
        source = p.beside(p.of(code("{}[{}]", name, ids)).shape, 1, kinds)
        p.add(code("T.atomic_add({}[{}], {})", name, ids, source, numpy="add_at({}, {}, {})"))
    else:
        ids = code("(T.arange({0}) + k) % {0}", len(array), numpy="(np.arange({0}) + k) % {0}")
        p.add(code("{}[{}] = {}", name, ids, p.beside(array.shape, 1, kinds), numpy="{}[{}] = np.array({})"))


@statement
def elements(p):
    """A T.Parallel loop reads a value, and may overwrite what that came from."""
    name = p.rng.choice(p.buffers)
    array = p.names[name]
    value = p.define(p.tile(1, "fi" if array.dtype.kind == "f" else "i", lambda x: x.ndim == array.ndim))
    point = [f"i{axis}" for axis in range(array.ndim)]
    pairs = zip(point, array.shape, p.names[value].shape)
    at = ", ".join(p.rng.choice([i if n <= m else "0", f"({i} + 1) % {m}", f"k % {m}"]) for i, n, m in pairs)
    head = f"for {', '.join(point)}, in "
    loop = code(f"{head}T.Parallel{array.shape}:", numpy=f"{head}np.ndindex{array.shape}:")
    p.add(nested(loop, code(f"{name}[{', '.join(point)}] += {value}[{at}]")))


def _rebinding(p):
    """A new value for a name, of the same shape and kind, so that it may carry."""
    names = [name for name in p.values if np.asarray(p.names[name]).dtype.kind != "b" and np.ndim(p.names[name])]
    if not names:
        raise Unfit
    name = p.rng.choice(names)
    old = p.names[name]
    alike = [each for each in names if (p.names[each].shape, p.names[each].dtype) == (old.shape, old.dtype)]
    if p.rng.random() < 0.15:
        other = p.rng.choice(alike)
        return code(f"{name}, {other} = {other} + 1, {name}")
    is_float, start = old.dtype.kind == "f", p.rng.choice(["{}", "{}", "-{}", "{}[::-1]"]).format(p.rng.choice(alike))
    if is_float and old.ndim == 2 and p.rng.random() < 0.6:
        term = product(p, 1, old.shape)
    else:
        term = p.beside(old.shape, 2, "fi" if is_float else "i")
    part = code(f"{name} = {{}} + {{}}", *p.rng.sample([code(start), term], 2))
    p.after(part)
    return part


def _compound(p, depth):
    var, trips, outer = p.fresh("t"), p.rng.choice(["3", "k + 1", "k"]), p.origins
    loop = f"for {var} in {p.rng.choice(['range({})', 'T.Pipelined({}, num_stages=2)']).format(trips)}:"
    is_loop = p.rng.random() < 0.6
    test = code("({} > 0).any()", p.tile(1, "fi")) if p.rng.random() < 0.5 else code(f"{p.rng.choice(outer)} == 1")
    head = code(loop, numpy=f"for {var} in range({trips}):") if is_loop else code("if {}:", test)
    p.names[var], p.origins = 0, outer + [var] * 3 * is_loop

    def body():
        rules = [_store, _rebinding, _rebinding] + [lambda p: _compound(p, depth - 1)] * depth
        parts = [p.rng.choice(rules)(p) for _ in range(p.rng.randint(1, 3))]
        if is_loop and p.rng.random() < 0.2:
            jump = nested(code(f"if {var} == 1:"), code(p.rng.choice(["break", "continue"])))
            parts.insert(p.rng.randint(0, len(parts)), jump)
        return parts

    try:
        first = nested(head, *body())
        return first if is_loop or p.rng.random() < 0.5 else code("{}\n{}", first, nested(code("else:"), *body()))
    finally:
        p.origins = outer


@statement
@statement
@statement
def control(p):
    """Values from outside are read, and their names assigned, in loops and branches that write their sources."""
    p.add(_compound(p, 1))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.values", description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=("interpret", "emulate", "cuda"), default="emulate")
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the number of the first program")
    options, failed = parser.parse_args(), []
    for number in range(options.first, options.first + options.programs):
        program = Program(number)
        try:
            program.check(options.backend)
        except (AssertionError, pytile.Error) as error:
            if not case.is_limit(error):
                failed.append(number)
                print(
                    f"# program {number}, for {program.arch}\n{program.source}\n{traceback.format_exc(-2)}", flush=True
                )
    print(f"{len(failed)} of {options.programs} programs failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
