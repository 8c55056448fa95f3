"""Random indices, conditions and values, which read only what the scope allows."""

import operator

from pytile.core import dtypes

from .draft import EXACT, WILD, Index, Value, converted

_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def visible(d, things):
    return [thing for thing in things if d.scope.personal or not thing.varying]


def index(d, depth=2):
    """An integer that is never a constant, since a negative constant would count from the end."""
    kind = d.pick("name", "name", "linear", "linear", "pair", "divide", "bits", "limit", "choice", "load")
    if depth == 0 or kind == "name":
        return d.pick(*d.scope.point, *d.scope.point, *visible(d, d.scope.indices))
    a, n = index(d, depth - 1), d.pick(2, 1, 3, 4, 8, 7, 16, 32, d.between(1, 40))
    if kind in ("linear", "pair"):
        b, symbol = index(d, depth - 1) if kind == "pair" else Index(str(n), n, n), d.pick(*"++-*")
        a, b = (b, a) if d.chance(25) else (a, b)
        ends = [_ARITHMETIC[symbol](x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
        result = Index(f"({a.text} {symbol} {b.text})", min(ends), max(ends))
        return result if max(map(abs, ends)) < 1 << 14 else Index(f"({result.text} % 1021)", 0, 1020)
    if kind == "divide":
        n = -n if d.chance(12) else n
        quotient = Index(f"({a.text} // {n})", *sorted((a.low // n, a.high // n)))
        rounded_up = Index(f"T.ceildiv({a.text}, {n})", quotient.low, quotient.high + 1)
        return d.pick(quotient, quotient, Index(f"({a.text} % {n})", min(n + 1, 0), max(n - 1, 0)), rounded_up)
    if kind == "bits":
        span, shift = 1 << max(abs(a.low), abs(a.high), n).bit_length(), d.between(1, 3)
        return d.pick(
            Index(f"({a.text} & {n})", 0, n),
            Index(f"({a.text} {d.pick(*'^|')} {n})", -span if a.low < 0 else 0, span - 1),
            Index(f"({a.text} >> {shift})", a.low >> shift, a.high >> shift),
            Index(f"({a.text} << 1)", a.low << 1, a.high << 1),
        )
    if kind == "limit":
        limit = d.pick(min, max)
        return Index(f"T.{limit.__name__}({a.text}, {n})", limit(a.low, n), limit(a.high, n))
    if kind == "choice":
        b = index(d, depth - 1)
        return Index(f"({a.text} if {condition(d, 0)} else {b.text})", min(a.low, b.low), max(a.high, b.high))
    names = visible(d, d.scope.values)
    if loaded := d.pick(*names) if names and d.chance(50) else load(d, depth - 1):
        d.features.add("gather")
        return Index(f'(T.cast({loaded.text}, "int32") % {n + 1})', 0, n)
    return a


def within(d, size, depth=2):
    """An index from 0 up to, but not including, `size`."""
    i = index(d, depth)
    if 0 <= i.low and i.high < size:
        return i
    return Index(f"T.clamp({i.text}, 0, {size - 1})" if d.chance(25) else f"({i.text} % {size})", 0, size - 1)


def condition(d, depth=1):
    if depth and d.chance(25):
        a, b = condition(d, depth - 1), condition(d, depth - 1)
        return d.pick(f"({a} and {b})", f"({a} or {b})", f"(not {a})")
    symbol = d.pick("<", "<", ">=", "==", "!=", "<=", ">")
    if depth and d.chance(25):
        dtype = d.dtype()
        return f"({value(d, dtype, 0).text} {symbol} {value(d, dtype, 0).text})"
    a = index(d, depth)
    return f"({a.text} {symbol} {index(d, 0).text if d.chance(25) else d.between(a.low, a.high)})"


def element(d, buffer, depth=1):
    """Some element: most often the one that the loop's variables name. It may lie outside a global tensor."""
    indices, unused = [], list(d.scope.point)
    for size in buffer.shape:
        exact = [i for i in unused if i.high == size - 1]
        fitting = exact or [i for i in unused if i.high < size or buffer.scope == "global"]
        if fitting and not d.chance(20):
            unused.remove(fitting[0])
            indices.append(fitting[0].text)
        elif d.chance(30):
            indices.append(str(d.between(0, size - 1)))
        else:
            indices.append(
                (index(d, depth) if buffer.scope == "global" and d.chance(40) else within(d, size, depth)).text
            )
    if buffer.shape[-1] <= 127 and buffer.scope != "global" and d.chance(4):
        indices[-1] = f'T.cast({indices[-1]}, "{d.pick("uint8", "int8", "uint32", "int64", "uint64")}")'
    return buffer.at(indices)


def load(d, depth=1):
    claims = d.scope.claims
    buffers = [buffer for buffer in d.scope.buffers if claims.get(buffer.storage, True)]
    if not buffers:
        return None
    buffer = d.pick(*reversed(buffers), *(buffer for buffer in buffers if buffer.unread))
    buffer, text = claims.get(buffer.storage) or (buffer, element(d, buffer, depth))
    return Value(text, buffer.dtype, buffer.limit)


def cast(v, dtype):
    return v if v.dtype is dtype else Value(f'T.cast({v.text}, "{dtype}")', dtype, converted(v.limit, dtype))


def constant(d, dtype):
    number = d.between(0, 4) * (d.pick(1, -1) if dtype.kind in ("int", "float") else 1)
    return Value(f'T.cast({number}, "{dtype}")', dtype, abs(number))


def _leaf(d, dtype, depth):
    kind, names = (
        d.pick("load", "load", "load", "load", "index", "name", "name", "constant"),
        visible(d, d.scope.values),
    )
    if kind == "name" and names:
        return cast(d.pick(*names), dtype)
    if kind == "constant":
        return constant(d, dtype)
    if kind != "index" and (loaded := load(d, depth)):
        return cast(loaded, dtype)
    i = index(d, depth)
    return Value(f'T.cast({i.text}, "{dtype}")', dtype, converted(max(-i.low, i.high), dtype))


def value(d, dtype, depth=2):
    """A value of `dtype`. None shows the sign of a zero or the payload of a NaN, which are left open."""
    kind = d.pick(
        "leaf", "leaf", "arithmetic", "arithmetic", "arithmetic", "extremum", "unary", "choice", "cast", "integer"
    )
    if depth == 0 or kind == "leaf":
        return _leaf(d, dtype, min(depth + d.chance(30), 2))
    if kind == "cast":
        return cast(value(d, d.dtype(), depth - 1), dtype)
    a, b = value(d, dtype, depth - 1), value(d, dtype, depth - 1)
    limit = max(a.limit, b.limit)
    if kind == "choice":
        test = condition(d, depth - 1)
        text = d.pick(f"({a.text} if {test} else {b.text})", f"T.if_then_else({test}, {a.text}, {b.text})")
    elif dtype is dtypes.bool_:
        text = f"({a.text} {d.pick(*'&|^')} {b.text})"
    elif kind == "extremum":
        text = f"T.{d.pick('max', 'min')}({a.text}, {b.text}{d.pick('', '', ', nan_propagate=True')})"
    elif kind == "unary":
        text = d.pick(f"(-{a.text})", f"abs({a.text})")
    elif kind == "integer" and dtype.is_integer:
        symbol = d.pick("//", "%", "&", "|", "^", "<<", ">>")
        text, limit = f"({a.text} {symbol} {b.text})", WILD if symbol == "<<" else 2 * limit
        if symbol in ("<<", ">>") and d.respells:
            text = f"T.shift_{'left' if symbol == '<<' else 'right'}({a.text}, {b.text})"
    elif kind == "integer" and d.chance(50):
        rounded = f"T.{d.pick('floor', 'ceil', 'trunc', 'round')}({a.text})"
        text, limit = d.pick((rounded, limit), (f"({a.text} / abs({b.text}))", WILD), (f"T.sqrt({a.text})", WILD))
    elif d.chance(35) and (dtype.is_integer or (limit < WILD and a.limit * b.limit <= EXACT)):
        text, limit = f"({a.text} * {b.text})", a.limit * b.limit
    else:
        text, limit = f"({a.text} {d.pick(*'+-')} {b.text})", a.limit + b.limit
    return Value(text, dtype, converted(limit, dtype))


def tamed(v, limit):
    """`v`, or if it may exceed `limit`, a small whole number that depends on it."""
    if v.limit <= limit:
        return v
    most = min(limit, 60)
    return Value(f"({cast(v, dtypes.int32).text} % {most + 1})", dtypes.int32, most)


def value_for(d, buffer, depth=2):
    """The text of a value that `buffer` may hold."""
    v = value(d, d.dtype() if d.chance(25) else buffer.dtype, depth)
    return (v if buffer.accepts(v.limit) else tamed(v, buffer.room)).text
