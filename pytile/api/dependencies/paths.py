"""The access paths in a function: which part of each global, variable and imported module its code can reach.

    cfg = model.config                      model .config .sizes [0]    read
    log.count += 1                  ->      model .config .eps          read
    return cfg.sizes[0] * f(cfg.eps)        log   .count                written
                                            f                           read

What a path ends at is read as a whole, since anything may be done with it. So a spelling that is not recognised
here only makes a path shorter, and more is watched. Order, branches and nested scopes are ignored in the same spirit.
"""

from __future__ import annotations

import ast
import dis
import re
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, Literal, NamedTuple

from pytile.frontend.imported import PerCode, nested_code
from pytile.frontend.source import inner_annotations


class Step(NamedTuple):
    kind: Literal["attribute", "item"]
    key: Any

    def __str__(self) -> str:
        return f".{self.key}" if self.kind == "attribute" else f"[{self.key!r}]"


class Path(NamedTuple):
    """If `writes`, the last step is assigned or counted up, and its value goes nowhere.

    With a `callee`, the value goes only to that function, as the argument at `position`.
    """

    steps: tuple[Step, ...] = ()
    writes: bool = False
    callee: Root | None = None
    position: int = 0


class Root(NamedTuple):
    """A module's name starts with a dot for each level of a relative import."""

    kind: Literal["global", "variable", "module"]
    name: str


class Uses(NamedTuple):
    paths: dict[Root, list[Path]]
    attributes: frozenset[str]  # every name that it takes from anything


# Each instruction becomes a letter, so that one pattern serves every release of Python. Capitals load and
# small letters store: Global, Variable, Attribute, Item, Constant, Module. H is `getattr` or `hasattr`, and K a call.
_LETTERS = {
    **dict.fromkeys(["LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"], "G"),
    **dict.fromkeys(["LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"], "V"),
    **dict.fromkeys(["LOAD_ATTR", "LOAD_METHOD"], "A"),
    **dict.fromkeys(["LOAD_CONST", "LOAD_SMALL_INT"], "C"),
    **dict.fromkeys(["BINARY_SUBSCR", "[]"], "I"),
    **dict.fromkeys(["INPLACE_ADD", "+="], "+"),
    **dict.fromkeys(["COPY", "SWAP", "DUP_TOP", "DUP_TOP_TWO", "ROT_TWO", "ROT_THREE"], "~"),
    **{"STORE_DEREF": "v", "STORE_GLOBAL": "g", "STORE_ATTR": "a", "STORE_SUBSCR": "i"},
    **{"IMPORT_NAME": "M", "IMPORT_FROM": "F", "POP_TOP": "P", "LOAD_SUPER_ATTR": "S"},
    **dict.fromkeys(["CALL", "CALL_FUNCTION"], "K"),
    **dict.fromkeys(["EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL"], ""),
}
_PATH = re.compile(
    r"""(?P<from_import> M (?:Fv)+ P )
      | H (?P<owner> [GV] (?:A|CI)* ) C C? K
      | (?P<path> [GHVM] (?:A|CI)* )
        (?: (?P<count> C\+[vg] )
          | (?P<attribute> a | ~ A C\+ ~ a )
          | (?P<item> C i | C ~+ I C\+ ~+ i )
          | (?P<alias> v ) )?
    """,
    re.VERBOSE,
)
_ARGUMENT = re.compile(r"[GV](?:A|CI)*|C")
_CALL = re.compile(rf"[GV](?=((?:{_ARGUMENT.pattern})+)K)")
_DECORATORS = frozenset({"prim_func", "macro", "kernel", "jit"})
_USES: tuple[PerCode[Uses], PerCode[Uses]] = PerCode(), PerCode()


def uses(function: FunctionType, is_traced: bool) -> Uses:
    """`is_traced` says that the front end rewrites it, and so evaluates the annotations in its body."""
    code, known = function.__code__, _USES[is_traced]
    return known.get(code) or known.put(code, _analyse(function, is_traced))


def global_names(function: FunctionType) -> list[str]:
    """The globals that a kernel's code or the annotations inside it may read."""
    return [root.name for root in uses(function, True).paths if root.kind == "global"]


def _tokens(code: CodeType) -> Iterator[tuple[str, Any]]:
    cells = code.co_cellvars + code.co_freevars
    for instruction in dis.get_instructions(code):
        kind, value = instruction.opname, instruction.argval
        if instruction.is_jump_target:  # as in `(f if c else g)(x)`, what is on the stack may have come another way
            yield ".", None
        if parts := "_FAST" in kind and re.findall("(LOAD|STORE)_FAST", kind):  # from 3.13, one or two at a time
            for part, name in zip(parts, value if isinstance(value, tuple) else (value,), strict=True):
                yield ("v" if part == "STORE" else "." if name in cells else "V"), name  # ".": a closure is being made
        elif kind == "LOAD_GLOBAL" and value in ("getattr", "hasattr"):
            yield "H", value
        elif letter := _LETTERS.get(instruction.argrepr if kind == "BINARY_OP" else kind, "."):
            yield letter, value
    yield ".", None


def _analyse(function: FunctionType, is_traced: bool) -> Uses:
    code = function.__code__
    tokens = [token for each in nested_code(code) for token in _tokens(each)]
    text = "".join(letter for letter, _ in tokens)
    paths: dict[Root, list[Path]] = defaultdict(list)
    aliases: list[tuple[Root, tuple[Step, ...], str]] = []
    attributes = {value for letter, value in tokens if letter in "AFSa"}
    passed = _passed(code, tokens, text)
    for found in _PATH.finditer(text):
        (start, tail), end = found.span("owner" if found["owner"] else "path" if found["path"] else 0), found.end()
        root = _root(tokens, start)
        if found["from_import"]:
            names = range(start + 1, end - 1, 2)
            aliases += [(root, (Step("attribute", tokens[at][1]),), tokens[at + 1][1]) for at in names]
            continue
        steps = tuple(
            Step("attribute", value) if letter == "A" else Step("item", value)
            for letter, value in tokens[start + 1 : tail]
            if letter != "I"
        )
        if found["owner"]:
            attributes.add(tokens[tail][1])
            paths[root].append(Path((*steps, Step("attribute", tokens[tail][1]))))
        elif found["alias"]:
            aliases.append((root, steps, tokens[tail][1]))
        elif found["attribute"]:
            paths[root].append(Path((*steps, Step("attribute", tokens[end - 1][1])), writes=True))
        elif found["item"]:
            paths[root].append(Path((*steps, Step("item", tokens[tail][1])), writes=True))
        elif not found["count"]:
            paths[root].append(passed.get((start, tail), Path())._replace(steps=steps))
    if Root("global", "super") in paths and code.co_argcount:  # it finds `self` in the frame
        paths[Root("variable", code.co_varnames[0])].append(Path())
    if is_traced or any(_DECORATORS.intersection(each.co_names + each.co_freevars) for each in nested_code(code)):
        local = {name for each in nested_code(code) for name in each.co_varnames + each.co_cellvars + each.co_freevars}
        for name, *rest in _annotated_names(function):
            attributes.update(rest)
            for kind in ("variable",) if name in local else ("variable", "global"):
                paths[Root(kind, name)].append(Path(tuple(Step("attribute", each) for each in rest)))  # type: ignore[arg-type]
    _resolve(aliases, paths, code.co_freevars)
    return Uses({root: list(dict.fromkeys(each)) for root, each in paths.items()}, frozenset(attributes))


def _passed(code: CodeType, tokens: list[tuple[str, Any]], text: str) -> dict[tuple[int, int], Path]:
    """By its span, each argument in a call such as `f(a.b, c, 1)`, where the code does not itself bind `f`."""
    own = {name for each in nested_code(code) for name in each.co_varnames + each.co_cellvars}
    own |= {name for letter, name in tokens if letter in "vg"}
    found: dict[tuple[int, int], Path] = {}
    for call in _CALL.finditer(text):
        callee, arguments = _root(tokens, call.start()), list(_ARGUMENT.finditer(text, *call.span(1)))
        if callee.name not in own and len(arguments) == tokens[call.end(1)][1]:
            found |= {each.span(): Path(callee=callee, position=at) for at, each in enumerate(arguments)}
    return found


def _root(tokens: list[tuple[str, Any]], at: int) -> Root:
    letter, name = tokens[at]
    if letter != "M":
        return Root("variable" if letter == "V" else "global", name)
    (_, level), (_, names) = tokens[at - 2 : at]
    return Root("module", "." * level + name if names else name.partition(".")[0])


def _resolve(
    aliases: list[tuple[Root, tuple[Step, ...], str]], paths: dict[Root, list[Path]], nonlocals: tuple[str, ...]
) -> None:
    """After `name = root.steps`, the paths from `name` continue that one. An alias of an alias is read as a whole."""
    names = {Root("variable", name) for _, _, name in aliases}
    for root, steps, name in aliases:
        if root in names or name in nonlocals:
            paths[root].append(Path(steps))
    for root, steps, name in aliases:
        if root not in names:
            continued = paths.get(Root("variable", name)) or [Path()]
            paths[root] += [path._replace(steps=steps + path.steps) for path in continued]


def _annotated_names(function: FunctionType) -> Iterator[list[str]]:
    """The dotted names in the annotations inside a function."""
    pending: list[ast.AST] = [*inner_annotations(function)]
    while pending:
        node, names = pending.pop(), list[str]()
        while isinstance(node, ast.Attribute):
            names.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name):
            yield [node.id, *names]
        else:
            pending += ast.iter_child_nodes(node)
