"""TileLang's kernels compute on 8- and 16-bit integers as C does. Each expected value is what its CUDA gives."""

import numpy as np
import pytest

import pytile
import pytile.language

# With b = 200 and d = 100 as uint8, c = 9 as int8, and h = 40000 as uint16.
CASES = {
    "(d & 15) - 8": ("int32", -4),
    "b * 3": ("int32", 600),
    "T.min(b + d, 1000)": ("int32", 300),
    "b + d": ("uint8", 300),
    "d - b": ("uint8", -100),
    "b + -c": ("uint8", 447),
    "(b + d) >> 1": ("uint8", 150),
    "(b + d) < b": ("bool", 0),
    "(c << 4) >> 4": ("int8", 9),
    "~b": ("uint8", -201),
    "(h << 8) + h": ("uint16", 10280000),
    "(d - b) * 0.5": ("float32", -50),
    "T.int8(b << 4) >> 4": ("int8", -8),
    "T.reinterpret(c << 4, 'uint8')": ("uint8", 144),
    "T.bind(b + d)": ("uint8", 44),
    "T.if_then_else(b > 0, b + d, d)": ("uint8", 44),
}


def evaluated(T, texts):
    kinds = []

    @T.prim_func
    def main(x: T.Tensor((4,), "int32"), y: T.Tensor((len(texts),), "float64")):
        with T.Kernel(1, threads=1):
            names = dict(T=T, b=T.uint8(x[0]), d=T.uint8(x[1]), c=T.int8(x[2]), h=T.uint16(x[3]))
            results = [eval(text, names) for text in texts]
            kinds[:] = [result.dtype for result in results]
            for row, result in enumerate(results):
                y[row] = result

    y = np.zeros(len(texts))
    pytile.compile(main)(np.int32([200, 100, 9, 40000]), y)
    return dict(zip(texts, zip(kinds, y.tolist())))


@pytest.mark.usefixtures("tilelang")
def test_they_stay_in_int_until_they_are_named_or_converted(backend):
    import tilelang.language as T

    assert evaluated(T, list(CASES)) == CASES
    assert evaluated(pytile.language, ["(d & 15) - 8"]) == {"(d & 15) - 8": ("uint8", 252)}
