"""Hold kernels against a reference function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pytile import ir
from pytile.errors import ArgumentError
from pytile.profiler import _outputs
from pytile.profiler._outputs import Output
from pytile.profiler._runs import Effects, Kernel, accepted_by, copy_of, preserved
from pytile.runtime import arrays, binding
from pytile.testing import _report, _tolerances
from pytile.testing._compare import Expected, Tolerance, dtype_name, on_host
from pytile.testing._report import NDArray

_IN_A_RESULT = "if that is meant, compare the others in a manual_check_prog"
_IN_AN_ARGUMENT = "if they are meant to keep their values, let the reference take this argument and keep them too"


class _Answer(NamedTuple):
    """What the reference returned, and the arguments that the kernel writes as the reference left them."""

    results: list[Any]
    written: dict[int, Any]

    def for_outputs(self, outputs: Sequence[Output]) -> list[Any]:
        """Its counterpart of each output; None where it has none."""
        count = sum(output.is_result for output in outputs)
        if outputs and not self.results and not count:
            return list(self.written.values())
        if self.results and len(self.results) in (count, len(outputs)):
            return [*self.results, *[None] * len(outputs)][: len(outputs)]
        raise ArgumentError(
            f"the reference returns {len(self.results)} values, but the kernel returns {count} "
            f"and writes {len(outputs) - count} of its arguments"
        )


class Verdict(NamedTuple):
    """Of a kernel that passes. A reference may use tensor cores, so more error is allowed than some kernels make."""

    note: str = ""  # of the mismatches that were excused
    roughness: str | None = None  # the errors that only that would explain; None if the kernel may round as much


class Referee:
    """A reference's answer for some arguments. Making one calls it, and leaves the arguments as they were."""

    def __init__(
        self, reference: Callable[..., Any], program: ir.Program, args: Sequence[Any], effects: Effects
    ) -> None:
        self._reference, self._program, self.args, self._effects = reference, program, args, effects
        self._answer = self._ask()
        self._expected: dict[str, Expected] = {}

    def check(self, kernel: Kernel, asked: _tolerances.Asked) -> Verdict:
        """Raise AssertionError if the kernel is wrong."""
        __tracebackhide__ = True
        outputs, notes = _outputs.observe(kernel, self.args, self._effects), []
        working, roughness = _outputs.working_formats(kernel._program), None
        for at, (output, theirs) in enumerate(zip(outputs, self._answer.for_outputs(outputs))):
            if theirs is None and (theirs := self._written_besides(output)) is None:
                continue
            if (gaps := self._gaps(outputs, at)) is not None:
                cure = _IN_A_RESULT if output.position is None else _IN_AN_ARGUMENT
                raise AssertionError(unwritten(output.name, gaps, cure))
            expected = self._expected.setdefault(output.name, Expected(theirs, output.name))
            dtype = dtype_name(output.runs[0], "actual")
            own = _tolerances.for_kernel(asked, dtype, expected, working)
            tolerance = _tolerances.for_kernel(asked, dtype, expected, {*working, "tfloat32"} if working else ())
            if count := max(expected.require(run, tolerance, ignored=output.unwritten) for run in output.runs):
                notes.append(f"{count} elements of {output.name} differ, which max_mismatched_ratio allows")
            if own != tolerance:
                roughness = roughness or expected.difference(output.runs[0], own, output.unwritten)
        return Verdict("; ".join(notes), roughness)

    def check_by_hand(self, kernel: Kernel, check: Callable[..., Any]) -> None:
        """The function sees each poison in the elements that are unwritten, unless the reference leaves them too."""
        outputs = _outputs.observe(kernel, self.args, self._effects)
        partial = [at for at, each in enumerate(outputs) if each.position is not None and each.unwritten is not None]
        if partial and all(self._gaps(outputs, at) is None for at in partial):
            outputs = _outputs.observe(kernel, self.args, self._effects, spare_arguments=True)
        pairs = [pair for pair in zip(outputs, self._answer.for_outputs(outputs)) if pair[1] is not None]
        for run in range(len(outputs[0].runs)):
            check([ours.runs[run] for ours, _ in pairs], [theirs for _, theirs in pairs])

    def _ask(self, poison: int | None = None) -> _Answer:
        args, effects, written = self.args, self._effects, self._effects.written
        with preserved(args, effects):
            if poison is not None:
                _outputs.poison_arguments(args, _outputs.overwritten(self._program, args, effects), poison)
            results = binding.listed(self._reference(*accepted_by(self._reference, effects, args)))
            if written:  # a result may be an argument, or a view of one
                results = [copy_of(result) for result in results]
            return _Answer(results, {at: copy_of(args[at]) for at in written})

    def _written_besides(self, output: Output) -> Any:
        """An argument that the reference changed, although it returned its other answers."""
        if output.is_result or output.position is None:
            return None
        theirs = self._answer.written[output.position]
        return theirs if Expected(self.args[output.position]).difference(theirs, Tolerance(0, 0)) else None

    def _gaps(self, outputs: Sequence[Output], at: int) -> NDArray | None:
        """The unwritten elements of an output, but for those of an argument that the reference leaves as they are."""
        output = outputs[at]
        if output.unwritten is None or output.position is None:
            return output.unwritten
        dtype, kept = arrays.describe(self.args[output.position], "input").dtype, output.unwritten
        for byte in _outputs.POISONS:
            answer = self._ask(byte)
            theirs = answer.for_outputs(outputs)[at]
            values = on_host(answer.written[output.position] if theirs is None else theirs, "expected").astype(float)
            poison = float(_outputs.poison_of(dtype, byte)[0])
            kept = kept & (values.shape == kept.shape and (np.isnan(values) if poison != poison else values == poison))
        gaps = output.unwritten & ~kept
        return gaps if gaps.any() else None


def unwritten(name: str, mask: NDArray, remark: str) -> str:
    count = int(mask.sum())
    return "\n  ".join([f"{name}: {count} of {mask.size} elements are never written; {remark}", *_report.places(mask)])
