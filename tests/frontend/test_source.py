"""Capturing source, resolving annotations, and binding parameters."""

import gc
import importlib.util
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tracing import assert_refused, device, find, host, run_cell

import pytile
import pytile.language as T
from pytile import ir
from pytile.frontend import KernelFunction, TensorSpec


def spec(*shape, dtype=T.float32, strides=None):
    dense = tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape)))
    return TensorSpec(shape, dtype, strides or dense)


def import_file(path, text):
    path.write_bytes(text.encode())
    module_spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    return module


AWKWARD = '''import pytile.language as T
def make(größe):
\t@T.prim_func
\tdef noyau(
\t\tausgabe: T.Tensor((größe,), "int32"),
\t):
\t\t"""A docstring
that is not indented."""
# nor is this comment
\t\twith T.Kernel(1) as блок:
\t\t\tπ = блок + 3; ausgabe[(
0)] = π
\treturn noyau
'''


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_tabs_line_ends_and_names_outside_ascii(tmp_path, newline):
    main = import_file(tmp_path / "awkward.py", AWKWARD.replace("\n", newline)).make(4)
    (kernel,), (let,), (store,) = (find(main, kind) for kind in (ir.Kernel, ir.Let, ir.Store))
    assert (kernel.name, kernel.blocks[0].name, let.var.name, store.buffer.name) == ("noyau", "блок", "π", "ausgabe")
    assert (let.loc.line, let.loc.text[let.loc.column : let.loc.end_column]) == (11, "π = блок + 3")
    assert store.loc.text[store.loc.column : store.loc.end_column] == "ausgabe[("


def test_a_factory_keeps_its_source_when_the_file_changes(tmp_path):
    text = "import pytile\n" + AWKWARD.replace("def make", "@pytile.jit\ndef make")
    module = import_file(tmp_path / "edited.py", text)
    (tmp_path / "edited.py").write_text("# gone\n")
    assert module.make.__wrapped__(4).program.name == "noyau"


def test_cells_that_differ_only_in_an_annotation_are_kept_apart():
    cell = "@T.prim_func\ndef main(x):\n    x: T.Tensor(({},), 'int32')\n"
    assert [run_cell(cell.format(n))["main"].program.params[0].extents for n in (4, 5)] == [(4,), (5,)]


POSTPONED = """from __future__ import annotations
n, kind = 999, "float64"
def outer(n, kind):
    def factory():
        @T.prim_func
        def main(x: T.Tensor([n for _ in "ab"], kind), y, k: T.int8):
            y: T.Tensor((n + 1,), kind)
        return main
    return factory() if AT_ONCE else factory
"""


def test_postponed_annotations_see_enclosing_functions_and_not_globals():
    x, y, k = run_cell(POSTPONED, AT_ONCE=True)["outer"](3, "int16").program.params
    assert (x.extents, x.dtype, y.extents, y.dtype, k.dtype) == ((3, 3), "int16", (4,), "int16", "int8")


def test_a_name_that_postponed_annotations_lost_is_refused():
    factory = run_cell(POSTPONED.replace('[n for _ in "ab"]', "n"), AT_ONCE=False)["outer"](3, "int16")
    with pytest.raises(pytile.CompileError, match="`n` belongs to a function that has returned"):
        factory()


def test_functions_without_source_are_refused():
    namespace = {}
    exec("def main(): pass", namespace)
    for function in (namespace["main"], lambda: None):
        with pytest.raises(pytile.CompileError, match="cannot find the source"):
            T.prim_func(function)


def test_every_statement_has_a_location_and_buffers_have_their_names():
    main = device("""
        tile, count = T.alloc_shared(8, "int32"), T.alloc_var("int32")
        T.copy(x, tile)
        if t > n:
            return
        while count < 3:
            count += tile[0]
    """)
    assert all(stmt.loc.end_column > stmt.loc.column > 0 for stmt in find(main, ir.Stmt))
    assert [stmt.buffer.name for stmt in find(main, ir.Allocate)] == ["tile", "count"]


def test_an_error_in_a_macro_points_into_the_macro():
    @T.macro
    def broken(x):
        x[0, 0] = 1

    with pytest.raises(pytile.CompileError, match=r"x\[0, 0\] = 1\n +\^{11}$"):
        device("broken(y)", broken=broken)


def test_threads_trace_at_once():
    def stores(count):
        return len(find(device(f"for k in [0] * {count}:\n    y[t] = x[t]"), ir.Store))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(stores, range(300, 308))) == list(range(300, 308))


def test_a_value_cannot_move_between_programs():
    kept = []
    device("kept.append(t + 1)", kept=kept)
    assert_refused(lambda body: device(body, kept=kept), "y[0] = kept[0]", "outside the block")


def test_a_kernel_keeps_no_array_of_its_defining_frame():
    cell = """from __future__ import annotations
def make(x):
    @pytile.kernel
    def main(x):
        x: T.Tensor(4, x.dtype)
    return main
"""
    array = np.zeros(4)
    kernel, alive = run_cell(cell)["make"](array), weakref.ref(array)
    del array
    gc.collect()
    assert kernel is not None and alive() is None


def test_parameters_are_classified_and_ordered():
    def mixed(a, scale: T.float32, b: T.Tensor((4,), "int8"), c, k, block: int = 32, bias=None):
        c: T.Tensor[(block,), a.dtype]
        k: T.int64
        return [T.empty(len(a), a.ndim, dtype=a.dtype), b]

    function = KernelFunction(mixed)
    assert (function.scalar_parameters, function.tensor_parameters) == ({"scale", "k"}, {"b", "c"})
    program, returns = function.trace({"a": spec(5, 3, strides=(1, 5)), "bias": None})
    assert [param.name for param in program.params] == ["a", "scale", "b", "c", "k"]
    assert program.params[0].strides == (ir.const(1), ir.const(5))
    assert (returns, [result.extents for result in program.results]) == ("list", [(5, 2), (4,)])


def test_factories_are_recognised():
    def direct():
        @T.prim_func
        def main():
            pass

        return main

    def indirect():
        return direct()

    def eager(x):
        return T.empty(x.shape, x.dtype)

    assert [KernelFunction(each).is_factory for each in (direct, indirect, eager)] == [True, True, False]


def sized(a, b, turned=False):
    M, K = T.const("M, K")
    half = max(K // 2, 1)
    b: T.Tensor((half,), "float32")
    shape = (K, M) if turned else (M, K)
    a: T.Tensor(shape, "float32")
    return T.empty((M, half), "float32")


def test_const_sizes_are_plain_ints_before_their_annotation():
    trace = KernelFunction(sized).trace
    assert trace({"a": spec(6, 10), "b": spec(5)}).program.results[0].extents == (6, 5)
    assert trace({"a": spec(6, 10), "b": spec(3), "turned": True}).program.results[0].extents == (10, 3)
    assert trace({}, {"M": 2, "K": 8}).program.results[0].extents == (2, 4)
    with pytest.raises(pytile.CompileError, match="`K` has no value"):
        trace({}, {"M": 2})
    with pytest.raises(pytile.ArgumentError, match="`N`"):
        trace({}, {"M": 2, "K": 8, "N": 1})


@pytest.mark.parametrize("b", [spec(4), spec(5, 1), spec(5, dtype=T.int32), spec(5, strides=(2,)), "text"], ids=str)
def test_an_argument_that_contradicts_its_annotation_is_named(b):
    with pytest.raises(pytile.ArgumentError, match="`b` must"):
        KernelFunction(sized).trace({"a": spec(6, 10), "b": b})


def test_dynamic_sizes_are_one_by_name():
    rows = T.dynamic("rows")

    @T.prim_func
    def main(x: T.Tensor((rows + 1,), "int32"), y: T.Tensor((T.dynamic("k"),), "int32"), rows: T.int32):
        twice = T.dynamic("k") * 2
        assert y.shape == (T.dynamic("k"),)
        return T.empty((twice, rows), "int32")

    _, y, scalar = main.program.params
    assert main.program.sizes == (scalar, y.shape[0])
    assert main.program.results[0].shape == (y.shape[0] * 2, scalar)


@pytest.mark.parametrize(
    "body, words",
    [
        ("k = x[0]", "tensor `x`"),
        ("y[0] = 1", "tensor `y`"),
        ("T.copy(x, y)", "tensor `x`"),
        ("T.alloc_shared(4, 'int32')", "runs on the device"),
        ("for i in T.Parallel(4): #!\n    pass", "runs on the device"),
        ("T.get_thread_binding()", "runs on the device"),
        ("if n:\n    z = T.empty(4, 'int32')", "top level"),
        ("k = T.alloc_var('int32', 4)\nz = T.empty(k, 'int32')", "must be made of constants"),
        ("k = T.dynamic('k') + n", "no argument gives the dynamic size `k`"),
        ("k = T.const('k')", "`k` has no value"),
        ("k: T.int32", "is not one"),
        ("x: T.Tensor((8,), 'int32')", "once"),
        ("z = T.Tensor((9,), 'int32', x.data)", "has only 32"),
        ("k = T.alloc_var('int32')\nwith T.Kernel(1):\n    k = 1", "host's variable"),
        ("with T.Kernel(2) as b:\n    pass\nk = b + 1", "outside the block"),
        ("with T.Kernel(1):\n    with T.Kernel(1): #!\n        pass", "inside another"),
        ("with T.Kernel(1, 1, 1, 1): #!\n    pass", "1 to 3 extents"),
        ("with T.Kernel(n / 2): #!\n    pass", "must be an integer"),
        ("with T.Kernel(1, threads=(32, 33)): #!\n    pass", "not 32 x 33"),
        ("with T.Kernel(1, threads=n): #!\n    pass", "constant integer"),
    ],
)
def test_mistakes_in_host_code(body, words):
    assert_refused(host, body, words)


def test_a_prim_func_needs_annotations_and_returns_only_tensors():
    assert_refused(run_cell, "@T.prim_func\ndef main(x): #!\n    pass", "annotate the parameter `x`")
    with pytest.raises(pytile.CompileError, match="returns whole tensors"):
        host("return n")
