"""From sm_100 on, bit 85 of a tensor map must be clear if the tensor spans less than 128 KB. The driver may set it."""

import ctypes

import pytest
from fake_gpu import FakeGpu

from pytile.runtime import driver

ALL_SET = (1 << 1024) - 1


class SetsEveryBit(FakeGpu):
    def cuTensorMapEncodeTiled(self, result, *args):
        status = super().cuTensorMapEncodeTiled(result, *args)
        ctypes.memset(result, 0xFF, 128)
        return status


@pytest.mark.parametrize(
    ("capability", "version", "dims", "strides", "is_cleared"),
    [
        ((10, 0), 13000, [64, 64], [256], True),
        ((12, 0), 13030, [64, 64], [256], True),
        ((10, 7), 13050, [64, 64], [256], True),
        ((10, 0), 13000, [127, 512], [256], True),  # two bytes short
        ((10, 0), 13000, [128, 512], [256], False),
        ((10, 0), 13000, [64, 64], [4096], False),  # few elements, far apart
        ((10, 0), 13000, [64, 64, 1], [256, 1 << 20], True),  # a stride that leads nowhere
        ((9, 0), 13000, [64, 64], [256], False),
    ],
)
def test_only_that_bit_of_only_those_maps_is_cleared(monkeypatch, capability, version, dims, strides, is_cleared):
    address = SetsEveryBit(monkeypatch, capability, version).allocate(16).ctypes.data
    encoded = driver.get().device(0).encode_tensor_map(address, 2, dims, strides, [64, 8, 1][: len(dims)], 128)
    assert int.from_bytes(encoded, "little") == ALL_SET - (is_cleared << 85)
