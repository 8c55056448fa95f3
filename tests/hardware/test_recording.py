"""The emulator's and the interpreter's models of instructions give what a real GPU gave."""

import json

import numpy as np
import pytest
import record_hardware as probe
from emulation import aligned, function, launch, needs_compiler

from pytile import target
from pytile.core import dtypes
from pytile.cpu import collectives, emulator
from pytile.cpu.lanes import Space

INPUTS = probe.inputs()
KERNELS = {name: function(name, 32, probe.SHARED_BYTES) for name in INPUTS}


def recorded(name):
    outputs = json.loads((probe.HERE / "recording.json").read_text(encoding="utf-8"))["outputs"]
    return np.frombuffer(bytes.fromhex(outputs[name]), np.uint32)


@pytest.fixture(scope="module")
def module():
    return emulator.load(probe.SOURCE, list(KERNELS.values()), target.DEFAULT)


@needs_compiler
@pytest.mark.parametrize("name", INPUTS)
def test_the_emulator_reproduces_the_recording(module, name):
    result = aligned(np.zeros(probe.OUTPUT_WORDS, np.uint32))
    launch(module, KERNELS[name], {"in": aligned(INPUTS[name]), "out": result})
    np.testing.assert_array_equal(result, recorded(name))


@pytest.mark.parametrize("name", ["shuffle", "shuffle_xor", "shuffle_up", "shuffle_down"])
def test_the_interpreter_reproduces_the_shuffles(name):
    lanes = Space((128,), 128).everyone
    for width, expected in zip((32, 16, 8, 2), recorded(name).view(np.uint8).reshape(128, 4).T, strict=True):
        operands = np.uint32(0xFFFFFFFF), np.arange(128, dtype=np.int32) % 32, INPUTS[name], np.int32(width)
        np.testing.assert_array_equal(collectives.warp_call(name, operands, dtypes.int32, lanes), expected)
