"""Editors and type checkers read the source without running it: each `T.*` name must explain itself there."""

import ast
import functools
import inspect

import pytest
from support import ROOT

import pytile.language as T


@functools.cache
def statements(module):
    path = ROOT.joinpath(*module.split("."))
    return ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")).body


def definition(module, name):
    """The `def`, `class` or assignment that a name leads to through imports and aliases, and its docstring."""
    body = statements(module)
    for node, following in reversed(list(zip(body, [*body[1:], None]))):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)) and node.name == name:
            return node, ast.get_docstring(node)
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return definition(node.module, alias.name)
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) == name:
            if isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant):
                return node, following.value.value
            return definition(module, node.value.id) if isinstance(node.value, ast.Name) else (node, None)
    pytest.fail(f"give `{name}` a def, a class or an assignment of its own in {module}")


@pytest.mark.parametrize("name", T.__all__)
def test_a_name_has_a_docstring_and_a_typed_signature(name):
    thing, (node, docstring) = getattr(T, name), definition("pytile.language", name)
    assert docstring and inspect.getdoc(thing)
    if inspect.isfunction(thing):
        assert isinstance(node, ast.FunctionDef), "a function that another one makes has no signature in an editor"
        signature = inspect.signature(thing)
        written = [each for each in ast.walk(node.args) if isinstance(each, ast.arg)]
        assert {each.arg for each in written} == set(signature.parameters)
        assert node.returns and all(each.annotation for each in written)


def test_the_package_is_marked_as_typed():
    assert (ROOT / "pytile" / "py.typed").exists()
