"""The gradients of causal attention. A block owns a tile of keys, and recomputes the weights of each query on it."""

import torch
from checking import HALF, SUM, check, has_shared, normal

import pytile
import pytile.language as T

LOG2E = 1.4426950408889634
BM, BN, THREADS = (64, 128, 256) if has_shared(146) else (32, 64, 128)


@pytile.jit
def attention_backward(dout, q, k, v, out, log_totals, bm: int = BM, bn: int = BN, threads: int = THREADS):
    """The gradients of q, k and v. `log_totals` is the logarithm of each query's softmax denominator.

    Blocks add to q's gradient in no fixed order, so it is in float32.
    """
    heads, length, size = T.const("heads, length, size")
    dout: T.Tensor((heads, length, size), "float16")
    q: T.Tensor((heads, length, size), "float16")
    k: T.Tensor((heads, length, size), "float16")
    v: T.Tensor((heads, length, size), "float16")
    out: T.Tensor((heads, length, size), "float16")
    log_totals: T.Tensor((heads, length), "float32")
    dq = T.empty((heads, length, size), "float32")
    dk = T.empty((heads, length, size), "float16")
    dv = T.empty((heads, length, size), "float16")
    deltas = T.alloc_global(
        (heads, length), "float32"
    )  # what softmax takes off the gradient of each of a row's weights

    with T.Kernel(T.ceildiv(length, 32), heads, threads=128) as (bx, head):
        terms = T.alloc_fragment((32, size), "float32")
        dot = T.alloc_fragment((32,), "float32")
        for i, j in T.Parallel(32, size):
            terms[i, j] = T.cast(out[head, bx * 32 + i, j], "float32") * dout[head, bx * 32 + i, j]
            dq[head, bx * 32 + i, j] = 0
        T.reduce_sum(terms, dot, dim=1)
        T.copy(dot, deltas[head, bx * 32])

    with T.Kernel(T.ceildiv(length, bn), heads, threads=threads) as (bx, head):
        k_tile = T.alloc_shared((bn, size), "float16")
        v_tile = T.alloc_shared((bn, size), "float16")
        q_tile = T.alloc_shared((bm, size), "float16")
        dout_tile = T.alloc_shared((bm, size), "float16")
        log_total = T.alloc_shared((bm,), "float32")
        delta = T.alloc_shared((bm,), "float32")
        # These have a row for each key, so that they are the left operands of the GEMMs for dk and dv.
        weight = T.alloc_fragment((bn, bm), "float32")
        dweight = T.alloc_fragment((bn, bm), "float32")
        short_weight = T.alloc_fragment((bn, bm), "float16")
        dscore = T.alloc_shared((bn, bm), "float16")
        dq_part = T.alloc_fragment((bm, size), "float32")
        dk_sums = T.alloc_fragment((bn, size), "float32")
        dv_sums = T.alloc_fragment((bn, size), "float32")
        scale, by_rows = size**-0.5, T.GemmWarpPolicy.FullRow

        T.copy(k[head, bx * bn, 0], k_tile)
        T.copy(v[head, bx * bn, 0], v_tile)
        T.clear(dk_sums)
        T.clear(dv_sums)
        for step in T.Pipelined(bx * bn // bm, T.ceildiv(length, bm), num_stages=2):
            T.copy(q[head, step * bm, 0], q_tile)
            T.copy(dout[head, step * bm, 0], dout_tile)
            T.copy(log_totals[head, step * bm], log_total)
            T.copy(deltas[head, step * bm], delta)

            T.gemm(k_tile, q_tile, weight, transpose_B=True, clear_accum=True, policy=by_rows)
            T.gemm(v_tile, dout_tile, dweight, transpose_B=True, clear_accum=True, policy=by_rows)
            for i, j in T.Parallel(bn, bm):
                exponent = weight[i, j] * (scale * LOG2E) - log_total[j] * LOG2E
                weight[i, j] = T.exp2(T.if_then_else(bx * bn + i <= step * bm + j, exponent, -T.infinity("float32")))
                dweight[i, j] = weight[i, j] * (dweight[i, j] - delta[j]) * scale
            T.copy(weight, short_weight)
            T.copy(dweight, dscore)

            T.gemm(short_weight, dout_tile, dv_sums, policy=by_rows)
            T.gemm(dscore, q_tile, dk_sums, policy=by_rows)
            T.gemm(dscore, k_tile, dq_part, transpose_A=True, clear_accum=True)
            T.atomic_add(dq[head, step * bm : (step + 1) * bm, :], dq_part)

        T.copy(dk_sums, dk[head, bx * bn, 0])
        T.copy(dv_sums, dv[head, bx * bn, 0])
    return dq, dk, dv


def scores(q, k):
    return q @ k.T * q.shape[1] ** -0.5 + torch.full((len(q), len(k)), -torch.inf).triu(1)


def inputs(heads, length, size):
    dout, q, k, v = (normal(heads, length, size) for _ in range(4))
    out, log_totals = torch.empty_like(q), torch.empty(heads, length)
    for head in range(heads):
        score = scores(q[head].double(), k[head].double())
        out[head], log_totals[head] = score.softmax(1) @ v[head].double(), score.logsumexp(1)
    return dout, q, k, v, out, log_totals


def reference(dout, q, k, v, out, log_totals):
    def one_head(dout, q, k, v, out):
        weight = scores(q.requires_grad_(), k.requires_grad_()).softmax(1)
        gradients = torch.autograd.grad(weight @ v.requires_grad_(), (q, k, v), dout)

        # The weights, the scores' gradients and `out` are rounded to float16, whose steps stop shrinking at 2^-14.
        with torch.no_grad():
            dscore = weight * ((dout @ v.T).abs() + 2 * (dout * out).abs().sum(1, True)) * q.shape[1] ** -0.5
            weight, dscore = (value.clamp(min=2.0**-14).tril() for value in (weight, dscore))
            terms = dscore @ k.abs(), dscore.T @ q.abs(), weight.T @ dout.abs()
        return torch.stack([torch.stack(gradients), (HALF + SUM) * torch.stack(terms)], 1)

    return torch.stack([one_head(*(x[head].double() for x in (dout, q, k, v, out))) for head in range(len(q))], 2)


SMALL, FULL = {"heads": 1, "length": 148, "size": 64}, {"heads": 32, "length": 4096, "size": 128}

if __name__ == "__main__":
    check(attention_backward, reference, inputs, SMALL, FULL)
