"""Random kernels on unannotated arrays, called with several counts: a size read at launch must change nothing.

Each call is compared with that of the same function under `pytile.disable_launch_sizes`: in its bits, or in its error.
The interpreter sums in one order whatever the layouts are, so those of a kernel that sums floats are compared too.
"""

import re
import textwrap

import numpy as np

import pytile
from pytile.runtime import checks

from . import case
from .draft import Draft

_HEAD = "import math\nimport numpy as np\nimport pytile.language as T\n\n\n"
_LAYOUTS = "fragment-layout", "reduce", "scan", "more-threads", "fewer-threads"
# Numbers that Python makes of a size: by arithmetic, in ways that pytile sees, and in ways that it cannot.
_FORMULAS = "{} + {c}", "{} * {c}", "{} // {c}", "{} % {c}", "{c} - {}", "-{}", "{} << 2", "{} >> 1", "{} * n", "{} + m"
_FORMULAS += "T.ceildiv({}, {c})", "min({}, {c})", "T.max({}, {c})", "divmod({}, {c})[0]", "math.prod(({}, {c}))"
_LOOKS = "int({})", "({} if n > 40 else {c})", "round({} / 3)", "len(str({}))", "{} & 7", "({}).bit_length()"
_LOOKS += "len(tuple(range({} % 5)))", "{{{}: 3}}.get(64, 5)", "math.isqrt(abs({}))", "int(np.prod(({}, 2)))"
_LOOKS += "int(0.5 * {})", "(1 if type({}) is int else 2)", "(1 if isinstance({}, int) else 2)", "[3, 5, 7][{} % 3]"


def program(between, most=300):
    """`most` is the largest count."""
    d = Draft(between)
    dtype, width = d.pick("float32", "float32", "float16"), d.pick(8, 24, 33, 256, 1000)
    shape = d.pick(f"(n, {width})", f"(n, {width})", "(3, n)", "(m, n)", "(n, n)")
    layout = d.pick("x", "x", "x", "np.asfortranarray(x)", "np.pad(x, ((0, 0), (0, 8)))[:, :-8]", "x[::-1]")
    with d.nested("def main(x, keys)"):
        d.emit(f"n, m = {d.pick('len(keys)', 'x.shape[0]' if shape.startswith('(n') else 'x.shape[1]')}, len(x)")
        if d.chance(20):
            d.emit(d.pick("assert n % 2 == 0", "assert keys.shape[0] == n", "assert n < 100, 'too many'"))
        d.emit('y, out = T.zeros(x.shape, x.dtype), T.zeros((n,), "int64")')
        for _ in range(d.between(1, 2)):
            d.pick(_rows, _tiles, _walk, _integers, _integers, _sum)(d)
        d.emit("return y, out")
    step, most = min(d.pick(1, 1, 8, 64), most // 3), min(most, 40) if shape == "(n, n)" else most
    calls = [(step * d.between(1, max(most // step, 3)), d.between(2, 4)) for _ in range(5)]
    tail = f"CALLS = {calls}\nDTYPE = {dtype!r}\nshape = lambda n, m: {shape}\nlaid = lambda x: {layout}\n"
    return case.Case(
        _HEAD + textwrap.dedent("\n".join(d.lines)) + f"\n\n\nARCH = {d.pick('sm_80', 'sm_90a')!r}\n{tail}"
    )


def _number(d):
    text = "n"
    for _ in range(d.between(0, 3)):
        text = f"({d.pick(*(_LOOKS if d.chance(8) else _FORMULAS)).format(text, c=d.pick(2, 3, 16, 100))})"
    return text


def _threads(d):
    return f"threads={d.pick(32, 64, 96, 128, 512)}"


def _rows(d):
    with d.nested(f"with T.Kernel(x.shape[0], {_threads(d)}) as row"):
        d.emit('v = x[row, :].astype("float32")')
        d.emit(f"y[row, :] = {d.pick('v - v.mean()', 'v.cumsum()', 'v * v.max()', f'v * {_number(d)}')}")


def _tiles(d):
    a, b = d.pick(1, 4, 16), d.pick(8, 32, 64)
    with d.nested(f"with T.Kernel(T.ceildiv(x.shape[1], {b}), T.ceildiv(x.shape[0], {a}), {_threads(d)}) as (bx, by)"):
        d.emit(f"tile = T.alloc_{d.pick('shared', 'fragment')}(({a}, {b}), x.dtype)")
        d.emit(f"T.copy(x[by * {a}, bx * {b}{d.pick('', '', f' + {_number(d)} % 8')}], tile)")
        with d.nested(f"for i, j in T.Parallel({a}, {b})"):
            d.emit(f"tile[i, j] = tile[i, j] if by * {a} + i + j < {_number(d)} else 1")
        d.emit(f"T.copy(tile, y[by * {a}, bx * {b}])")


def _walk(d):
    block = d.pick(32, 100, 512)
    loop = d.pick("range({})", "T.serial({})", "T.Pipelined({}, num_stages=2)", "T.unroll({})")
    with d.nested(f"with T.Kernel(x.shape[0], {_threads(d)}) as row"):
        d.emit("total = 0.0")
        with d.nested(f"for k in {loop.format(f'T.ceildiv(x.shape[1], {block})')}"):
            d.emit(f'total += x[row, k * {block} : k * {block} + {block}].astype("float32").sum()')
        d.emit("y[row, 0] = total")


def _integers(d):
    """A Python int wraps with the data that it meets, where an index would not."""
    forms = "keys[at] * {}", "(keys[at] + {}) // 7", "keys[at] * {} + at", "at * {} * 100000", "keys[n - 1 - at] % {}"
    forms += "T.int32({}) * 1103515245", "keys[at] & {}", "keys[at] + {} < at", "at // {}", "T.uint32(keys[at]) * {}"
    with d.nested(f"with T.Kernel(T.ceildiv(n, 64), {_threads(d)}) as bx"), d.nested("for i in T.Parallel(64)"):
        d.emit("at = bx * 64 + i")
        d.emit(f"out[at] = {d.pick(*forms).format(_number(d))}")


def _sum(d):
    """It is refused where there are several blocks."""
    with d.nested(f"with T.Kernel(T.ceildiv(n, {d.pick(200, 1000)}), threads=1)"):
        d.emit(f"out[0] += {_number(d)}")


def _outcome(function, arguments):
    try:
        return [np.asarray(result).tobytes() for result in function(*arguments)]
    except pytile.Error as error:
        return type(error), re.sub(r"\d+", "_", error.message), error.loc and error.loc.line


def _layouts(kernel, arguments):
    signature, call, _, code = kernel._prepare(arguments)
    remarks = (kernel._shared or kernel)._specialise(code.target, checks.variant(signature, call, False)).remarks
    return [(remark.loc and remark.loc.line, remark.text) for remark in remarks if remark.id in _LAYOUTS]


def check(source, backend):
    """Returns the ids of the remarks on sizes that some call had."""
    reached, rng = set(), np.random.default_rng(0)
    with case.loaded(source) as names, case.environment(backend, names["ARCH"]):
        varying = pytile.kernel(names["main"])
        constant = pytile.kernel(names["main"], pass_configs={"pytile.disable_launch_sizes": True})
        for n, m in names["CALLS"]:
            x = names["laid"](rng.normal(size=names["shape"](n, m)).astype(names["DTYPE"]))
            arguments = x, rng.integers(-(2**31), 2**31, n).astype("int32")
            if (want := _outcome(constant, arguments)) != (got := _outcome(varying, arguments)):
                shown = [each if isinstance(each, tuple) else "results" for each in (got, want)]
                raise case.Mismatch("a size that is read at launch gives {}, for {}\nwith n = {}".format(*shown, n))
            if isinstance(want, list):
                kernels = varying.compile(*arguments), constant.compile(*arguments)
                reached |= {remark.id for remark in kernels[0].remarks if remark.id.startswith("size-")}
                if kernels[0]._shared and re.search(r"mean|sum\(", source):
                    if (got := _layouts(kernels[0], arguments)) != (want := _layouts(kernels[1], arguments)):
                        raise case.Mismatch(f"a size that is read at launch changes a layout\nn = {n}: {got}, {want}")
    return reached
