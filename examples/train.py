"""Train a small causal model on pytile's kernels, beside the same model on torch's, and compare the losses.

The task is to name the token that has come most often so far. It runs on a GPU if torch has one.
"""

from types import SimpleNamespace

import torch
from torch import nn

import pytile
import pytile.language as T
from pytile import ops

TOKENS, WIDTH, LENGTH, BATCH, STEPS = 8, 32, 16, 4, 30


@pytile.kernel
def silu_forward(x):
    rows, columns = T.dynamic("rows"), T.const("columns")
    x: T.Tensor((rows, columns), "float32")
    y = T.empty((rows, columns), "float32")
    with T.Kernel(T.ceildiv(rows, 32)) as block:
        for i, j in T.Parallel(32, columns):
            value = x[block * 32 + i, j]
            y[block * 32 + i, j] = value / (1 + T.exp(-value))
    return y


@pytile.fuse
def silu_backward(dy, x):
    gate = 1 / (1 + T.exp(-x))
    return dy * gate * (1 + x * (1 - gate))


PYTILE = SimpleNamespace(
    cumsum=ops.cumsum,
    rms_norm=ops.rms_norm,
    matmul=ops.matmul,
    softmax=ops.softmax,
    silu=pytile.torch.custom_op("example::silu", silu_forward, silu_backward),
)
TORCH = SimpleNamespace(
    cumsum=torch.cumsum,
    rms_norm=lambda x, weight: nn.functional.rms_norm(x, weight.shape, weight, 1e-6),
    matmul=torch.matmul,
    softmax=torch.softmax,
    silu=nn.functional.silu,
)


class Model(nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = functions
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.scale = nn.Parameter(torch.ones(WIDTH))
        self.up = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(WIDTH, TOKENS) / WIDTH**0.5)

    def forward(self, tokens):
        f = self.functions
        so_far = f.rms_norm(f.cumsum(self.embedding(tokens), 1), self.scale).flatten(0, 1)
        return f.softmax(f.matmul(f.silu(f.matmul(so_far, self.up)), self.down), -1)


def train(functions, device):
    torch.manual_seed(0)
    model, losses = Model(functions).to(device), []
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(STEPS):
        tokens = torch.randint(TOKENS, (BATCH, LENGTH)).to(device)
        commonest = nn.functional.one_hot(tokens, TOKENS).cumsum(1).argmax(-1)
        loss = nn.functional.nll_loss(model(tokens).log(), commonest.flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ours, theirs = train(PYTILE, device), train(TORCH, device)
    print("step  pytile   torch")
    for step in range(0, STEPS, 5):
        print(f"{step:4}  {ours[step]:.4f}  {theirs[step]:.4f}")
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)
    assert ours[-5:].mean() < ours[0] / 2
    print(f"All {STEPS} losses match torch's.")
