"""Translate PTX into C++ for the emulator: the instructions that a thread, or a warp's shuffle or vote, carries out.

    @p add.sat.s32 %0, %1, 7;      ->      if (pt_p) { pt_0 = int(saturated<int>(int(pt_1) + int(7))); }

Every register is a u64, and device_headers/host/ptx.h has the functions. Approximate instructions are exact.
Tensor cores, asynchronous copies and mbarriers are `Unknown`: the language's own names for those are checked.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable


class Unknown(Exception):
    """Its text says what has no translation."""


_INTEGERS = {
    **{f"{kind}{bits}": f"pt::{'i' if kind == 's' else 'u'}{bits}" for kind in "sub" for bits in (8, 16, 64)},
    **{"s32": "int", "u32": "unsigned", "b32": "unsigned", "pred": "bool"},
}
_FLOATS = {"f64": 64, "f32": 32, "tf32": 32, "f16": 16, "bf16": 16, "e4m3": 8, "e5m2": 8}
_FLAGS = ("ftz", "sat", "relu", "satfinite")
_ROUNDINGS = ("rn", "rz", "rm", "rp", "rna")
_ORDERS = {
    "volatile": "relaxed",
    "relaxed": "relaxed",
    "acquire": "acquire",
    "release": "release",
    "acq_rel": "acq_rel",
}
# Qualifiers that change speed, accuracy, or the reach of what is ordered anyway.
_IDLE = re.compile(r"approx|full|noftz|sync|aligned|uni|weak|nc|c[agsv]|lu|w[bt]|L[12]::\w+|cta|cluster|gpu|sys")
_SPECIAL = {
    "%laneid": "pt::thread_index() % 32",
    "%warpid": "pt::thread_index() / 32",
    "%tid.x": "pt::thread_index()",
    "%tid.y": "0",
    "%tid.z": "0",
    "%lanemask_eq": "1u << pt::thread_index() % 32",
    "%lanemask_lt": "(1u << pt::thread_index() % 32) - 1",
    "%lanemask_le": "(2u << pt::thread_index() % 32) - 1",
    "%lanemask_gt": "-2u << pt::thread_index() % 32",
    "%lanemask_ge": "-1u << pt::thread_index() % 32",
    "WARP_SZ": "32",
    **{f"%ctaid.{axis}": f"pt::block_{axis}()" for axis in "xyz"},
    **{f"%nctaid.{axis}": f"pt::host::grid()[{number}]" for number, axis in enumerate("xyz")},
}

# By the opcode and its qualifiers. A lower-case operand has the instruction's type T; a capital is the whole register.
_OF_INTEGERS = {
    "add": "{a} + {b}",
    "add.sat": "saturated<{T}>((pt::i64){a} + {b})",
    "sub": "{a} - {b}",
    "sub.sat": "saturated<{T}>((pt::i64){a} - {b})",
    "mul.lo": "{A} * {B}",
    "mul.hi": "high({a}, {b})",
    "mul.wide": "(pt::u64){a} * {b}",
    "mad.lo": "{A} * {B} + {C}",
    "mad.hi": "high({a}, {b}) + {c}",
    "mad.wide": "(pt::u64){a} * {b} + {C}",
    "sad": "({a} < {b} ? {b} - {a} : {a} - {b}) + {c}",
    "div": "quotient({a}, {b})",
    "rem": "remainder({a}, {b})",
    "abs": "{a} < 0 ? -{a} : {a}",
    "neg": "-{a}",
    "min": "{a} < {b} ? {a} : {b}",
    "max": "{a} > {b} ? {a} : {b}",
    "and": "{a} & {b}",
    "or": "{a} | {b}",
    "xor": "{a} ^ {b}",
    "not": "pt::same<{T}, bool> ? !{a} : ~{A}",
    "cnot": "!{a}",
    "shl": "shift_left({a}, {B})",
    "shr": "shift_right({a}, {B})",
    "shf.l.wrap": "funnel({a}, {b}, {c}, true, false)",
    "shf.l.clamp": "funnel({a}, {b}, {c}, true, true)",
    "shf.r.wrap": "funnel({a}, {b}, {c}, false, false)",
    "shf.r.clamp": "funnel({a}, {b}, {c}, false, true)",
    "lop3": "lop3({a}, {b}, {c}, {d})",
    "prmt": "prmt({a}, {b}, {c})",
    "popc": "pt::count_ones({a})",
    "clz": "8 * sizeof({T}) - 1 - bfind({a})",
    "brev": "brev({a})",
    "bfind": "bfind({a})",
    "bfe": "bfe({a}, {B}, {C})",
    "bfi": "bfi({a}, {b}, {C}, {D})",
    "vote.ballot": "pt::ballot({B}, {A})",
    "vote.any": "pt::ballot({B}, {A})",
    "vote.all": "!pt::ballot({B}, !{A})",
    "match.any": "match({B}, {a})",
}
# Operands are doubles. F is the format, and R the rounding.
_OF_FLOATS = {
    "add": "compute('+', {F}, {R}, {a}, {b})",
    "sub": "compute('+', {F}, {R}, {a}, -{b})",
    "mul": "compute('*', {F}, {R}, {a}, {b})",
    "div": "compute('/', {F}, {R}, {a}, {b})",
    "rcp": "compute('/', {F}, {R}, 1, {a})",
    "sqrt": "compute('s', {F}, {R}, {a})",
    "fma": "compute('f', {F}, {R}, {a}, {b}, {c})",
    "mad": "compute('f', {F}, {R}, {a}, {b}, {c})",
    "abs": "::fabs({a})",
    "neg": "-{a}",
    "copysign": "::copysign({b}, {a})",
    "max": "greater({a}, {b}, false)",
    "max.NaN": "greater({a}, {b}, true)",
    "min": "-greater(-{a}, -{b}, false)",
    "min.NaN": "-greater(-{a}, -{b}, true)",
    "rsqrt": "::rsqrt({a})",
    "ex2": "::exp2({a})",
    "lg2": "::log2({a})",
    "sin": "::sin({a})",
    "cos": "::cos({a})",
    "tanh": "::tanh({a})",
}
_ORDERED = {"eq": "{a} == {b}", "ne": "{a} < {b} || {a} > {b}", "lt": "{a} < {b}", "le": "{a} <= {b}"}
_ORDERED |= {"gt": "{a} > {b}", "ge": "{a} >= {b}"}
_COMPARISONS = {
    **_ORDERED,
    **{f"{name}u": "{a} != {a} || {b} != {b} || " + test for name, test in _ORDERED.items()},
    **{unsigned: _ORDERED[name] for unsigned, name in {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.items()},
    "num": "{a} == {a} && {b} == {b}",
    "nan": "{a} != {a} || {b} != {b}",
}
_UPDATES = {
    **{name: _OF_INTEGERS[name] for name in ("add", "min", "max", "and", "or", "xor")},
    "exch": "{b}",
    "cas": "{a} == {b} ? {c} : {a}",
    "inc": "{a} >= {b} ? 0 : {a} + 1",
    "dec": "{a} == 0 || {a} > {b} ? {b} : {a} - 1",
}

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_PART = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+)\s*:(?!:)|(?P<statement>[^;]+)(?:;|$)|;)")
_STATEMENT = re.compile(
    r"(?:@(?P<guard>!?\s*\S+)\s+)?(?P<opcode>[\w.:]+(?:\s+\.[\w:]+)*)\s*(?P<operands>.*)", re.DOTALL
)
_NUMBER = re.compile(r"-?(0[xX][0-9a-fA-F]+|0[bB][01]+|\d+)U?")


def translate(text: str, operands: int) -> str:
    """Statements on one line. Operand %n is in the variable `pt_n`."""
    text = _COMMENT.sub(" ", text).replace("%=", "").replace("%%", "%").strip()
    names, code = {f"%{number}" for number in range(operands)}, []
    for part in _PART.finditer(text):
        if part["brace"] or part["label"]:
            code.append(part["brace"] or f"{_variable(part['label'])}:;")
        elif statement := (part["statement"] or "").strip():
            try:
                code.append(_Instruction(statement, names).code())
            except (KeyError, IndexError, ValueError):  # which is what a form that no table has runs into
                raise Unknown(f"the PTX `{' '.join(statement.split())}`") from None
    return " ".join(code)


def _variable(name: str) -> str:
    return "pt_" + re.sub(r"\W", "_", re.sub(r"^%(?=\d)", "", name))


def _split(text: str) -> list[str]:
    return [item.strip() for item in re.findall(r"(?:\{[^}]*\}|\[[^]]*\]|[^,])+", text) if item.strip()]


def _bits(kind: str) -> int:
    return _FLOATS[kind[:-2]] * 2 if kind.endswith("x2") else _FLOATS.get(kind) or int(kind[1:])


class _Instruction:
    """One statement. `names` are the registers that have been declared."""

    def __init__(self, text: str, names: set[str]) -> None:
        if not (parts := _STATEMENT.fullmatch(text)):
            raise ValueError
        self.names, self.guard, self.operands = names, parts["guard"], _split(parts["operands"])
        self.name, *words = "".join(parts["opcode"].split()).replace("::cta", "").lstrip(".").split(".")
        self.types = [word for word in words if word in _INTEGERS or word.removesuffix("x2") in _FLOATS]
        self.words = [word for word in words if word not in self.types and not _IDLE.fullmatch(word)]
        self.is_of_block = "cta" in words
        self.words += [word for word in words if word == "cluster" and self.name == "barrier"]  # where it is no scope

    def code(self) -> str:
        if self.name == "reg":
            return self.declare()
        method = _METHODS.get(self.name, _Instruction.arithmetic)
        code = f"{{ {method(self)} }}"
        if self.words:
            raise ValueError
        return f"if ({self.read(self.guard)}) {code}" if self.guard else code

    def take(self, *choices: str) -> str | None:
        """The first qualifier that is among the choices. One that nothing takes makes the statement unknown."""
        found = next((word for word in self.words if word in choices), None)
        if found:
            self.words.remove(found)
        return found

    def key(self) -> str:
        """The opcode, with all the qualifiers that are left."""
        key, self.words = ".".join([self.name, *self.words]), []
        return key

    def flags(self) -> list[str]:
        return [flag for flag in _FLAGS if self.take(flag)]

    # ------------------------------------------------------------------ operands

    def declare(self) -> str:
        names = []
        for operand in self.operands:
            stem, _, count = operand.rstrip(">").partition("<")
            names += [f"{stem}{number}" for number in range(int(count))] if count else [stem]
        if self.words:
            raise ValueError
        self.names.update(names)
        return f"pt::u64 {', '.join(map(_variable, names))};"

    def read(self, operand: str, kind: str = "") -> str:
        """An operand's bits."""
        if operand.startswith("!"):
            return f"!{self.read(operand[1:].strip())}"
        if operand in self.names:
            return _variable(operand)
        if operand in _SPECIAL:
            return f"pt::u64({_SPECIAL[operand]})"
        if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", operand):
            value = struct.unpack(">f" if len(operand) == 10 else ">d", bytes.fromhex(operand[2:]))[0]
            if _bits(kind or "b0") in (0, 4 * len(operand) - 8):
                return f"0x{operand[2:]}ull"
        elif kind in ("f32", "f64"):
            value = float(operand)
        elif _NUMBER.fullmatch(operand):
            return f"({operand.removesuffix('U')}ull)"
        else:
            raise ValueError
        return f"0x{struct.pack({'f32': '>f', 'f64': '>d'}[kind], value).hex()}ull"

    def write(self, operand: str, value: str) -> str:
        if operand == "_":
            return f"(void)({value});"
        if operand not in self.names:
            raise ValueError
        return f"{_variable(operand)} = {value};"

    def value(self, operand: str, kind: str, flags: list[str]) -> str:
        """An operand as a C integer, or as a double."""
        bits = self.read(operand, kind)
        return f"({_INTEGERS[kind]})({bits})" if kind in _INTEGERS else _decoded(kind, bits, flags)

    def address(self, operand: str, size: int) -> tuple[str, str]:
        """A statement that finds `pt_at`, and whether that is known to be in global memory."""
        base, sign, offset = re.sub(r"\s", "", operand).removeprefix("[").removesuffix("]").partition("+")
        at = f"{self.read(base)} + {self.read(offset)}" if sign else self.read(base)
        space = self.take("global", "shared")
        at = at if space in (None, "global") else f"from_shared({at})"
        return f"char* const pt_at = aligned({at}, {size});", str(space == "global").lower()

    # ------------------------------------------------------------------ instructions

    def arithmetic(self) -> str:
        (kind,), (result, *sources) = self.types, self.operands
        if kind not in _INTEGERS:
            return self.write(result, self.of_floats(kind, [self.read(source, kind) for source in sources]))
        key, registers = self.key(), dict(zip("ABCD", map(self.read, sources)))
        typed = {name.lower(): f"({_INTEGERS[kind]})({bits})" for name, bits in registers.items()}
        value = _OF_INTEGERS[key].format(T=_INTEGERS[kind], **registers, **typed)
        return self.write(result, value if key.endswith("wide") else f"({_INTEGERS[kind]})({value})")

    def of_floats(self, kind: str, sources: list[str], key: str = "") -> str:
        rounding, flags, single = self.take(*_ROUNDINGS) or "rn", self.flags(), kind.removesuffix("x2")
        template, lanes = _OF_FLOATS[key or self.key()], []
        for shift in range(0, _bits(kind), _bits(single)):
            values = {name: _decoded(single, f"{bits} >> {shift}", flags) for name, bits in zip("abc", sources)}
            value = template.format(F=f"pt::ptx::{single}", R=rounding, **values)
            lanes.append(f"{_encoded(single, value, rounding, flags)} << {shift}")
        return " | ".join(lanes)

    def move(self) -> str:
        (kind,), (result, source) = self.types, self.operands
        if result.startswith("{"):
            parts = _split(result[1:-1])
            writes = (self.write(part, f"pt_all >> {n * _bits(kind) // len(parts)}") for n, part in enumerate(parts))
            return f"const pt::u64 pt_all = {self.read(source)}; {' '.join(writes)}"
        if source.startswith("{"):
            parts = _split(source[1:-1])
            width = _bits(kind) // len(parts)
            fields = (f"pt::u64(({_INTEGERS[f'b{width}']}){self.read(p)}) << {n * width}" for n, p in enumerate(parts))
            return self.write(result, " | ".join(fields))
        return self.write(result, self.read(source, kind))

    def select(self) -> str:
        (kind,), (result, a, b, test) = self.types, self.operands
        return self.write(result, f"{self.read(test)} ? {self.read(a, kind)} : {self.read(b, kind)}")

    def compare(self) -> str:
        """`setp`, and `set`, whose truth is all ones or 1.0."""
        (*to, kind), (results, a, b, *other), flags = self.types, self.operands, self.flags()
        test = _COMPARISONS[self.take(*_COMPARISONS) or ""].format(
            a=self.value(a, kind, flags), b=self.value(b, kind, flags)
        )
        join = {"and": "&", "or": "|", "xor": "^"}[self.take("and", "or", "xor") or ""] if other else "&"
        truth = {"": "1", "u32": "~0u", "s32": "~0u", "f32": "0x3f800000"}["".join(to)]
        code = f"const bool pt_test = {test}, pt_other = {self.read(other[0]) if other else 'true'};"
        for result, sign in zip(results.split("|"), ("", "!")):
            code += self.write(result.strip(), f"({sign}pt_test {join} pt_other) * {truth}")
        return code

    def convert(self) -> str:
        (to, kind), (result, *sources) = self.types, self.operands
        to_whole, flags = self.take(*(f"{name}i" for name in _ROUNDINGS)), self.flags()
        rounding = to_whole[:-1] if to_whole else self.take(*_ROUNDINGS) or "rn"
        single, source = to.removesuffix("x2"), kind.removesuffix("x2")
        if source != kind:
            (bits,) = map(self.read, sources)
            values = [_decoded(source, f"{bits} >> {shift}", flags) for shift in (0, _bits(source))]
        else:  # the first of two operands gives the upper half
            values = [self.value(operand, kind, flags if kind == "f32" else []) for operand in reversed(sources)]
        if to in _INTEGERS:
            (value,), integer = values, _INTEGERS[to]
            if kind not in _INTEGERS:
                return self.write(result, f"to_integer<{integer}>({value}, pt::ptx::{kind}, {rounding})")
            return self.write(result, f"saturated<{integer}>({value})" if flags else f"({integer}){value}")
        if kind in _INTEGERS:
            values = [f"to_float({value}, pt::ptx::{to}, {rounding})" for value in values]
        values = [f"whole({value}, {rounding})" if to_whole else value for value in values]
        flags = [flag for flag in flags if flag != "ftz" or to == "f32"]
        lanes = (f"{_encoded(single, value, rounding, flags)} << {n * _bits(single)}" for n, value in enumerate(values))
        return self.write(result, " | ".join(lanes))

    def convert_address(self) -> str:
        (result, source), of_shared = self.operands, "to_shared" if self.take("to") else "from_shared"
        function = "" if self.take("global") else {"shared": of_shared}[self.take("shared") or ""]
        return self.write(result, f"{function}({self.read(source)})")

    def dot(self) -> str:
        (first, second), (result, *sources), part = self.types, self.operands, self.take("lo", "hi")
        a, b, c = map(self.read, sources)
        lanes = _INTEGERS[f"{first[0]}{16 if part else 8}"], _INTEGERS[f"{second[0]}8"]
        return self.write(result, f"dot<{', '.join(lanes)}>({a}, {b} >> {16 * (part == 'hi')}, {c})")

    def shuffle(self) -> str:
        (results, *sources), mode = self.operands, self.take("up", "down", "bfly", "idx") or ""
        (result, *in_range), (value, lane, limits, mask) = map(str.strip, results.split("|")), map(self.read, sources)
        where = f"&{self.read(in_range[0])}" if in_range else "nullptr"
        return self.write(result, f"shfl('{mode[0]}', {value}, {lane}, {limits}, {mask}, {where})")

    def reduce_warp(self) -> str:
        (kind,), (result, source, mask) = self.types, self.operands
        c_type, combined = _INTEGERS[kind], _UPDATES[self.take(*_UPDATES) or ""].format(a="a", b="b")
        combine = f"[]({c_type} a, {c_type} b) {{ return {combined}; }}"
        return self.write(result, f"redux<{c_type}>({self.read(mask)}, {self.read(source)}, {combine})")

    def access(self) -> str:
        """`ld` and `st`. A last operand, if there is one, is a cache policy."""
        (kind,), is_load = self.types, self.name == "ld"
        data, place = self.operands[:2] if is_load else self.operands[1::-1]
        parts, order = _split(data.strip("{}")), self.take(*_ORDERS)
        self.take(f"v{len(parts)}")
        c_type, size = _INTEGERS.get(kind) or _INTEGERS[f"b{_bits(kind)}"], _bits(kind) // 8
        code, is_global = self.address(place, size * len(parts))
        for number, part in enumerate(parts):
            at, value = f"pt_at + {number * size}", "old" if is_load else self.read(part, kind)
            made = f"{'load' if is_load else 'store'}<{c_type}>({at}, {is_global}{'' if is_load else f', {value}'})"
            if order:
                how = f"{int(is_load)}, {int(not is_load)}, pt::{_ORDERS[order]}"
                made = f"atomic(({c_type}*)({at}), {how}, [&]({c_type} old) {{ return {value}; }})"
            code += self.write(part if is_load else "_", made)
        return code

    def update(self) -> str:
        """`atom` and `red`."""
        (kind,), name, order = self.types, self.take(*_UPDATES) or "", self.take(*_ORDERS) or "relaxed"
        result, place, *sources = self.operands if self.name == "atom" else ("_", *self.operands)
        c_type = _INTEGERS.get(kind) or _INTEGERS[f"b{_bits(kind)}"]
        code, _ = self.address(place, _bits(kind) // 8)
        if kind in _INTEGERS:
            new = _UPDATES[name].format(a="old", **{n: self.value(s, kind, []) for n, s in zip("bc", sources)})
        else:
            new = self.of_floats(kind, ["old", self.read(sources[0], kind)], name)
        update = f"[&]({c_type} old) -> {c_type} {{ return {new}; }}"
        return code + self.write(result, f"atomic(({c_type}*)pt_at, true, true, pt::{_ORDERS[order]}, {update})")

    def barrier(self) -> str:
        if self.take("warp"):
            return f"pt::sync_warp({self.read(self.operands[0])});"
        function = "arrive_named" if self.take("arrive") else "wait_named"
        if self.operands == ["0"]:
            return "pt::numbered_sync(-1);"
        number, threads = map(self.read, self.operands)
        return f"pt::{function}({number}, {threads});"

    def fence(self) -> str:
        self.take("sc", "acq_rel", "gl")
        return f"pt::fence_{'block' if self.is_of_block else 'device'}();"

    def nothing(self) -> str:
        self.words = []
        return ""


def _decoded(kind: str, bits: str, flags: list[str]) -> str:
    return f"decode(pt::ptx::{kind}, {bits}{' >> 13' * (kind == 'tf32')}{', ftz' * ('ftz' in flags)})"


def _encoded(kind: str, value: str, rounding: str, flags: list[str]) -> str:
    return f"encode(pt::ptx::{kind}, {value}, {rounding}, {' | '.join(flags) or 0}){' << 13' * (kind == 'tf32')}"


_METHODS: dict[str, Callable[[_Instruction], str]] = {
    "mov": _Instruction.move,
    "selp": _Instruction.select,
    "cvt": _Instruction.convert,
    "cvta": _Instruction.convert_address,
    "shfl": _Instruction.shuffle,
    "redux": _Instruction.reduce_warp,
    "bra": lambda self: f"goto {_variable(self.operands[0])};",
    "trap": lambda self: 'pt::fail("the program\'s own code has trapped");',
    **dict.fromkeys(("set", "setp"), _Instruction.compare),
    **dict.fromkeys(("dp4a", "dp2a"), _Instruction.dot),
    **dict.fromkeys(("ld", "st"), _Instruction.access),
    **dict.fromkeys(("atom", "red"), _Instruction.update),
    **dict.fromkeys(("bar", "barrier"), _Instruction.barrier),
    **dict.fromkeys(("fence", "membar"), _Instruction.fence),
    **dict.fromkeys(("prefetch", "prefetchu", "nanosleep", "createpolicy", "pragma"), _Instruction.nothing),
}
