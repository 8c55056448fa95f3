"""The emulator's models of TMA, stmatrix and wgmma give what a real GPU gave."""

import json

import numpy as np
import pytest
import record_hopper as hopper
from emulation import aligned, function, launch, needs_compiler

from pytile import target
from pytile.cpu import emulator

pytestmark = needs_compiler
PROBES = hopper.probes()
KERNELS = {name: function(name, probe.threads, hopper.SHARED_BYTES, probe.cluster) for name, probe in PROBES.items()}


@pytest.fixture(scope="module")
def module():
    return emulator.load(hopper.source(PROBES), list(KERNELS.values()), target.DEFAULT)


@pytest.fixture(scope="module")
def recorded():
    return json.loads((hopper.HERE / hopper.RECORDING).read_text(encoding="utf-8"))["outputs"]


def emulated(module, name):
    probe = PROBES[name]
    words, result = aligned(probe.words), aligned(np.zeros(probe.output_words, np.uint32))
    encoded = emulator.encode_tensor_map((result if probe.maps_output else words).ctypes.data, *probe.map)
    launch(module, KERNELS[name], {"map": np.void(encoded), "in": words, "out": result}, (probe.cluster, 1, 1))
    return result


@pytest.mark.parametrize("name", PROBES)
def test_the_emulator_reproduces_the_recording(recorded, module, name):
    np.testing.assert_array_equal(emulated(module, name), np.frombuffer(bytes.fromhex(recorded[name]), np.uint32))
