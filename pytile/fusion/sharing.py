"""Let the graphs that a function gives for different extents share their compilations, as a kernel's traces do."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Hashable, Mapping

from pytile import ir
from pytile.api import dependencies
from pytile.api.compiled import JITKernel
from pytile.api.launch_sizes import Geometry, History, Specs
from pytile.frontend import tracked
from pytile.fusion.domain import Parameter
from pytile.fusion.graph import FusedArray, Graph, in_order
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
        self._lock = threading.RLock()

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
            sizes = {int(n): n for spec in specs.values() for n in spec.shape if tracked.is_tracked(n)}
            return schedule(_with_extents(graph, sizes), [p._replace(spec=specs.get(p.name)) for p in parameters])

        with self._lock:
            history = self._histories.setdefault((key, kernel._target), History(geometry, target, is_own=True))
            return history.serve(kernel, geometry, dependencies.Dependencies(()), trace)


def _with_extents(graph: Graph, sizes: Mapping[int, int]) -> Graph:
    """Each extent that equals a tracked size is taken to be it. Where that is chance, the template will not hold."""
    new: dict[int, FusedArray] = {}
    for node in in_order([*graph.arguments, *graph.outputs]):
        new[node.serial] = twin = copy.copy(node)
        twin.shape = tuple(sizes.get(extent, extent) for extent in node.shape)
        twin.operands = [new[each.serial] for each in node.operands]
    return Graph([new[each.serial] for each in graph.arguments], [new[each.serial] for each in graph.outputs])  # type: ignore[misc]
