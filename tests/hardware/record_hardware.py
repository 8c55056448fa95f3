"""Record what a GPU (sm_89 or newer) makes of probe.cu, for the emulator to be held to.

    PYTHONPATH=. python tests/hardware/record_hardware.py tests/hardware/recording.json

On sm_90 it also runs record_hopper.py, which writes recording_hopper.json beside that path.
It needs torch and cuda-bindings, and uses no part of pytile but the device headers.
"""

import hashlib
import json
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

HERE = Path(__file__).resolve().parent
SOURCE = (HERE / "probe.cu").read_text(encoding="utf-8")
OUTPUT_WORDS = 128
SHARED_BYTES = 512

FORMATS = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "s8": np.int8,
    "u8": np.uint8,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}


def noise(seed, count):
    """Words that are the same under every version of NumPy."""
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(4 * count), np.uint32)


def mma_operands(a, b):
    """Any integers; but floats so small that no order of summation rounds."""
    if a in ("s8", "u8"):
        return noise(a + b, 320)
    parts = []
    for name, dtype, words in (("a", FORMATS[a], 128), ("b", FORMATS[b], 64), ("c", np.float32, 128)):
        count = words * 4 // np.dtype(dtype).itemsize
        parts.append(((noise(name + a + b, count) % 15).astype(np.float32) / 2 - 3.5).astype(dtype).view(np.uint32))
    return np.concatenate(parts)


def inputs():
    """The input of each kernel, by name."""
    pairs = [(name, name) for name in ("f16", "bf16", "tf32")]
    pairs += [(a, b) for family in (("s8", "u8"), ("e4m3", "e5m2")) for a in family for b in family]
    edges = [0, 0x1000, 0x3F800FFF, 0x3F801000, 0x3F803000, 0x3F808000, 0x3F818000, 0x33000000, 0x33000001]
    edges += [0x387FF000, 0x477FEFFF, 0x477FF000, 0x4F000000, 0x7F7FE000, 0x7F800000]
    floats = np.array([*edges, *(bits | 1 << 31 for bits in edges), 0x40490FDB, 0x3DCCCCCD], np.uint32)
    distances = np.concatenate([np.repeat(np.array([1, 5, 24], np.uint32), 32), noise("lanes", 32) % 32])
    return {
        **{f"ldmatrix_x{count}{trans}": noise("rows", 128) for count in (1, 2, 4) for trans in ("", "_trans")},
        **{f"mma_{a}_{b}": mma_operands(a, b) for a, b in pairs},
        **{f"copy_async_{size}": noise("copy", 128) for size in (4, 8, 16, "bytes")},
        **{name: distances for name in ("shuffle", "shuffle_xor", "shuffle_up", "shuffle_down")},
        "ballot": noise("votes", 32),
        "narrow_floats": floats,
    }


def checked(result):
    status, *values = result
    if int(status):
        raise RuntimeError(repr(status))
    return values[0] if values else None


def compile_probe(source, arch):
    from cuda.bindings import nvrtc

    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"probe.cu", 0, [], []))
    options = [f"-arch={arch}".encode(), b"-std=c++17", f"-I{HERE.parent.parent / 'device_headers'}".encode()]
    if int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0]):
        log = b" " * checked(nvrtc.nvrtcGetProgramLogSize(program))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        raise RuntimeError(log.decode())
    cubin = b" " * checked(nvrtc.nvrtcGetCUBINSize(program))
    checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    return cubin


def record():
    import torch
    from cuda.bindings import driver

    torch.zeros(1, device="cuda")  # makes the primary context current
    cubin = compile_probe(SOURCE, "sm_{}{}".format(*torch.cuda.get_device_capability()))
    module = checked(driver.cuModuleLoadData(cubin))
    outputs = {}
    for name, words in inputs().items():
        source = torch.from_numpy(words.view(np.int32).copy()).cuda()
        result = torch.zeros(OUTPUT_WORDS, dtype=torch.int32, device="cuda")
        pointers = np.array([source.data_ptr(), result.data_ptr()], np.uint64)
        slots = np.array([pointers.ctypes.data, pointers.ctypes.data + 8], np.uint64)
        function = checked(driver.cuModuleGetFunction(module, name.encode()))
        checked(driver.cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, SHARED_BYTES, 0, slots.ctypes.data, 0))
        torch.cuda.synchronize()
        outputs[name] = result.cpu().numpy().tobytes().hex()
    return {"device": torch.cuda.get_device_name(), "outputs": outputs}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    import record_hopper

    Path(sys.argv[1]).write_text(json.dumps(record(), indent=1) + "\n", encoding="utf-8")
    record_hopper.record(Path(sys.argv[1]).with_name(record_hopper.RECORDING))
