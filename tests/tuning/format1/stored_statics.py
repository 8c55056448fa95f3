"""A kernel with many kinds of value in its key, pytile's own too. Its text is part of that key: never edit it."""

import dataclasses
import enum

import pytile
import pytile.language as T
from pytile.language import Buffer, FragmentBuffer, StridedTensor, Tensor, ceildiv


class Sign(enum.Enum):
    PLUS = 1
    MINUS = -1


@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int
    dtype: object
    policy: object


@T.macro
def doubled(value):
    return value * 2


SIGN, WIDE, LENGTH = Sign.MINUS, T.float32, T.dynamic("length")
TILING = Tiling(8, T.float16, T.GemmWarpPolicy.FullRow)
ANNOTATIONS = [Buffer, FragmentBuffer, StridedTensor, Tensor((4,), "int32"), pytile.TensorSupplyType.One]


@pytile.kernel(pass_configs={pytile.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def mix(x, sign=Sign.PLUS, tiling=TILING, step=doubled, dtype=T.float32, others=(), threads=32):
    x: Tensor((LENGTH,), WIDE)
    y = T.empty((LENGTH,), dtype)
    with T.Kernel(ceildiv(LENGTH, TILING.rows), threads=threads) as block:
        for i in T.Parallel(tiling.rows):
            at = block * tiling.rows + i
            y[at] = doubled(step(x[at])) * sign.value * SIGN.value + len(ANNOTATIONS)
    return y


def tuned():
    vectors = {pytile.PassConfigKey.TIR_DISABLE_VECTORIZE: True}
    configs = [{"threads": 32, "dtype": T.float64}, {"threads": 64, "dtype": T.float64, "pass_configs": vectors}]
    return pytile.autotune(configs, skip_check=True, progress=False)(mix)
