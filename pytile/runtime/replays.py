"""Repeat a function's allocations and launches on other torch tensors, without its Python.

Choosing and checking a ready-made kernel takes longer than many kernels run. All of it follows from the tensors'
layouts and the other arguments. So the second call with such a *key* is recorded, and later ones are replayed.

While it is recorded, the function gets `Array`s of a library without views. It can do nothing with them but allocate,
copy and launch, and each of those is noted.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

from pytile.core.dtypes import DType
from pytile.ir import Buffer
from pytile.runtime import autograd, environment, tracers
from pytile.runtime.arrays import TORCH, describe
from pytile.runtime.hostcode import Launcher
from pytile.runtime.library import Array, Library
from pytile.target import SECTOR_BYTES

F = TypeVar("F", bound=Callable[..., Any])
Step = Callable[[Sequence[Any], Sequence[int], int], None]  # of the tensors, their addresses and the stream
_REMEMBERED = 1024  # keys of a function
_PLAIN = frozenset((type(None), bool, int, float, str))
_MET_ONCE, _NEVER = object(), object()
_probe, _ALLOWS_GPU = environment.gpu_probe()
_tables: list[dict[Hashable, Any]] = []


def replayed(function: F) -> F:
    """For a function that writes only to arrays that it allocates, and returns some of those.

    A call with keywords is not replayed.
    """
    known: dict[Hashable, Any] = {}
    _tables.append(known)

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        torch, tensors = sys.modules.get("torch"), list[Any]()
        try:
            key = _key(arguments, tensors, torch) if torch and not options else None
        except (TypeError, RuntimeError):  # a callable, another library's array, a sparse tensor
            key = None
        if not (key and tensors and tensors[0].is_cuda) or _probe() not in _ALLOWS_GPU or _is_followed(tensors):
            return function(*arguments, **options)
        if type(found := known.get(key)) is _Replay:
            return found.run(tensors)
        if found is _MET_ONCE:
            known[key] = _NEVER
            if all(each.get_device() == tensors[0].get_device() for each in tensors):
                results, known[key] = _record(function, arguments, tensors)
                return results
        results = function(*arguments)  # which raises whatever there is to raise
        if len(known) >= _REMEMBERED:
            known.clear()
        known.setdefault(key, _MET_ONCE)
        return results

    return cast(F, call)


def forget() -> None:
    """For tests and benchmarks that change how kernels are chosen."""
    for table in _tables:
        table.clear()


def _is_followed(tensors: Sequence[Any]) -> bool:
    return tracers.are_watching() or autograd.may_differentiate(tensors)


def _key(values: Sequence[Any], tensors: list[Any], torch: Any) -> Hashable:
    """All that the function may go by. The tensors among the values are added to `tensors`."""
    parts: list[Any] = []
    for value in values:
        if (kind := type(value)) in _PLAIN or kind is torch.dtype:
            parts += kind, value
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
            skew = (address := value.data_ptr()) and 1 + address % SECTOR_BYTES  # 0 if it has no memory
            parts += kind, value.dtype, value.shape, value.stride(), value.get_device(), value.is_neg(), skew
        elif isinstance(value, (tuple, list)):
            parts += kind, _key(value, tensors, torch)
        else:
            raise TypeError
    return tuple(parts)


class _Replay(NamedTuple):
    """`results` are places among the arguments' tensors and then the allocated ones; `pack` makes what is returned."""

    allocators: list[Callable[[], Any]]
    steps: list[Step]
    stream: Callable[[], int]
    results: list[int | None]
    pack: Callable[[list[Any]], Any]

    def run(self, tensors: list[Any]) -> Any:
        tensors += [allocate() for allocate in self.allocators]
        addresses, stream = [tensor.data_ptr() for tensor in tensors], self.stream()
        for step in self.steps:
            step(tensors, addresses, stream)
        return self.returned(tensors)

    def returned(self, tensors: list[Any]) -> Any:
        return self.pack([None if at is None else tensors[at] for at in self.results])


def _record(function: Callable[..., Any], arguments: Sequence[Any], tensors: list[Any]) -> tuple[Any, _Replay]:
    recorder = Recorder()
    returned = function(*_with_arrays(arguments, map(recorder.adopt, tensors)))
    is_several = isinstance(returned, (tuple, list)) and type(returned) is not Array
    places = [None if each is None else cast(int, each.owner) for each in (returned if is_several else [returned])]
    pack = getattr(returned, "_make", type(returned)) if is_several else lambda results: results[0]
    stream = functools.partial(TORCH.stream_getter(), tensors[0].get_device())
    replay = _Replay(recorder.allocators, recorder.steps, stream, places, pack)
    return replay.returned(recorder.tensors), replay


def _with_arrays(value: Any, arrays: Iterator[Array]) -> Any:
    if isinstance(value, (tuple, list)):
        return getattr(value, "_make", type(value))([_with_arrays(each, arrays) for each in value])
    return next(arrays) if TORCH.owns(value) else value


class Recorder(Library):
    """The tensors of one call. An array's `owner` is the place of its tensor among them."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.allocators: list[Callable[[], Any]] = []
        self.steps: list[Step] = []

    def adopt(self, tensor: Any) -> Array:
        """Its `value` is an array too, so that the function can pass that on."""
        place = len(self.tensors)
        self.tensors.append(tensor)
        array = describe(tensor, "an argument")._replace(value=SimpleNamespace(owner=place), library=self, owner=place)
        return array._replace(value=array)

    def owns(self, value: object) -> bool:
        return False

    def describe(self, value: Any, name: str) -> NoReturn:
        raise NotImplementedError

    def read(self, array: Array) -> NoReturn:
        raise NotImplementedError("a function that reads its arrays cannot be replayed")

    def allocate(self, shape: tuple[int, ...], dtype: DType, device: int | None, zeroed: bool = False) -> Array:
        self.allocators.append(functools.partial(TORCH.allocator(dtype, device, zeroed), tuple(shape)))
        return self.adopt(self.allocators[-1]())

    def stream(self, device: int) -> int:
        return TORCH.stream(device)

    def copy(self, destination: Array, source: Array) -> None:
        to, start, layout = cast(int, destination.owner), cast(int, source.owner), (source.shape, source.strides)

        def step(tensors: Sequence[Any], addresses: Sequence[int], stream: int) -> None:
            tensors[to].copy_(tensors[start].detach().as_strided(*layout))

        self.steps.append(step)
        step(self.tensors, (), 0)

    def note(self, arrays: Mapping[Buffer, Array], run: Callable[..., None], launcher: Launcher) -> None:
        """`run` has made a kernel's launches, given these arrays' addresses, a stream and the launcher."""
        places = [(buffer, cast(int, array.owner)) for buffer, array in arrays.items() if array.size]
        assert all(arrays[buffer].address == self.tensors[at].data_ptr() for buffer, at in places)
        self.steps.append(
            lambda _, addresses, stream: run({buffer: addresses[at] for buffer, at in places}, stream, launcher)
        )
