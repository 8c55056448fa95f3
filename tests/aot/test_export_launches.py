"""A kernel, its export in Python and its export in C make the same launches, byte for byte, and the same refusals."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import c_side
import exported_kernels
import kernels
import pytest
from c_side import CKernel, Recorder, Refused, Tensor, for_python

import pytile
import pytile.language as T
from pytile.core.options import Variant

A, B, C = 1 << 44, 1 << 45, 1 << 46  # addresses
STREAM = 0x7F12_3456_789A


@pytest.fixture
def gpu(cxx, monkeypatch):
    return Recorder(monkeypatch)


class Three:
    """The kernel, and its export from Python and from C."""

    def __init__(self, gpu, folder, kernel, outputs=(), arch="sm_90a", **options):
        self.gpu, self.kernel, self.outputs = gpu, kernel, outputs
        self.folder = pytile.export(kernel, folder / "export", arch=arch, **options)
        self.loaded = pytile.load_export(self.folder)
        with pytile.runtime.driver.get().device(0).current():
            self.c = CKernel(gpu, self.folder).load()

    def outcomes(self, *args, of=("kernel", "loaded", "c")):
        """For each of them, its launches, or the message of its refusal."""
        found = []
        for name in of:
            try:
                if name == "c":
                    self.c.call(*args, outputs=self.outputs, stream=STREAM)
                else:
                    getattr(self, name)(*for_python(args, STREAM))
                found.append(self.gpu.take())
            except (pytile.ArgumentError, pytile.KernelFault) as error:
                found.append((str(error), isinstance(error, pytile.KernelFault), self._launched()))
            except Refused as error:
                assert error.args[0] in (c_side.BAD_ARGUMENT, c_side.ASSERTION_FAILED), error
                found.append((error.args[1], error.args[0] == c_side.ASSERTION_FAILED, self._launched()))
        return found

    def _launched(self):
        """Python has by then cleared scratch of its own, which nobody sees."""
        return [each for each in self.gpu.take() if each[0] != "clear"]

    def agree(self, *args, **options):
        first, *others = self.outcomes(*args, **options)
        assert all(each == first for each in others), (args, first, others)
        return first

    def refuse(self, message, *args, **options):
        text, _, launches = self.agree(*args, **options)
        assert message in text and not launches

    def variant(self, *args):
        """The one that both forms of the export choose, where the kernel may have a more special one."""
        assert self.agree(*args, of=("loaded", "c"))
        return self.gpu.launches[-1].code.variant

    def c_refuses(self, message, *args, **options):
        with pytest.raises(Refused, match=message) as caught:
            self.c.launch(*args, **options)
        assert caught.value.args[0] == c_side.BAD_ARGUMENT and not self.gpu.take()


def test_a_scan_with_two_launches_and_a_workspace(gpu, tmp_path):
    three = Three(gpu, tmp_path, exported_kernels.scan(), [(2, "int32")], variants=[])
    for shape in (3, 4096), (1, 2500), (70000, 8):
        assert len(three.agree(Tensor(A, shape, "int32"), -5)) == 2
    x, y = Tensor(A, (2, 4096), "int32"), Tensor(B, (2, 4096), "int32")
    assert three.c.plan(x._replace(address=0), 0, ranks=[2]) == ([(2, 4096)], 256)
    three.refuse("`start` is 2147483648, which does not fit int32", x, 2**31)
    three.refuse("must have strides (4096, 1) (with n = 4096 from `x`), not (1, 2)", x._replace(strides=(1, 2)), 0)
    exports = dict(of=("loaded", "c"))
    three.refuse("`x` is empty, or its address or a stride is not", x._replace(address=A + 4), 0, **exports)
    three.refuse("no wide variant; `variants` left it out", Tensor(A, (2**15, 2**16), "int32"), 0, **exports)

    room = dict(workspace=C, nbytes=256)
    for message, bad in {
        "`x` is NULL": None,
        "`x` must have dtype PYTILE_INT32": x._replace(dtype="float32"),
        "`x` must be 2-dimensional, not 1": x._replace(shape=(8,)),
        "`x` has a negative extent": x._replace(shape=(2, -1)),
        "too large for any memory": x._replace(shape=(2**62, 2**62)),
        "the address of `x` is NULL": x._replace(address=0),
        "must be a multiple of 4": x._replace(address=A + 1),
        "`x` is not in memory that CUDA has allocated": x._replace(address=4096),
        "`x` is on cuda:1, but the kernel was loaded on cuda:0": x._replace(address=1 << 60),
    }.items():
        three.c_refuses(message, bad, 0, y, **room)
    for message, bad in {
        r"`y` must have shape \(2, 4096\), not \(2, 8\)": y._replace(shape=(2, 8)),
        "must be contiguous": y._replace(strides=(8192, 1)),
        "its address a multiple of 16": y._replace(address=B + 4),
        "`y` overlaps `x`": y._replace(address=A + 32752),
    }.items():
        three.c_refuses(message, x, 0, bad, **room)
    three.c_refuses("a workspace of 256 bytes, not 255", x, 0, y, workspace=C, nbytes=255)
    three.c_refuses("`workspace` overlaps `y`", x, 0, y, workspace=B, nbytes=256)

    with ThreadPoolExecutor(1) as pool:  # whose thread has no context, and is left with none
        assert pool.submit(lambda: (three.c.launch(x, 0, y, **room), gpu.current)).result() == (None, None)
    assert len(gpu.take()) == 2
    three.loaded = pickle.loads(pickle.dumps(three.loaded))
    three.agree(x, 1)


@pytest.mark.parametrize("capability, arch", [((9, 0), "sm_90a"), ((10, 0), "sm_100")])
def test_tensor_maps(cxx, monkeypatch, tmp_path, capability, arch):
    m, n, pitch = map(T.dynamic, ["m", "n", "pitch"])

    @T.prim_func
    def main(x: T.StridedTensor((m, n), (pitch, 1), "float16"), y: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), "float16")
            T.copy(x[0, 0], tile, prefer_instruction="tma")
            T.copy(tile, y, prefer_instruction="tma")

    gpu = Recorder(monkeypatch, capability)
    three = Three(gpu, tmp_path, pytile.compile(main, out_idx=1), [(2, "float16")], arch, variants=[])
    for shape, step in ((70, 72), 80), ((1, 40), 3), ((4096, 64), 1024):
        three.agree(Tensor(A, shape, "float16", (step, 1)))
    assert len(gpu.tensor_maps) > 6


def test_variants_and_strides(gpu, tmp_path):
    three = Three(gpu, tmp_path, pytile.compile(kernels.doubled_rows()))
    both = frozenset({0, 1})

    def at(x, y, shape=(2, 8)):
        return Tensor(A + 4 * x, shape), Tensor(A + 4 * y, shape)

    for args in (
        at(0, 16),
        at(16, 0),
        at(0, 12),
        at(0, 100, (2, 7)),
        at(1, 101),
        at(15, 1),
        at(0, 2**32, (2**15, 2**16)),
    ):
        assert three.agree(*args)
    assert three.variant(*at(1, 100)) == Variant(both)
    assert three.variant(*at(0, 4, (2, 7))) == Variant(both, aliased=True)
    assert three.variant(*at(0, 1, (2**15, 2**16))) == Variant(both, aliased=True, wide=True)
    assert three.agree(*at(0, 0, (0, 8)), of=("loaded", "c")) == []
    three.refuse("`y` must have shape (2, 8) (with m = 2 from `x`, n = 8", Tensor(A, (2, 8)), Tensor(B, (3, 8)))


def test_sizes_from_strides_and_multiples_and_a_tensor_that_is_not_used(gpu, tmp_path):
    m, half, step = map(T.dynamic, ["m", "half", "step"])

    @T.prim_func
    def main(
        x: T.StridedTensor((m, 4), (step, 1), "int8"),
        y: T.StridedTensor((2 * half + 1, 4), (step, 1), "int8"),
        spare: T.Tensor((m,), "int8"),
    ):
        with T.Kernel(m, threads=1) as row:
            y[half, 0] = x[row, 0]

    three = Three(gpu, tmp_path, pytile.compile(main), variants=["unaligned", "aliased"])

    def rows(address, count, step):
        return Tensor(address, (count, 4), "int8", (step, 1))

    three.agree(rows(A, 2, 16), rows(B, 7, 16), None)
    three.agree(rows(A, 2, 16), rows(B, 7, 16), Tensor(C, (2,), "int8"))
    assert three.variant(rows(A, 2, -16), rows(A - 32, 3, -16), None).aliased is False
    assert three.variant(rows(A, 2, -16), rows(A - 16, 3, -16), None).aliased is True
    three.refuse("`y` must have strides (16, 1)", rows(A, 2, 16), rows(B, 7, 32), None)
    three.refuse("`y` must have shape (7, 4) (with half = 3 from `y`)", rows(A, 2, 16), rows(B, 8, 16), None)
    three.refuse("`y` is broadcast", rows(A, 2, 0), rows(B, 7, 0), None)
    three.refuse("`spare` must have shape (2,)", rows(A, 2, 16), rows(B, 7, 16), Tensor(C, (3,), "int8"))
    assert three.variant(rows(A, 1, 5), rows(B, 7, 16), None)


def test_host_loops_floats_clusters_and_attributes(gpu, tmp_path, capfd):
    @T.prim_func
    def main(n: T.int64, step: T.int32, x: T.float32, h: T.float16, on: T.bool, y: T.Tensor((16,), "float32")):
        T.assume(step < 100)
        T.print(x, msg="x")
        assert n != 13, "unlucky"
        width = T.alloc_var("int64", init=2)
        scale = x / T.sqrt(T.cast(n, "float32"))
        for trip in T.serial(0, 9, step):
            if trip == 1:
                continue
            if width > 8:
                break
            with T.Kernel(width, threads=1, cluster_dims=2) as bx:
                T.pdl_sync()
                y[bx] = scale + h + trip
            width = width * 2
        while width < n:
            width = width * 3
        if on:
            with T.Kernel(n, threads=1, cluster_dims=2) as bx:
                y[0] = T.cast(width, "float32")
        else:
            with T.Kernel(2, threads=32) as bx:
                for _ in T.serial(step):
                    y[bx] = T.cast(T.cast(T.address_of(y[1]), "int64") % 5, "float32")
                    T.sync_grid()

    three, y = Three(gpu, tmp_path, pytile.compile(main), variants=["wide"]), Tensor(A, (16,))
    for n, step, on, launches in (100, 1, True, 4), (3, 0, False, 1), (0, 4, True, 3), (8, -1, True, 1):
        assert len(three.agree(n, step, 0.1, 1 / 3, on, y)) == 1 + launches
    assert three.agree(3, 0, 0.1, 1.0, False, y)[0][0] == "clear"  # the counter of the grid's barrier
    assert {id for each in gpu.launches for id in each.attributes} == {2, 6}
    three.refuse("not a multiple of cluster_dims=2", 5, 1, 0.1, 1.0, True, y)
    three.refuse("at least 4294967296 blocks", 2**32, 1, 0.1, 1.0, True, y)
    three.refuse("this assumption is false with step = 100", 2, 100, 0.1, 1.0, True, y)
    three.refuse("assertion failed: unlucky", 13, 1, 0.1, 1.0, False, y)
    capfd.readouterr(), c_side.ctypes.CDLL(None).fflush(None), capfd.readouterr()
    three.agree(2, 1, 0.25, 1.0, True, y), c_side.ctypes.CDLL(None).fflush(None)
    lines = capfd.readouterr().out.splitlines()
    assert len(lines) == 3 and len(set(lines)) == 1 and "0.25" in lines[0]


def test_arithmetic_that_needs_64_bits_or_passes_them(gpu, tmp_path):
    n = T.dynamic("n")

    @T.prim_func
    def main(x: T.Tensor((n,), "int8"), y: T.Tensor((n,), "int8")):
        with T.Kernel(n, threads=1) as i:
            y[i] = x[i * n * n // (n + 1) // (n + 2)]

    three = Three(gpu, tmp_path, pytile.compile(main), variants=["wide"])
    for size, wide in (16, False), (1290, False), (1291, True), (2**21, True):
        three.agree(Tensor(A, (size,), "int8"), Tensor(B, (size,), "int8"))
        assert gpu.launches[-1].code.variant.wide == wide
    three.refuse("with n = 2097153, this arithmetic", Tensor(A, (2**21 + 1,), "int8"), Tensor(B, (2**21 + 1,), "int8"))


def test_a_users_names_and_texts_stay_text(gpu, tmp_path):
    odd = '*/ "%s%n" \\ ??/ \n#error é\0 v0 {0} \udc80'
    size = T.dynamic(odd.replace(" ", "").replace("\n", ""))

    @T.prim_func
    def 数(int: T.Tensor((size,), "int8"), error: T.Tensor((size,), "int8"), NULL: T.int32, errno: T.int32, é: T.bool):
        assert NULL != errno, odd
        with T.Kernel(size, threads=1) as i:
            error[i] = int[i]

    three, x = Three(gpu, tmp_path, pytile.compile(数), variants=[]), Tensor(A, (16,), "int8")
    assert three.c.stem == "kernel" and three.agree(x, x._replace(address=B), 1, 2, True)
    for args in (x, Tensor(B, (3,), "int8"), 1, 2, True), (x, x._replace(address=B), 1, 1, True):
        (own, *_), (loaded, *_), (in_c, *_) = three.outcomes(*args)
        assert (
            "*/" in own
            and "\0" in own
            and own == loaded
            and in_c == own.replace("\0", "\\0").replace("\udc80", "\\udc80")
        )


def test_each_gpu_gets_the_latest_code_that_it_can_run(cxx, monkeypatch, tmp_path):
    gpu = Recorder(monkeypatch, (8, 9))
    three = Three(
        gpu, tmp_path, pytile.compile(kernels.add(8)), arch=["sm_80", "sm_86", "sm_90", "sm_90a"], variants=[]
    )
    args = [Tensor(address, (8,)) for address in (A, B, C)]
    for gpu.capability, arch in [((8, 9), "sm_86"), ((8, 0), "sm_80"), ((9, 0), "sm_90a")]:
        pytile.runtime.driver._start.cache_clear()
        three.c.load(), three.agree(*args, of=("loaded", "c"))
        assert gpu.launches[-1].code.target.arch == arch

    def refusals():
        pytile.runtime.driver._start.cache_clear()
        with pytest.raises(pytile.BackendError) as in_python:
            three.loaded(*for_python(args))
        with pytest.raises(Refused) as in_c:
            three.c.load()
        assert in_c.value.args[0] == c_side.WRONG_GPU and not three.c.handle
        return str(in_python.value), in_c.value.args[1]

    gpu.capability = 12, 0
    assert all("sm_80, sm_86, sm_90, sm_90a, which GPU 0 (sm_120) cannot run" in each for each in refusals())
    gpu.capability, gpu.version = (9, 0), 11080
    assert all("supports CUDA 11, which is too old for this export" in each for each in refusals())
    gpu.thread.contexts[-1] = None
    with pytest.raises(Refused, match="no CUDA context is current"):
        three.c.load()


def test_c_loads_no_damaged_cubin(gpu, tmp_path):
    three = Three(gpu, tmp_path, pytile.compile(kernels.add(8)), variants=["aliased"])
    three.c.unload()
    last = max(
        three.folder.glob("*.cubin"), key=lambda path: (three.folder / "main_kernel.c").read_text().index(path.name)
    )
    whole = last.read_bytes()
    for data in whole[:-1], whole + b"\0", b"", whole[:99] + bytes([whole[99] ^ 1]) + whole[100:], None:
        last.unlink() if data is None else last.write_bytes(data)
        with pytest.raises(
            Refused, match=f"{last.name} {'cannot be read' if data is None else 'is damaged'}"
        ) as caught:
            three.c.load()
        assert caught.value.args[0] == c_side.BAD_EXPORT and gpu.unloaded == len(gpu.modules)

    other = pytile.export(pytile.compile(kernels.add(9)), tmp_path / "other", arch="sm_90a", variants=[])
    header = (other / "main_kernel.h").read_text()
    (three.folder / "main_kernel.h").write_text(header)
    assert "is from another export" in c_side.run_compiler("-xc", "-E", three.folder / "main_kernel.c").stderr
    assert "two formats" in c_side.run_compiler("-xc", "-E", "-DPYTILE_EXPORT_FORMAT=2", other / "main_kernel.c").stderr


def test_a_loaded_kernel_has_the_quick_path(gpu, torch, tmp_path):
    gpu.pretend_torch_has_cuda(torch)
    kernel = pytile.compile(kernels.doubled_rows())
    loaded = pytile.load_export(pytile.export(kernel, tmp_path / "export", variants=["unaligned"]))
    memory = torch.empty(100, device="cuda:0")
    calls = [(memory[x : x + 16].view(2, 8), memory[y : y + 16].view(2, 8)) for x, y in ((0, 16), (1, 33), (0, 33))]
    for args in calls:
        loaded(*args)
    thorough, loaded._prepare = gpu.take(), None
    for args in calls:
        loaded(*args)
    assert gpu.take() == thorough
    del loaded._prepare
    with pytest.raises(pytile.ArgumentError, match="has no aliased variant"):
        loaded(calls[0][0], calls[0][0])


def test_a_variant_that_does_not_compile_is_left_out(gpu, tmp_path, monkeypatch, caplog):
    def refusing(program, target, variant, options, lower=pytile.lower.lower):
        if variant.aliased:
            raise pytile.CompileError("no room")
        return lower(program, target, variant, options)

    monkeypatch.setattr(pytile.lower, "lower", refusing)
    three, x = Three(gpu, tmp_path, pytile.compile(kernels.add(8)), variants="aliased"), Tensor(A, (8,))
    three.refuse("no aliased variant; it did not compile: no room", x, x, x, of=("loaded", "c"))
    assert "may refuse aliased calls: no room" in caplog.text


def test_outputs_come_in_the_order_of_the_return(gpu, tmp_path):
    @pytile.kernel
    def two(x: T.Tensor((), "int8")):
        y, z = T.empty((), "int8"), T.empty((), "int8")
        with T.Kernel(1, threads=1):
            y[()], z[()] = x[()], 1
        return z, x, y

    three = Three(gpu, tmp_path, two.compile(), variants=[])
    x, y, z = (Tensor(address, (), "int8") for address in (A, gpu.START, gpu.START + 256))
    wanted = three.agree(x, of=("kernel", "loaded"))
    three.c.launch(x, z, y, stream=STREAM)
    assert gpu.take() == wanted
