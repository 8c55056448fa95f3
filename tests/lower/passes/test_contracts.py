"""The contracts between passes: a wrong order, a result that is not the pass's to use and an illegal node all fail."""

import dataclasses

import pytest
from tracing import device

from pytile import ir
from pytile.core.options import Options, Variant
from pytile.errors import InternalError
from pytile.lower import STAGES, STEPS
from pytile.lower.analysis.uniformity import uniformity
from pytile.lower.driver import Lowering
from pytile.lower.passes import schedule
from pytile.target import named

NAMES = [step.contract.name for step in STEPS]


def with_passes(change):
    """The stages, with `change` applied to each one's list of passes."""
    return [stage._replace(passes=change(list(stage.passes))) for stage in STAGES]


def with_changed(name, **fields):
    return with_passes(lambda passes: [each._replace(**fields) if each.name == name else each for each in passes])


def lower_with(name, run):
    """Lower a small kernel with `run` in place of one pass."""
    program = device("y[t] = x[t]").program
    steps = schedule(*with_changed(name, run=run, on=(), switches=""))
    return Lowering(steps, program, named("sm_90a"), Variant(), Options()).result()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("insert_barriers", "insert_fences"),
        ("allocate_shared", "insert_barriers"),
        ("await_tma_stores", "insert_barriers"),
        ("assign_threads", "insert_barriers"),
        ("infer_layouts", "repair_conflicts"),
        ("specialize_warps", "pipeline_loops"),
        ("choose_swizzles", "vectorize_loops"),
        ("vectorize_loops", "flatten"),
        ("check_loops", "speculate_loads"),
    ],
)
def test_swapped_passes_fail_at_once(first, second):
    by_name = {step.contract.name: step.contract for step in STEPS}
    other = {first: by_name[second], second: by_name[first]}
    with pytest.raises(InternalError, match="which no earlier pass provides"):
        schedule(*with_passes(lambda passes: [other.get(each.name, each) for each in passes]))


@pytest.mark.parametrize("name", NAMES[:-1])
def test_no_pass_can_be_left_out(name):
    with pytest.raises(InternalError, match="which no earlier pass provides"):
        schedule(*with_passes(lambda passes: [each for each in passes if each.name != name]))


def test_a_result_has_one_owner():
    with pytest.raises(InternalError, match="`offsets`, which has an owner already"):
        schedule(*with_changed("insert_fences", provides="offsets"))


def test_a_pass_that_nothing_requires_is_refused():
    stray = STEPS[0].contract._replace(provides="stray")
    with pytest.raises(InternalError, match="no later pass requires `stray`"):
        schedule(STAGES[0]._replace(passes=(stray, *STAGES[0].passes)), *STAGES[1:])


def test_a_pass_cannot_read_what_it_does_not_require():
    with pytest.raises(InternalError, match="reads `layouts`, which it does not require"):
        lower_with("expand_tiles", lambda body, ctx: ctx.layouts)


def test_a_pass_cannot_change_what_another_owns():
    def meddle(body, ctx):
        ctx.offsets[None] = 0

    with pytest.raises(TypeError, match="does not support item assignment"):
        lower_with("insert_barriers", meddle)


def test_the_configuration_is_frozen():
    def meddle(body, ctx):
        ctx.threads = 1

    with pytest.raises(dataclasses.FrozenInstanceError):
        lower_with("insert_barriers", meddle)


def test_an_analysis_must_be_declared():
    with pytest.raises(InternalError, match="the analysis `uniformity`, which it does not declare"):
        lower_with("hoist_loads", lambda body, ctx: ctx.analysis(uniformity))


def test_a_node_of_an_earlier_stage_is_illegal():
    def relapse(body, ctx):
        return (*body, ir.WgmmaWait(0))

    with pytest.raises(InternalError, match=r"relapse.*WgmmaWait|WgmmaWait.*relapse"):
        lower_with("hoist_loads", relapse)
