"""The kernels of probe_hopper.cu, and recording what an sm_90 GPU makes of them. record_hardware.py runs this."""

import ctypes
import json
import os
import time
from math import prod
from typing import NamedTuple

import numpy as np
from record_hardware import FORMATS, HERE, checked, compile_probe, noise

RECORDING = "recording_hopper.json"
SHARED_BYTES = 24 << 10
PATIENCE = 10  # seconds for one kernel
C_NAMES = {"f16": "pt::half", "bf16": "pt::bfloat16", "tf32": "float", "s8": "pt::i8", "u8": "pt::u8"}
C_NAMES |= {"e4m3": "pt::e4m3", "e5m2": "pt::e5m2"}


class Map(NamedTuple):
    """What cuTensorMapEncodeTiled takes after the address: the fastest axis is first, and strides are in bytes."""

    itemsize: int = 4
    dims: tuple = (4,)
    strides: tuple = ()
    box: tuple = (4,)
    swizzle: int = 0


class Probe(NamedTuple):
    body: str
    words: np.ndarray  # the input
    output_words: int
    map: Map = Map()
    maps_output: bool = False
    threads: int = 32
    cluster: int = 1
    definitions: str = ""


def load(map, *at, skip=0):
    size = prod(map.box) * map.itemsize
    body = f"probe_load(map, out, {size}, {skip}, {', '.join(str(c) for c in at)});"
    return Probe(body, noise("tensor", 2048), (skip + size) // 4, map)


def store(map, *at):
    return Probe(f"probe_store(map, in, {', '.join(str(c) for c in at)});", noise("tile", 1024), 512, map, True)


def operand_words(name, seed, count):
    """Any integers; but floats so small that no order of summation rounds, with noise in the bits that tf32 drops."""
    if name in ("s8", "u8"):
        return noise(seed, count)
    halves = noise(seed, count * 4 // np.dtype(FORMATS[name]).itemsize) % 15
    words = (halves.astype(np.float32) / 2 - 3.5).astype(FORMATS[name]).view(np.uint32)
    return words | noise("low", count) & 0x1FFF if name == "tf32" else words


def define_wgmma(name, n, a, b, in_registers=False, turned_a=False, turned_b=False):
    """The PT_DEFINE_WGMMA of one shape."""
    integers, size, count = a in ("s8", "u8"), np.dtype(FORMATS[a]).itemsize, n // 2
    left = [f'"r"(a[{i}])' for i in range(4)] if in_registers else ['"l"(a)']
    slots = [f"%{i}" for i in range(count + len(left) + 2)]
    tail = [] if integers else [1, 1]
    if size == 2:
        tail += [int(turned_b)] if in_registers else [int(turned_a), int(turned_b)]
    left_slots = "{" + ", ".join(slots[count:-2]) + "}" if in_registers else slots[count]
    operands = ", ".join(["{" + ", ".join(slots[:count]) + "}", left_slots, slots[-2], "p", *map(str, tail)])
    shape = f"m64n{n}k{32 // size}.{'s32' if integers else 'f32'}.{a}.{b}"
    text = f"{{ .reg .pred p; setp.ne.b32 p, {slots[-1]}, 0; wgmma.mma_async.sync.aligned.{shape} {operands}; }}"
    outputs = ", ".join(f'"+{"r" if integers else "f"}"(d[{i}])' for i in range(count))
    types = f"{C_NAMES[a]}, {C_NAMES[b]}, {'int' if integers else 'float'}"
    return (
        f"PT_DEFINE_WGMMA({name}, {n}, {types}, {'pt::ptr<unsigned>' if in_registers else 'pt::u64'}, {int(turned_a)}, "
        f'{int(turned_b)}, "{text}" : {outputs} : {", ".join(left)}, "l"(b), "r"((int)accumulate))\n'
    )


def wgmma(a, b, n, span, majors):
    """`majors` has a letter for A and one for B: k for K-major, t for turned, r for registers."""
    name = f"wgmma_{a}_{b}_n{n}_span{span}_{majors}"
    flags = majors[0] == "r", majors[0] == "t", majors[1] == "t"
    shape = f"{n}, {'int' if a in ('s8', 'u8') else 'float'}, {span}, {', '.join(str(int(flag)) for flag in flags)}"
    body = f"probe_wgmma<{shape}, {name}_step_type>(in, out);"
    words = np.concatenate([operand_words(a, "a", 2048), operand_words(b, "b", 4096)])
    definitions = define_wgmma(f"{name}_step", n, a, b, *flags) + f"STEP({name}_step)\n"
    return name, Probe(body, words, 128, threads=128, definitions=definitions)


def probes():
    """Each kernel by name."""
    spans = (0, 32, 64, 128)
    found = {f"copy_async_if_{4 * n}": Probe(f"probe_copy_async_if<{n}>(in, out);", noise("copy", 128), 32 * n)
             for n in (1, 2, 4)}  # fmt: skip
    found["stmatrix"] = Probe("probe_stmatrix(in, out);", noise("rows", 128), 128)
    for span in spans:
        width = (span or 48) // 2
        matrix = Map(2, (75, 13), (160,), (width, 10), span)  # its rows end within 16 bytes
        found[f"load_span{span}"] = load(matrix, 8, 1)
        found[f"load_span{span}_overhang"] = load(matrix, 64, 7)
        found[f"load_span{span}_negative"] = load(matrix, -8, -3)
        found[f"store_span{span}"] = store(Map(2, (72, 12), (160,), (width, 10), span), 8, 1)
        found[f"store_span{span}_clipped"] = store(Map(2, (67, 11), (160,), (width, 10), span), 56, 2)
    found["load_outside"] = load(Map(4, (8, 4), (32,), (8, 4)), 8, 4)
    found["load_rank1"] = load(Map(1, (41,), (), (48,)), 16)
    found["load_rank3"] = load(Map(8, (7, 5, 3), (64, 384), (4, 3, 2), 32), 4, 3, 1)
    found["load_rank5"] = load(Map(4, (8, 3, 3, 2, 2), (32, 96, 288, 576), (4, 2, 2, 2, 2)), 4, 2, -1, 0, 1)
    found["store_rank3"] = store(Map(4, (9, 5, 3), (48, 288), (8, 3, 2), 32), 4, 3, 2)
    shapes = [("f16", "f16", 128, span, majors) for span in spans for majors in ("kk", "kt", "tk", "tt", "rk", "rt")]
    shapes += [("bf16", "bf16", 64, span, majors) for span in spans for majors in ("kk", "tt", "rt")]
    for a, b in (("tf32", "tf32"), ("e4m3", "e4m3"), ("e5m2", "e5m2"), ("s8", "s8"), ("u8", "u8")):
        shapes += [(a, b, 24, span, "kk") for span in spans] + [(a, b, 24, 128, "rk")]
    shapes += [(a, b, 8, 64, "kk") for a, b in (("e4m3", "e5m2"), ("e5m2", "e4m3"), ("s8", "u8"), ("u8", "s8"))]
    shapes += [("f16", "f16", n, span, majors) for n, span in ((8, 0), (256, 64)) for majors in ("kk", "rt")]
    found |= dict(wgmma(*shape) for shape in shapes)
    pair = Map(4, (32, 14), (128,), (16, 8), 64)
    found["multicast"] = Probe("probe_multicast(map, out);", noise("tensor", 512), 768, pair, cluster=2)
    found["load_within_a_swizzle_pattern"] = load(Map(2, (64, 8), (128,), (64, 8), 128), 0, 0, skip=384)
    return found


def source(probes):
    text = (HERE / "probe_hopper.cu").read_text(encoding="utf-8")
    for name, probe in probes.items():
        cluster = f"__cluster_dims__({probe.cluster}, 1, 1) " if probe.cluster > 1 else ""
        text += f'{probe.definitions}extern "C" __global__ void {cluster}{name}'
        text += f"(const __grid_constant__ pt::TensorMap map, In in, Out out) {{ {probe.body} }}\n"
    return text


def encode(address, map):
    """The driver's 128 bytes, at the multiple of 128 that it wants."""
    memory, rank = np.zeros(256, np.uint8), len(map.dims)
    encoded = memory[-memory.ctypes.data % 128 :][:128]
    kind, swizzle = {1: 0, 2: 1, 4: 2, 8: 4}[map.itemsize], (0, 32, 64, 128).index(map.swizzle)
    wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
    tensor = kind, rank, ctypes.c_void_p(address), wide(*map.dims), wide(*map.strides)
    tile = narrow(*map.box), narrow(*[1] * rank), 0, swizzle, 0, 0
    checked([ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled(ctypes.c_void_p(encoded.ctypes.data), *tensor, *tile)])
    return encoded


def run(module, name, probe):
    """The output of one kernel, or None if it does not end."""
    import torch
    from cuda.bindings import driver

    words = torch.from_numpy(probe.words.view(np.int32).copy()).cuda()
    result = torch.zeros(probe.output_words, dtype=torch.int32, device="cuda")
    map = encode((result if probe.maps_output else words).data_ptr(), probe.map)
    pointers = np.array([words.data_ptr(), result.data_ptr()], np.uint64)
    slots = np.array([map.ctypes.data, pointers.ctypes.data, pointers.ctypes.data + 8], np.uint64)
    function = checked(driver.cuModuleGetFunction(module, name.encode()))
    shape = probe.cluster, 1, 1, probe.threads, 1, 1
    checked(driver.cuLaunchKernel(function, *shape, SHARED_BYTES, 0, slots.ctypes.data, 0))
    deadline = time.monotonic() + PATIENCE
    while not torch.cuda.default_stream().query():
        if time.monotonic() > deadline:
            return None
    return result.cpu().numpy()


def record(path):
    """The file is written after each kernel, since a fault on the GPU ends all the rest."""
    import torch
    from cuda.bindings import driver

    if torch.cuda.get_device_capability() != (9, 0):
        return print(f"{path.name} needs an sm_90 GPU, and was not recorded")
    found = probes()
    module = checked(driver.cuModuleLoadData(compile_probe(source(found), "sm_90a")))
    recording = {"device": torch.cuda.get_device_name(), "outputs": {}}
    for name, probe in found.items():
        try:
            result = run(module, name, probe)
        except RuntimeError as error:
            raise RuntimeError(f"{name} failed") from error
        if result is None:
            print(f"{name} did not end within {PATIENCE} s", flush=True)
            os._exit(1)  # an ordinary exit would wait for the kernel
        recording["outputs"][name] = result.tobytes().hex()
        path.write_text(json.dumps(recording, indent=1) + "\n", encoding="utf-8")
