"""How the blocks of a cluster are numbered, and how they reach each other."""

from __future__ import annotations

from collections.abc import Sequence

from pytile import ir
from pytile.core.primitives import Trait
from pytile.irtools import visit


def rank_in_cluster(blocks: Sequence[ir.Var], dims: Sequence[int]) -> ir.Expr:
    """As the hardware's %cluster_ctarank."""
    rank, below = blocks[0] % dims[0], dims[0]
    for block, size in zip(blocks[1:], dims[1:], strict=False):
        rank, below = rank + block % size * below if size > 1 else rank, below * size
    return rank


def written_by_peers(body: Sequence[ir.Stmt]) -> set[ir.Buffer]:
    """The shared tiles that other blocks may write, at times of their own."""
    places = (call.args[0] for call in visit.calls(body, Trait.SEND))
    return {place.buffer for place in places if isinstance(place, ir.Address)} | {
        stmt.dst.buffer
        for stmt in visit.walk(body)
        if isinstance(stmt, ir.RemoteCopy) or (isinstance(stmt, ir.TmaLoad) and (stmt.multicast or stmt.mask))
    }
