"""A kernel function that chooses some of its own static arguments."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from pytile import backends
from pytile.api import pickling
from pytile.api.compiled import JITKernel
from pytile.api.dependencies import Dependencies
from pytile.api.jit import JITFunction, _call_key
from pytile.api.pass_configs import options_from
from pytile.autotuner import _store
from pytile.autotuner._exploration import Exploration
from pytile.autotuner._search import Findings, Search, Settings
from pytile.autotuner._space import Config, Marks, has_ladder, samples
from pytile.errors import ArgumentError, CompileError
from pytile.profiler import TensorSupplyType, _inputs
from pytile.runtime import arrays, dynamo, environment
from pytile.runtime.fastpath import MISS
from pytile.support.tracebacks import entry_point

Configs = Iterable[Mapping[str, Any]] | Callable[..., Iterable[Mapping[str, Any]]]
Vary = dict[str, tuple[Any, ...] | None]

INPUTS: ContextVar[list[Any] | None] = ContextVar("autotune inputs", default=None)
_PASS_CONFIGS = "pass_configs"  # the one key of a configuration that is not a parameter
_TUNING = threading.RLock()  # two searches at once would time each other


_Functions = dict[Hashable, JITFunction]  # one for each configuration


class _Choice(NamedTuple):
    """What serves like calls: a function, the arguments to add, and the state that the search relied on."""

    function: JITFunction
    arguments: Config
    findings: Findings | None = None
    reads: Dependencies = Dependencies(())
    shortcut: Callable[..., Any] | None = None  # serves a call, or gives MISS if it may need another choice


class TunedFunction(pickling.NeverCopied):
    """What `pytile.autotune` makes of a kernel function. It is called as that function is."""

    def __init__(
        self,
        function: JITFunction,
        configs: Configs | Marks,
        settings: Settings,
        supply: TensorSupplyType | Callable[..., Any],
        unkeyed: Iterable[str],
    ) -> None:
        self._inner, self._front, self._names = function, function._front, function._names
        self._settings, self._supply = settings, supply
        self._configs = configs if callable(configs) or isinstance(configs, Marks) else self._checked(configs)
        self._hidden = frozenset(unkeyed) - self._front.scalar_parameters  # from the key of a search
        if unknown := self._hidden.difference(self._names):
            raise self._refuse(f"do_not_specialize names `{min(unknown)}`, which is not a parameter")
        # A winner is checked for each value of the hidden parameters, so they are part of a choice's key.
        self._unkeyed = self._front.scalar_parameters | (self._hidden if settings.skip_check else frozenset())
        self._choices: dict[Hashable, _Choice] = {}
        self._shared: dict[str, tuple[Findings, _Functions]] = {}  # by the problem without those
        self._shown = function
        # For a call like the last: its number of arguments, and its choice's shortcut.
        self._last: tuple[int, Callable[..., Any]] = -1, _miss
        self._backend = environment.gpu_probe()[0]
        functools.update_wrapper(self, function._function, updated=())

    def __repr__(self) -> str:
        return f"<pytile autotuned kernel {self._front.name}>"

    def _repr_html_(self) -> str | None:
        return getattr(self._shown, "_repr_html_", lambda: None)()

    def __reduce__(self) -> tuple[object, ...]:
        return pickling.reduce(
            self, TunedFunction, self._inner, self._configs, self._settings, self._supply, self._hidden
        )

    @dynamo.opaque
    @entry_point
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        count, shortcut = self._last
        if len(args) == count and not kwargs and (result := shortcut(*args)) is not MISS:
            return result
        if self._front.is_factory:
            return self.compile(*args, **kwargs)
        choice = self._choose(args, kwargs, is_call=True)
        if choice.shortcut and not kwargs:
            self._last = len(args), choice.shortcut
        return choice.function(*args, **kwargs, **choice.arguments)

    @entry_point
    def compile(self, /, *args: Any, **kwargs: Any) -> JITKernel:
        """The best kernel for these arguments, with its `config`, `latency`, `ref_latency` and `trials`."""
        choice = self._choose(args, kwargs, is_call=False)
        kernel = choice.function.compile(*args, **kwargs, **choice.arguments)
        if choice.findings:
            best, kernel.trials, kernel.ref_latency = choice.findings
            kernel.config, kernel.latency = dict(kernel.trials[best].config), kernel.trials[best].latency
        return kernel

    def _choose(self, args: Sequence[Any], kwargs: Mapping[str, Any], is_call: bool) -> _Choice:
        given = [*zip(self._names, args), *kwargs.items()]
        inputs = INPUTS.get()
        place = self._backend(), arrays.device_among(_named(inputs)) if inputs else None
        key = place, *[name if name in self._unkeyed else (name, _call_key(v, name)) for name, v in given]
        choice = self._choices.get(key)
        if choice is None or (
            choice.reads.changed() and not choice.function._stands(*args, **kwargs, **choice.arguments)
        ):
            with _TUNING:
                if self._choices.get(key) is choice:  # or another thread has just chosen
                    if choice:  # the function has changed
                        self._shared.clear()
                    are_scalars = [name in self._front.scalar_parameters for name, _ in given]
                    with _inputs.untraced([*args, *kwargs.values()], are_scalars, self._supply) as values:
                        named = dict(zip(kwargs, values[len(args) :]))
                        self._choices[key] = self._decide(values[: len(args)], named, is_call)
                choice = self._choices[key]
                self._shown = choice.function
        return choice

    def _decide(self, args: Sequence[Any], kwargs: Mapping[str, Any], is_call: bool) -> _Choice:
        signature, name = self._front.signature, self._front.name
        takes_sizes = not is_call and not self._front.is_factory
        sizes = {key: value for key, value in kwargs.items() if takes_sizes and key not in self._names}
        try:
            given = signature.bind_partial(*args, **{k: v for k, v in kwargs.items() if k not in sizes}).arguments
        except TypeError as error:
            raise ArgumentError(f"{name}: {error}") from None
        defaults = {p.name: p.default for p in signature.parameters.values() if p.default is not p.empty}
        arguments = {**defaults, **given, **sizes}
        choices = self._configs_for(args, kwargs, arguments)
        configs = samples(choices)
        tunable = {key for config in configs for key in config}
        if tunable & given.keys():
            return _Choice(self._inner, {k: v for k, v in _arguments(configs[0]).items() if k not in arguments})
        optional = () if is_call else (*self._front.scalar_parameters, *self._front.tensor_parameters)
        for missing in self._names:
            if missing not in {*arguments, *tunable, *optional}:
                raise ArgumentError(f"{name} is missing `{missing}`")

        functions: _Functions = {}

        def function_of(config: Config) -> JITFunction:
            if (key := _key(config)) not in functions:
                functions[key] = self._variant(config)
            return functions[key]

        def compile(config: Config) -> JITKernel:
            return function_of(config).compile(*args, **kwargs, **_arguments(config))

        def search() -> Search:
            if isinstance(choices, Marks):
                return Exploration(name, choices, compile, supply, backend, settings)
            return Search(name, choices, compile, supply, backend, settings)

        def problem(hidden: frozenset[str]) -> _store.Problem:
            left_out = {*hidden, *self._front.scalar_parameters, *tunable.intersection(*configs)}
            keyed = {key: value for key, value in arguments.items() if key not in left_out}
            return _store.problem(
                self._inner, keyed, [] if hidden else inputs, self._supply, choices, backend, settings
            )

        inputs, settings = INPUTS.get() or [], self._settings
        backend = backends.choose(arrays.device_among(_named(inputs) or given))
        ordinal = backend.device.ordinal if backend.device else None
        supply = functools.partial(self._inputs_of, {**defaults, **given}, {}, ordinal)
        findings = None
        if self._hidden:
            shared = problem(self._hidden)
            findings, functions = self._shared.get(repr(shared)) or (_store.load(shared, choices)[0], functions)
            is_new = findings is None or not _works(compile, findings.winner)
            if findings is None or is_new:
                _store.save(shared, choices, findings := search().run(), _store.check_of(settings))
            self._shared[repr(shared)] = findings, functions
            if not (is_new or settings.skip_check or _serves(search(), findings)):
                findings = None
        findings = findings or _stored_or_new(problem(frozenset()), choices, search)
        kernel, function = compile(findings.winner), function_of(findings.winner)
        function._is_lazy = False
        match, chosen = function._latest, _arguments(findings.winner)
        assert match
        shortcut = functools.partial(function._dispatcher(match.print_shortcut, _miss), **chosen)
        takes_other_shapes = bool(kernel._program.sizes) or match.kernel is not kernel
        return _Choice(function, chosen, findings, match.reads, None if takes_other_shapes else shortcut)

    def _configs_for(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], arguments: Mapping[str, Any]
    ) -> list[Config] | Marks:
        """A function gets the arguments that it names; or, if it names others, the call's own."""
        if not callable(self._configs):
            return self._configs
        wanted = inspect.signature(self._configs).parameters.values()
        if all(p.name in arguments or p.default is not p.empty for p in wanted):
            return self._checked(self._configs(**{p.name: arguments[p.name] for p in wanted if p.name in arguments}))
        return self._checked(self._configs(*args, **kwargs))

    def _checked(self, configs: Any) -> list[Config]:
        configs = list(configs) if isinstance(configs, Iterable) else []
        if not configs or not all(isinstance(config, Mapping) for config in configs):
            raise self._refuse("configs must be a list of one or more dicts, or a function that returns one")
        for config in configs:
            options_from(config.get(_PASS_CONFIGS))
            _require_static(self._inner, _arguments(config), "a configuration sets")
        return [dict(config) for config in configs]

    def _refuse(self, problem: str) -> CompileError:
        return _refusal(self._inner, problem)

    def _variant(self, config: Config) -> JITFunction:
        """A function of its own, so that the kernels that lose are dropped, and count towards no warning."""
        inner = self._inner
        options = options_from(config.get(_PASS_CONFIGS)).over(inner._options)
        function = JITFunction(self._front, inner._out_idx, inner._target, options)
        function._is_lazy, function._histories = True, inner._histories  # so that later shapes share their code
        return function

    def _inputs_of(
        self, given: Mapping[str, Any], made: dict[Hashable, list[Any]], ordinal: int | None, kernel: JITKernel
    ) -> list[Any]:
        """Configurations with the same parameters share their inputs, through `made`."""
        params, supplied = _inputs.parameters(kernel._program), INPUTS.get()
        own = {} if self._front.is_factory else given
        is_complete = all(param.name in own for param in params)
        if supplied is not None and not (is_complete and not _fits(kernel, supplied)):
            return kernel._arrange(supplied)
        if tuple(params) not in made:
            if callable(self._supply):
                inputs = self._supply(params)
                if not isinstance(inputs, Iterable) or arrays.library_of(inputs):
                    raise self._refuse(f"supply_prog must return a list of arguments, not a {type(inputs).__name__}")
                inputs = kernel._arrange(list(inputs))
            else:
                advice = "supply inputs with pytile.autotuner.set_autotune_inputs, or with supply_prog"
                wanted = [param for param in params if param.name not in own]
                reader = self._settings.reference
                random = iter(_inputs.make(wanted, self._supply, advice, reader, ordinal=ordinal) if wanted else ())
                inputs = [own[param.name] if param.name in own else next(random) for param in params]
            made[tuple(params)] = inputs
        return made[tuple(params)]


def marks_of(function: JITFunction, vary: Vary, budget: float) -> Marks:
    parameters = function._front.signature.parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    _require_static(function, _arguments(vary), "vary names")
    for name, values in vary.items():
        if values is None and not has_ladder(defaults.get(name)):
            cure = f"list them, as in vary={{{name!r}: [...]}}, or give it a default that is a size or a bool"
            raise _refusal(function, f"there is no telling what values `{name}` may take; {cure}")
    for switches in vary.get(_PASS_CONFIGS) or ():
        options_from(switches)
    return Marks.of(vary, defaults, budget)


def _require_static(function: JITFunction, names: Iterable[str], who: str) -> None:
    front = function._front
    static = [name for name in function._names if name not in front.scalar_parameters | front.tensor_parameters]
    for name in names:
        if name not in static:
            known = ", ".join(static) or "none"
            raise _refusal(function, f"{who} `{name}`, which is not a static parameter; it has {known}")


def _refusal(function: JITFunction, problem: str) -> CompileError:
    return CompileError(f"cannot tune {function._front.name}: {problem}", function._front.loc)


def _key(config: Config) -> Hashable:
    return tuple((name, _call_key(value, name)) for name, value in config.items())


def _miss(*values: object) -> object:
    return MISS


def _arguments(config: Mapping[str, Any]) -> Config:
    return {key: value for key, value in config.items() if key != _PASS_CONFIGS}


def _named(inputs: Sequence[Any]) -> dict[str, Any]:
    return {f"input {at}": value for at, value in enumerate(inputs)}


def _stored_or_new(problem: _store.Problem, configs: list[Config] | Marks, search: Callable[[], Search]) -> Findings:
    first = search()
    check, (findings, passed) = _store.check_of(first.settings), _store.load(problem, configs)
    if findings is None or not _works(first.compile, findings.winner):
        _store.save(problem, configs, findings := first.run(), check)
    elif check not in (None, passed):  # it won under a check that may have been weaker
        _store.save(problem, configs, findings := findings if first.upholds(findings) else search().run(), check)
    return findings


def _serves(search: Search, findings: Findings) -> bool:
    """Whether a winner passes the check on a problem other than its own. A factory may have no inputs to try."""
    inputs = INPUTS.get()
    token = INPUTS.set(inputs if inputs and _fits(search.compile(findings.winner), inputs) else None)
    try:
        return search.upholds(findings)
    except _inputs.CannotSupply as error:
        search.warn(f"the winner is reused unchecked, because {error.message}")
        return True
    finally:
        INPUTS.reset(token)


def _works(compile: Callable[[Config], JITKernel], config: Config) -> bool:
    """A stored choice may come from another release, or from shapes that do_not_specialize hides."""
    try:
        compile(config)._usual()
    except Exception:  # the search will meet it again, and say so
        return False
    return True


def _fits(kernel: JITKernel, inputs: Sequence[Any]) -> bool:
    """Inputs may have been set for another kernel that the same block of code calls."""
    try:
        return kernel._accepts(kernel._arrange(inputs))
    except ArgumentError:
        return False
