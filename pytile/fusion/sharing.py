"""Let the graphs that a function gives for different extents share their compilations, as a kernel's traces do."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from typing import Any

from pytile import ir
from pytile.api import dependencies
from pytile.api.compiled import JITKernel
from pytile.api.launch_sizes import Geometry, History, Specs
from pytile.frontend import tracked
from pytile.fusion.domain import Parameter
from pytile.fusion.graph import Argument, Graph, Permuted, in_order
from pytile.target import Target

_ADVICE = (
    "Each new Python number or layout compiles it again, and so does a new extent that shapes its tiles: "
    "pass numbers that vary as NumPy scalars, such as np.float32(x)"
)


class Family:
    """What the executables of one fusion have in common, its derivatives included."""

    def __init__(self, name: str) -> None:
        self.compilations = dependencies.Tally(name, _ADVICE)
        self._histories: dict[Hashable, History] = {}

    def serve(
        self,
        kernel: JITKernel,
        graph: Graph,
        parameters: list[Parameter],
        target: Target,
        schedule: Callable[[Graph, list[Parameter]], ir.Program],
    ) -> bool:
        """Lower the kernel that `schedule` gave, or have it share a version. Say whether that took a compilation."""
        geometry = Geometry.of({each.name: each.spec for each in parameters if each.spec})
        aligned = tuple(each.aligned for each in parameters)
        key = kernel._program.name, repr(graph.structure(with_shapes=False)), geometry.kinds, aligned, target

        def trace(specs: Specs) -> ir.Program:
            return schedule(_with_extents(graph, specs), [p._replace(spec=specs.get(p.name)) for p in parameters])

        history = self._histories.setdefault((key, kernel._target), History(geometry, target, is_own=True))
        return history.serve(kernel, geometry, dependencies.Dependencies(()), trace)


def _with_extents(graph: Graph, specs: Specs) -> Graph:
    """The graph with the tracked extents of its arguments, and of all that follows from those."""
    anywhere = {int(n): n for spec in specs.values() for n in spec.shape if tracked.is_tracked(n)}
    new: dict[int, Any] = {}
    for node in in_order([*graph.arguments, *graph.outputs]):
        new[node.serial] = twin = copy.copy(node)
        twin.operands = [new[each.serial] for each in node.operands]
        if isinstance(node, Argument):
            twin.shape = specs[node.label].shape if node.label in specs else node.shape
        elif isinstance(node, Permuted):
            twin.shape = tuple(twin.operands[0].shape[axis] for axis in node.order)
        else:  # an extent that no operand has was broadcast to, and is likely the size that it equals
            given = {(axis, n): n for each in twin.operands for axis, n in enumerate(each.shape, -each.ndim)}
            twin.shape = tuple(given.get(at, anywhere.get(at[1], at[1])) for at in enumerate(node.shape, -node.ndim))
    return Graph([new[each.serial] for each in graph.arguments], [new[each.serial] for each in graph.outputs])
