"""What a launch passes for a tensor map, when it asks the driver for one, and which calls can have one."""

import ctypes

import pytest

import pytile
import pytile.language as T
from pytile import backends, ir
from pytile.core import dtypes
from pytile.runtime import hostcode, tensormaps


def launcher_of_maps(shape, strides, sizes=()):
    """A function that launches with a pointer, a map, a scalar and a map; and the encodings that it has asked for."""
    x, n = ir.Buffer("x", dtypes.float16, shape, "global", strides), ir.Var("n")
    wide, narrow = (ir.TensorMap(x, (1,) * (len(shape) - 2) + (8, row), row * 2) for row in (64, 16))
    arguments = ir.Argument(x, x), ir.Argument(wide, x), ir.Argument(n, n), ir.Argument(narrow, x)
    function = ir.Function("k", 32, ir.Var("t"), (), 0, (), frozenset())
    run = hostcode.runner(ir.Program("f", (x, n), sizes, (ir.Launch(function, (ir.ONE,) * 3, arguments),)))
    encoded, received = [], []

    def encode(address, itemsize, dims, strides, box, swizzle):
        encoded.append((address, itemsize, list(dims), list(strides), list(box), swizzle))
        return bytes([len(encoded) % 256]) * 128

    def launch(config, handle, params, extra):
        slots = (ctypes.c_uint64 * 4).from_address(params.value)
        assert slots[1] % 64 == slots[3] % 64 == 0
        received[:] = map(ctypes.string_at, slots, (8, 128, 4, 128))
        return 0

    def call(address, *values):
        run({n: 7, **dict(zip(sizes, values))}, {x: address}, 0, hostcode.Launcher([function], launch, encode=encode))
        return received

    return call, encoded


def test_a_map_is_passed_by_value_and_encoded_once_for_each_geometry():
    rows, pitch = ir.Var("rows"), ir.Var("pitch")
    call, encoded = launcher_of_maps((rows, ir.const(100)), (pitch, ir.ONE), (rows, pitch))
    first = [(4096).to_bytes(8, "little"), b"\1" * 128, b"\7\0\0\0", b"\2" * 128]
    assert call(4096, 30, 104) == first
    assert encoded == [(4096, 2, [100, 30], [208], [64, 8], 128), (4096, 2, [100, 30], [208], [16, 8], 32)]
    for number, geometry in enumerate([(8192, 30, 104), (4096, 31, 104), (4096, 30, 112)]):
        assert call(*geometry)[1] == bytes([3 + 2 * number]) * 128
    assert call(4096, 30, 104) == first and len(encoded) == 8


def test_old_maps_are_forgotten(monkeypatch):
    monkeypatch.setattr(tensormaps, "_REMEMBERED", 2)
    call, encoded = launcher_of_maps((ir.const(8), ir.const(64)), (ir.const(64), ir.ONE))
    for address in (16, 32, 48, 16):
        call(address)
    assert len(encoded) == 8


def test_an_axis_of_one_gets_a_stride_that_the_driver_accepts():
    call, encoded = launcher_of_maps(tuple(map(ir.const, (1, 3, 1, 100))), tuple(map(ir.const, (-5, 256, 3, 1))))
    call(4096)
    assert encoded[0][2:4] == ([100, 1, 3, 1], [208, 512, 1536])


def test_the_driver_gets_every_field_in_its_own_context(fake_gpu):
    device = backends.choose(1).device
    assert len(device.encode_tensor_map(2**40, 8, [10, 2**32], [2**33], [8, 4], 64)) == 128
    assert fake_gpu.tensor_maps == [(2**40, 8, [10, 2**32], [2**33], [8, 4], 64)] and fake_gpu.current is None
    with pytest.raises(pytile.BackendError, match="cuTensorMapEncodeTiled failed"):
        device.encode_tensor_map(8, 2, [64], [], [64], 0)


def test_the_number_of_sms(fake_gpu, monkeypatch):
    assert backends.choose().sm_count == 6
    monkeypatch.setenv("PYTILE_BACKEND", "emulate")
    assert backends.choose().sm_count == 4


def test_empty_and_broadcast_tensors_are_unaligned_on_the_fast_path_too(fake_gpu, torch, monkeypatch):
    rows, pitch = T.dynamic("rows, pitch")

    @T.prim_func
    def main(x: T.StridedTensor((rows, 8), (pitch, 1), "float32"), y: T.Tensor((8,), "float32")):
        with T.Kernel(1, threads=32):
            T.copy(x[1, :], y)

    @T.prim_func
    def made(x: T.Tensor((rows, 8), "float32"), y: T.Tensor((rows, 8), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((8, 8), "float32")
            T.copy(x[0, 0], tile, prefer_instruction="tma")  # so the variants' binaries differ, as the mock needs
            T.copy(tile, y[0, 0])

    fake_gpu.pretend_torch_has_cuda(torch)
    x, y = torch.zeros((4, 8), device="cuda:0"), torch.zeros(8, device="cuda:0")
    kernel, allocating = pytile.compile(main), pytile.compile(made, out_idx=1)
    for _ in range(2):
        for given, unaligned in [(x, set()), (x[:1].expand(4, 8), {0}), (x[:0], {0})]:
            kernel(given, y)
            assert fake_gpu.launches[-1].code.variant.unaligned == unaligned
        for given, unaligned in [(x, set()), (x[:0], {0, 1})]:
            allocating(given)
            assert fake_gpu.launches[-1].code.variant.unaligned == unaligned
    monkeypatch.delattr(pytile.JITKernel, "_run")
    kernel(x[:1].expand(4, 8), y)
    allocating(x[:0])


def test_repeats_of_a_kernel_with_maps_skip_the_checks_and_the_driver(fake_gpu, torch, monkeypatch):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(x: T.Tensor((rows, 64), "float32"), y: T.Tensor((rows, 64), "float32")):
        with T.Kernel(T.ceildiv(rows, 16)) as b:
            tile, landed = T.alloc_shared((16, 64), "float32"), T.alloc_barrier(128)
            T.tma_copy(x[b * 16, 0], tile, barrier=landed)
            T.barrier_arrive(landed)
            T.barrier_wait(landed, 0)
            T.copy(tile, y[b * 16, 0], disable_tma=True)

    fake_gpu.pretend_torch_has_cuda(torch)
    kernel, (x, y) = pytile.compile(main), (torch.zeros((40, 64), device="cuda:0") for _ in range(2))
    kernel(x, y)
    monkeypatch.delattr(pytile.JITKernel, "_run")
    fake_gpu.tensor_maps.clear()  # the fast path remembers its own
    for count, encodings in [(40, 1), (20, 2), (40, 2)]:
        x += 1
        kernel(x[:count], y[:count])
        assert torch.equal(x[:count], y[:count]) and len(fake_gpu.tensor_maps) == encodings
