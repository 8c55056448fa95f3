"""Gated linear attention, a chunk at a time: GEMMs within the chunk, and a state for all that came before it.

state[t] = exp(gate[t]) * state[t - 1] + k[t]^T v[t]
out[t] = q[t] @ state[t]
"""

import torch
from checking import HALF, check, has_shared, normal

import pytile
import pytile.language as T

CHUNK = 64 if has_shared(153) else 32


@pytile.jit
def linear_attention(q, k, v, gates, chunk: int = CHUNK, bv: int = 128, threads: int = 256):
    """The gates are logarithms, and none is positive. A block takes one head, and `bv` columns of its values."""
    heads, length, size, width = T.const("heads, length, size, width")
    q: T.Tensor((heads, length, size), "float16")
    k: T.Tensor((heads, length, size), "float16")
    v: T.Tensor((heads, length, width), "float16")
    gates: T.Tensor((heads, length), "float32")
    out = T.empty((heads, length, width), "float16")
    # The logarithm of the decay since the chunk began. The last chunk is whole here, as if its missing gates were 0.
    fades = T.alloc_global((heads, T.ceildiv(length, chunk) * chunk), "float32")

    with T.Kernel(T.ceildiv(length, chunk), heads, threads=32) as (step, head):
        gate = T.alloc_shared((chunk,), "float32")
        T.copy(gates[head, step * chunk], gate)
        T.cumsum(gate)
        T.copy(gate, fades[head, step * chunk])

    with T.Kernel(T.ceildiv(width, bv), heads, threads=threads) as (bx, head):
        q_tile = T.alloc_shared((chunk, size), "float16")
        k_tile = T.alloc_shared((chunk, size), "float16")
        v_tile = T.alloc_shared((chunk, bv), "float16")
        faded_v = T.alloc_shared((chunk, bv), "float16")
        short_state = T.alloc_shared((size, bv), "float16")
        weight = T.alloc_shared((chunk, chunk), "float16")
        fade = T.alloc_shared((chunk,), "float32")
        score = T.alloc_fragment((chunk, chunk), "float32")
        sums = T.alloc_fragment((chunk, bv), "float32")
        state = T.alloc_fragment((size, bv), "float32")

        T.clear(state)
        for step in T.Pipelined(T.ceildiv(length, chunk), num_stages=2):
            T.copy(q[head, step * chunk, 0], q_tile)
            T.copy(k[head, step * chunk, 0], k_tile)
            T.copy(v[head, step * chunk, bx * bv], v_tile)
            T.copy(fades[head, step * chunk], fade)

            # From earlier chunks.
            T.copy(state, short_state)
            T.gemm(q_tile, short_state, sums, clear_accum=True)
            for i, j in T.Parallel(chunk, bv):
                sums[i, j] *= T.exp(fade[i])

            # From this one.
            T.gemm(q_tile, k_tile, score, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(chunk, chunk):
                weight[i, j] = T.if_then_else(j <= i, score[i, j] * T.exp(fade[i] - fade[j]), 0)
            T.gemm(weight, v_tile, sums)
            T.copy(sums, out[head, step * chunk, bx * bv])

            # Bring the state to the chunk's end.
            for i, j in T.Parallel(chunk, bv):
                faded_v[i, j] = v_tile[i, j] * T.exp(fade[chunk - 1] - fade[i])
            for i, j in T.Parallel(size, bv):
                state[i, j] *= T.exp(fade[chunk - 1])
            T.gemm(k_tile, faded_v, state, transpose_A=True)
    return out


def inputs(heads, length, size, width):
    q, k = normal(heads, length, size) * size**-0.5, normal(heads, length, size)
    return q, k, normal(heads, length, width), torch.nn.functional.logsigmoid(torch.randn(heads, length) + 4)


def reference(q, k, v, gates):
    def one_head(q, k, v, gates):
        fade = gates.cumsum(0)
        decay = (fade[:, None] - fade).clamp(max=0).exp().tril()
        # A term is rounded to float16 at most twice: as a faded value, and in the state.
        return torch.stack([(q @ k.T * decay) @ v, 2 * HALF * (q.abs() @ k.abs().T * decay) @ v.abs()])

    return torch.stack([one_head(*(x[head].double() for x in (q, k, v, gates))) for head in range(len(q))], 1)


SMALL = {"heads": 1, "length": 300, "size": 64, "width": 72}
FULL = {"heads": 128, "length": 2048, "size": 128, "width": 128}

if __name__ == "__main__":
    check(linear_attention, reference, inputs, SMALL, FULL)
