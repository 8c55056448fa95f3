"""Time any function with `do_bench`; time and check a kernel on made-up inputs with `kernel.get_profiler()`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytile.irtools.addresses import outside
from pytile.profiler import _bench, _inputs, _outputs, _runs
from pytile.profiler._bench import do_bench
from pytile.profiler._inputs import TensorSupplyType
from pytile.profiler._referee import Referee
from pytile.runtime import autograd
from pytile.support.tracebacks import entry_point
from pytile.testing import _tolerances
from pytile.testing._compare import Expected

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]

_Function = Callable[..., Any]


class Profiler:
    """Runs a compiled kernel on `input_tensors`, or on random ones. It leaves the inputs as it found them."""

    def __init__(self, kernel: _runs.Kernel, supply_type: TensorSupplyType = TensorSupplyType.Auto) -> None:
        self.func, self.supply_type = kernel, supply_type

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self.func(*args, **kwargs)

    @entry_point
    def run_once(self, func: _Function | None = None) -> Any:
        """What the kernel, or `func`, returns for random inputs."""
        return (func or self.func)(*self._get_inputs(reader=func))

    @entry_point
    def do_bench(
        self,
        func: _Function | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[Any] | None = None,
        backend: _bench.Backend = "event",
        quantiles: Sequence[float] | None = None,
        return_mode: _bench.ReturnMode = "mean",
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
        device: Any = None,
        early_stop_baseline: float | None = None,
    ) -> Any:
        """The milliseconds that the kernel takes, or `func` on the same inputs. See `pytile.profiler.do_bench`.

        `dynamic_symbolic_constraints` gives each T.dynamic size a value, by name.
        """
        summarise, ordinal = _bench.summary(return_mode, quantiles), _bench.ordinal_of(device)
        args = self._get_inputs(input_tensors, func, dynamic_symbolic_constraints, ordinal)
        if func is None or func is self.func:
            runs = _runs.repeatable(self.func, args)
        else:
            runs = _runs.repeatable_function(func, _runs.Effects.of(self.func._program, args), args)
        with runs as job:
            return summarise(_bench.sample(job, (warmup, rep, n_warmup, n_repeat), backend, early_stop_baseline))

    @entry_point
    def assert_allclose(
        self,
        reference_program: _Function,
        input_tensors: Sequence[Any] | None = None,
        atol: float | None = None,
        rtol: float | None = None,
        max_mismatched_ratio: float | None = None,
    ) -> None:
        """Raise an AssertionError that says where the kernel and the reference differ, or the kernel writes nothing.

        Without `atol`, an error is judged against the size of the reference's values. `rtol` suits the kernel's dtypes.
        Mismatches that `max_mismatched_ratio` lets through are logged.
        """
        __tracebackhide__ = True
        asked = _tolerances.Asked.checked(rtol, atol, max_mismatched_ratio)
        if note := self._referee(reference_program, input_tensors).check(self.func, asked).note:
            logging.getLogger("pytile").warning("pytile: in %s, %s", self.func._program.name, note)

    @entry_point
    def manual_assert_close(
        self,
        reference_program: _Function,
        input_tensors: Sequence[Any] | None = None,
        manual_check_prog: _Function | None = None,
    ) -> None:
        """Call `manual_check_prog` with a list of the kernel's outputs and a list of the reference's."""
        if manual_check_prog is None:
            raise TypeError("manual_assert_close needs a manual_check_prog")
        self._referee(reference_program, input_tensors).check_by_hand(self.func, manual_check_prog)

    @entry_point
    def assert_consistent(self, repeat: int = 10, input_tensors: Sequence[Any] | None = None) -> None:
        """Raise an AssertionError if repeated runs differ by more than rounding, as a race would make them."""
        __tracebackhide__ = True
        args = self._get_inputs(input_tensors)
        effects = _runs.Effects.of(self.func._program, args)
        first = [(each, Expected(each.runs[0], each.name)) for each in _outputs.observe(self.func, args, effects)]
        for _ in range(repeat):
            for (output, expected), again in zip(first, _outputs.observe(self.func, args, effects)):
                tolerance = _tolerances.for_rounding(_tolerances.Asked(), str(expected.dtype), expected)
                for run in again.runs:
                    expected.require(run, tolerance, ignored=output.unwritten)

    def _referee(self, reference: _Function, given: Sequence[Any] | None) -> Referee:
        program, args = self.func._program, self._get_inputs(given, reference)
        return Referee(reference, program, args, _runs.Effects.of(program, args))

    def _get_inputs(
        self,
        given: Sequence[Any] | None = None,
        reader: _Function | None = None,
        sizes: Mapping[str, int] | None = None,
        ordinal: int | None = None,
    ) -> list[Any]:
        if given is not None:
            with autograd.suspended():
                self.func._prepare(args := self.func._arrange(given))  # which refuses bad ones by name
            return args
        if outside(self.func._program).accesses:
            raise _inputs.CannotSupply("the kernel follows addresses, and none can be made up; pass input_tensors")
        params = _inputs.parameters(self.func._program, sizes)
        advice = "give input_tensors, or dynamic_symbolic_constraints for sizes"
        return _inputs.make(params, self.supply_type, advice, reader, sizes, ordinal)


def __dir__() -> list[str]:
    return __all__
