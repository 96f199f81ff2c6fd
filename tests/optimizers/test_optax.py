"""Optax is the oracle, in float64 so that its own rounding does not use up the tolerance."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch

from ranvier import functional as F, optimizers

from .table import ROWS, SCHEDULES, each, plainest, random_tree, train

pytestmark = pytest.mark.interop


@pytest.fixture(scope="module")
def jax():
    import jax

    with jax.enable_x64():
        yield jax


@pytest.fixture(scope="module")
def jit(jax):
    """Each computation runs once, so compiling it well would take far longer than it saves."""
    options = {
        "xla_backend_optimization_level": 0,
        "xla_llvm_disable_expensive_passes": True,
        "xla_cpu_use_fusion_emitters": False,
        "xla_cpu_parallel_codegen_split_count": 1,
    }
    try:
        jax.jit(abs, compiler_options=options)(1.0)
    except jax.errors.JaxRuntimeError:  # XLA makes no promise to keep its options.
        return jax.jit
    return partial(jax.jit, compiler_options=options)


@pytest.fixture(scope="module")
def optax(jax):
    import optax

    return optax


@each([row for row in ROWS if row.oracle])
def test_fifty_steps_match(row, jax, jit, optax):
    params, gradients = random_tree(), [random_tree() for _ in range(50)]

    def convert(tree):
        def array(x):
            return (x.T if row.transposed and x.ndim == 2 else x).double().numpy()

        return F.deep_new(tree, array)

    theirs = row.make(optax)

    def advance(carried, gradient):
        values, state = carried
        updates, state = theirs.update(gradient, state, values)
        # Applying a bare step's updates in full would send some parameters off to infinity.
        return (optax.apply_updates(values, updates) if row.descends else values, state), updates

    def run(start, stacked):
        return jax.lax.scan(advance, (start, theirs.init(start)), stacked)

    stacked = F.deep_map(lambda *steps: np.stack(steps), *convert(gradients))
    (expected, _), updates = jit(run)(convert(params), stacked)

    tx = row.make(optimizers)
    if row.descends:
        actual = convert(train(tx, params, gradients))
    else:
        state, results, expected = tx.init(params), [], updates
        for gradient in gradients:
            result, state = tx.update(gradient, state, params)
            results.append(convert(result))
        actual = F.deep_map(lambda *steps: np.stack(steps), *results)
    F.deep_merge(actual, expected, lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-5))


@each(SCHEDULES)
def test_schedule_matches(row, jax, jit, optax):
    ours, theirs = row.make(optimizers), row.make(optax)
    expected = jit(jax.vmap(theirs))(np.arange(50))
    np.testing.assert_allclose([float(ours(step)) for step in range(50)], expected, 1e-5, 1e-9)


def test_apply_if_finite_gives_up_when_optax_does(jit, optax):
    ours, theirs = (o.apply_if_finite(o.sgd(1.0, 0.5), 2) for o in (optimizers, optax))
    our_state, their_state = ours.init(0.0), theirs.init(np.zeros(()))
    update = jit(theirs.update)
    for gradient in [1.0, np.inf, 2.0, np.nan, np.inf, np.inf, 3.0]:
        actual, our_state = ours.update(gradient, our_state)
        expected, their_state = update(np.array(gradient), their_state)
        np.testing.assert_allclose([actual, *our_state[:3]], [expected, *their_state[:3]])


# Our `None` means the parameter's dtype, and at least the float32 that Optax gives.
OTHER_DEFAULTS = {
    "adadelta": {"learning_rate"},  # With Optax's, it climbs the loss.
    "adafactor": {"dtype_momentum"},
    "MultiSteps": {"accumulator_dtype"},
    "scale_by_factored_rms": {"decay_rate_fn"},
}
# Weights here are always (out, in).
LEFT_OUT = {"muon_weight_dimension_numbers", "weight_dimension_numbers"}
ONLY_HERE = {"scale_by_shape", "carry_remainder"}


@each([row for row in plainest(ROWS + SCHEDULES) if row.name not in ONLY_HERE])
def test_signature_matches(row, optax):
    def outline(function):
        differing = OTHER_DEFAULTS.get(row.name, ())
        return [
            (name, parameter.kind, None if name in differing else parameter.default)
            for name, parameter in inspect.signature(function).parameters.items()
            if name not in LEFT_OUT
        ]

    theirs = getattr(optax, row.name, None) or getattr(optax.contrib, row.name)
    assert outline(getattr(optimizers, row.name)) == outline(theirs)


def test_muon_reads_a_weight_as_out_by_in(jit, optax):
    gradient = torch.randn(6, 2, dtype=torch.float64)
    ours, theirs = optimizers.muon(1.0), optax.contrib.muon(1.0)
    actual, _ = ours.update(gradient, ours.init(gradient), gradient)
    array = gradient.numpy()
    untransposed, _ = jit(lambda x: theirs.update(x, theirs.init(x), x))(array)
    np.testing.assert_allclose(actual, np.sqrt(3) * untransposed, rtol=1e-6)
