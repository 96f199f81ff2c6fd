"""What every transformation and schedule promises."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from ranvier import functional as F, optimizers

from .table import (
    ROWS,
    SCHEDULES,
    drive,
    each,
    leaves,
    plainest,
    random_tree,
    train,
    trainable,
)

NOT_FACTORIES = {
    "EmptyState",
    "GradientTransformation",
    "GradientTransformationExtraArgs",
    "Schedule",
    "TransformInitFn",
    "TransformUpdateFn",
    "apply_updates",
    "as_optimizer",
}


def flat_tree(dtype=torch.float32):
    """The table's parameters as `as_optimizer` shows them: one level of names."""
    tree = random_tree(dtype)
    return {**tree, "conv": tree["conv"]["kernel"]}


def small_tree():
    """A matrix and a vector, on both sides of each mask, for checks that are slow for each leaf."""
    return random_tree(shapes={"wide": (3, 5), "conv": {"bias": (2,)}})


def test_every_export_has_a_row():
    assert {row.name for row in ROWS + SCHEDULES} == set(optimizers.__all__) - NOT_FACTORIES


@each(ROWS)
def test_update_is_pure_and_keeps_structure(row):
    tx, params, gradients = row.make(optimizers), random_tree(), random_tree()
    _, state = tx.update(gradients, tx.init(params), params)
    before = copy.deepcopy((gradients, state, params))
    generator = torch.get_rng_state()

    updates, after = tx.update(gradients, state, params)

    assert_close(leaves((gradients, state, params)), leaves(before), rtol=0, atol=0)
    assert_close(
        leaves(tx.update(gradients, state, params)), leaves((updates, after)), rtol=0, atol=0
    )
    assert torch.equal(generator, torch.get_rng_state())
    assert F.deep_flatten(after)[1] == F.deep_flatten(tx.init(params))[1]
    assert F.deep_new(updates, lambda x: (x.shape, x.dtype)) == F.deep_new(
        params, lambda x: (x.shape, x.dtype)
    )


@each([row for row in ROWS if row.descends])
def test_optimizer_descends_a_quadratic(row):
    tx, params = row.make(optimizers), random_tree()
    state, start = tx.init(params), sum(x.square().sum() for x in leaves(params))
    for _ in range(16):
        updates, state = tx.update(params, state, params)
        params = optimizers.apply_updates(params, updates)
    assert sum(x.square().sum() for x in leaves(params)) < 0.8 * start


@each(plainest(ROWS))
def test_arrays_and_numbers_are_leaves(row):
    tx, params, gradients = row.make(optimizers), random_tree(), [random_tree(), random_tree()]

    def foreign(tree):
        return F.deep_new(tree, lambda x: x.numpy() if x.ndim else x.item())

    assert_close(train(tx, foreign(params), map(foreign, gradients)), train(tx, params, gradients))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@each([row for row in plainest(ROWS) if row.name != "carry_remainder"])
def test_half_precision_is_computed_in_float32(row, dtype):
    tx, params = row.make(optimizers), random_tree(dtype)
    gradients = F.deep_new(random_tree(dtype), lambda g: g * 1e-3)  # The squares underflow.
    wide_params, wide_gradients = F.deep_new((params, gradients), torch.Tensor.float)

    updates, state = tx.update(gradients, tx.init(params), params)
    expected, wide_state = tx.update(wide_gradients, tx.init(wide_params), wide_params)

    assert_close(updates, F.deep_new(expected, lambda x: x.to(dtype)), rtol=0, atol=0)
    assert_close(leaves(state), leaves(wide_state), rtol=0, atol=0)


@each(ROWS)
def test_derivatives_are_finite_at_zero(row):
    tx = row.make(optimizers)
    params, first, second = trainable(F.zeros_like([random_tree()] * 3))
    total = sum(x.sum() for x in leaves(train(tx, params, [first, second])))
    derivatives = torch.autograd.grad(
        total, leaves((params, first, second)), materialize_grads=True
    )
    assert total.isfinite()
    assert all(derivative.isfinite().all() for derivative in derivatives)


@each(plainest(ROWS))
def test_derivatives_match_finite_differences(row):
    tx = row.make(optimizers)
    params, first, second, direction = (random_tree(torch.float64) for _ in range(4))

    def result(distance):
        moved = F.deep_merge(first, direction, lambda g, d: g + distance * d)
        return sum(x.square().sum() for x in leaves(train(tx, params, [moved, second])))

    zero = torch.zeros((), dtype=torch.float64, requires_grad=True)
    (derivative,) = torch.autograd.grad(result(zero) + 0 * zero, zero)
    assert_close(derivative, (result(1e-6) - result(-1e-6)) / 2e-6, rtol=1e-4, atol=1e-6)


def compiled_rows():
    """The `scale_by_` steps are compiled as parts of the optimizers."""
    rows = [row for row in plainest(ROWS) if not row.name.startswith("scale_by_")]
    quick = ("adamw", "MultiSteps")
    return [
        pytest.param(row, id=row.name, marks=[] if row.name in quick else pytest.mark.interop)
        for row in rows
    ]


@pytest.mark.parametrize("row", compiled_rows())
def test_update_compiles_once_with_fullgraph(row):
    tx, graphs = row.make(optimizers), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = tx._replace(
        update=torch.compile(
            tx.update, fullgraph=True, backend=backend, dynamic=row.name in ("adafactor", "muon")
        )
    )
    params, gradients = small_tree(), [small_tree() for _ in range(3)]
    assert_close(train(compiled, params, gradients), train(tx, params, gradients))
    assert len(graphs) <= 1


def test_transformations_do_not_share_a_limit_on_recompilation():
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        for count in range(3):
            tx = optimizers.chain(*[optimizers.scale(2.0)] * count)
            update = torch.compile(tx.update, fullgraph=True, backend="eager")
            assert update(torch.ones(()), tx.init(None))[0] == 2**count


@each(ROWS)
def test_params_are_optional_unless_the_error_names_the_step(row):
    tx, params, gradients = row.make(optimizers), random_tree(), random_tree()
    state = tx.init(params)
    if row.needs_params:
        with pytest.raises(ValueError, match=f"^{row.needs_params} needs the parameters"):
            tx.update(gradients, state)
    else:
        assert_close(tx.update(gradients, state)[0], tx.update(gradients, state, params)[0])


@each(plainest(ROWS))
def test_a_gradient_of_none_moves_nothing(row):
    tx, params = row.make(optimizers), random_tree()
    after = train(tx, params, [{**random_tree(), "tall": None} for _ in range(2)])
    assert torch.equal(after["tall"], params["tall"])


@each(plainest(ROWS))
def test_no_value_is_read_from_the_device(row):
    tx, params = row.make(optimizers), F.deep_new(small_tree(), lambda x: x.to("meta"))
    assert all(x.is_meta for x in leaves(train(tx, params, [params, params])))


@each(ROWS)
def test_the_default_device_plays_no_part(row):
    tx, params, gradients = row.make(optimizers), random_tree(), [random_tree(), random_tree()]
    with torch.device("meta"):
        after = train(row.make(optimizers), params, gradients)
    assert_close(after, train(tx, params, gradients), rtol=0, atol=0)


def flat_rows():
    """The rows whose masks fit `flat_tree`."""
    return [row for row in ROWS if "kernel" not in repr(row.make(optimizers))]


@each(flat_rows())
def test_as_optimizer_gives_the_pure_results_and_resumes_exactly(row):
    tx, start = row.make(optimizers), flat_tree(torch.float64)
    gradients = [flat_tree(torch.float64) for _ in range(6)]
    params = trainable(start)
    optimizer = optimizers.as_optimizer(tx, params)
    drive(optimizer, params, gradients[:3])

    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    copies = trainable(params)
    resumed = optimizers.as_optimizer(row.make(optimizers), copies)
    resumed.load_state_dict(torch.load(file, weights_only=True))

    drive(optimizer, params, gradients[3:])
    assert_close(params, train(tx, start, gradients), rtol=1e-7, atol=1e-7)
    assert_close(drive(resumed, copies, gradients[3:]), params, rtol=0, atol=0)


@each([row for row in plainest(ROWS) if row.descends])
def test_optimizer_can_be_pickled(row):
    tx, params, gradients = row.make(optimizers), random_tree(), [random_tree(), random_tree()]
    restored = pickle.loads(pickle.dumps(tx))
    assert repr(restored) == repr(tx)
    assert_close(train(restored, params, gradients), train(tx, params, gradients), rtol=0, atol=0)


@each(SCHEDULES)
def test_schedule_agrees_on_numbers_and_tensors(row):
    schedule = row.make(optimizers)
    steps = [*range(50), 10**9]
    values = schedule(torch.tensor(steps))
    assert values.dtype == torch.float64
    np.testing.assert_allclose(values, [float(schedule(step)) for step in steps], atol=1e-14)
    np.testing.assert_array_equal(schedule(np.array(steps)), values.numpy(), strict=True)


@each(SCHEDULES)
def test_schedule_stays_on_the_device_of_its_count(row):
    schedule, steps = row.make(optimizers), torch.arange(50)
    with torch.device("meta"):
        values = schedule(steps)
    assert_close(values, schedule(steps), rtol=0, atol=0)


@pytest.mark.interop
@each(plainest(SCHEDULES))
def test_schedule_compiles_with_fullgraph(row):
    schedule = row.make(optimizers)
    torch.compiler.reset()
    compiled = torch.compile(lambda count: schedule(count), fullgraph=True, backend="eager")
    assert_close(compiled(torch.arange(50)), schedule(torch.arange(50)))
