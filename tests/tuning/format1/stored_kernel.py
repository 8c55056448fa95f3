"""The kernel that the results in this folder were stored for. Its text is part of their key: never edit it."""

import pytile
import pytile.language as T

OFFSET = 1


@T.macro
def shifted(value):
    return value + OFFSET


def reference(x):
    return x + 1


@pytile.kernel
def shift(x, dtype="float32", threads=32):
    y = T.empty(x.shape, dtype)
    with T.Kernel(1, threads=threads):
        for i in T.Parallel(x.shape[0]):
            y[i] = shifted(x[i])
    return y


def tuned(threads=(32, 64, 2000), **options):
    configs = [{"threads": count} for count in threads]
    return pytile.autotune(configs, **{"ref_prog": reference, "warmup": 0, "rep": 1, **options})(shift)
