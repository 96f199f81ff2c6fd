"""Every transformation and schedule, with arguments to try. The contract and oracle suites read it.

A row builds its subject from a library, so that the same call can be made in Optax.
"""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

from ranvier import functional as F, optimizers

MASK = {"wide": True, "tall": False, "conv": {"kernel": True, "bias": False}, "gain": True}
LABELS = {"wide": "a", "tall": "b", "conv": "a", "gain": "b"}
SHAPES = {"wide": (3, 5), "tall": (6, 4), "conv": {"kernel": (2, 4, 3), "bias": (2,)}, "gain": ()}


@dataclass(frozen=True)
class Row:
    """`descends` marks whole optimizers, and `transposed` those that read (in, out) in Optax."""

    name: str
    make: Callable
    descends: bool = False
    needs_params: str | None = None
    transposed: bool = False
    oracle: bool = True


def call(name, *args, **kwargs):
    def make(library):
        home = library if hasattr(library, name) else library.contrib
        return getattr(home, name)(*args, **kwargs)

    return make


def step(name, *args, needs_params=False, **kwargs):
    return Row(name, call(name, *args, **kwargs), needs_params=name if needs_params else None)


def optimizer(name, *args, needs_params=None, **kwargs):
    return Row(name, call(name, *args, **kwargs), True, needs_params, transposed=name == "muon")


def on_matrices(library, tx):
    return library.masked(tx, {"wide": True, "tall": True, "conv": False, "gain": False})


def fading(library):
    return library.linear_schedule(0.05, 0.01, 30)


DECAY = "add_decayed_weights"

# The first row of each name is the plainest.
ROWS = [
    step("identity"),
    step("set_to_zero"),
    step("stateless", lambda updates, params: updates),
    step("stateless_with_tree_map", lambda update, param: 2 * update),
    step("scale", -0.3),
    step("scale_by_adam"),
    step("scale_by_adadelta"),
    step("scale_by_adamax"),
    step("scale_by_belief"),
    step("scale_by_factored_rms", min_dim_size_to_factor=3),
    step("scale_by_learning_rate", 0.1),
    step("scale_by_learning_rate", 0.1, flip_sign=False),
    step("scale_by_lion"),
    step("scale_by_lion", mode="smooth", smooth_beta=2.0),
    step("scale_by_lion", mode="refined"),
    step("scale_by_param_block_rms", needs_params=True),
    step("scale_by_radam"),
    step("scale_by_rms"),
    step("scale_by_rss"),
    step("scale_by_schedule", lambda count: 1 / (count + 1)),
    step("scale_by_stddev"),
    step("scale_by_trust_ratio", needs_params=True),
    step("scale_by_trust_ratio", 3.0, 0.5, 0.1, needs_params=True),
    step("scale_by_yogi"),
    step("trace", 0.9),
    step("ema", 0.9),
    step("ema", 0.9, debias=False),
    step(DECAY, 0.1, needs_params=True),
    step(DECAY, lambda count: 1 / (count + 4), MASK, needs_params=True),
    step("centralize"),
    step("clip", 0.5),
    step("clip_by_block_rms", 0.8),
    step("clip_by_global_norm", 8.0),
    step("freeze", MASK),
    Row("carry_remainder", call("carry_remainder"), needs_params="carry_remainder", oracle=False),
    Row("add_noise", call("add_noise", 0.01, 0.55, 7), oracle=False),
    Row("scale_by_muon", lambda o: on_matrices(o, o.scale_by_muon()), oracle=False),
    Row("scale_by_shape", lambda o: on_matrices(o, o.scale_by_shape()), oracle=False),
    Row("masked", lambda o: o.masked(o.scale_by_adam(), MASK)),
    Row("with_extra_args_support", lambda o: o.with_extra_args_support(o.trace(0.5))),
    Row("chain", lambda o: o.chain(o.clip_by_global_norm(8.0), o.adam(fading(o))), True),
    Row("partition", lambda o: o.partition({"a": o.adam(0.05), "b": o.sgd(0.1)}, LABELS), True),
    Row("apply_if_finite", lambda o: o.apply_if_finite(o.adam(0.05), 2), True),
    Row("inject_hyperparams", lambda o: o.inject_hyperparams(o.adam)(fading(o)), True),
    Row("MultiSteps", lambda o: o.MultiSteps(o.adam(fading(o)), 2), True),
    Row("MultiSteps", lambda o: o.MultiSteps(o.sgd(0.05, 0.5), lambda n: 1 + n % 3, False), True),
    optimizer("sgd", 0.1),
    optimizer("sgd", 0.05, 0.9),
    optimizer("sgd", 0.05, 0.9, nesterov=True),
    optimizer("adam", 0.05),
    optimizer("adam", 0.05, 0.8, 0.9, 1e-3, 1e-2),
    optimizer("adamw", 0.05, needs_params=DECAY),
    optimizer("adamw", 0.05, weight_decay=0.3, mask=MASK, nesterov=True, needs_params=DECAY),
    optimizer("adabelief", 0.05),
    optimizer("adabelief", 0.05, weight_decay=0.1, nesterov=True, needs_params=DECAY),
    optimizer("adagrad", 0.2),
    optimizer("adadelta", 10.0, needs_params=DECAY),
    optimizer("adadelta", 10.0, weight_decay=0.1, weight_decay_mask=MASK, needs_params=DECAY),
    optimizer("adafactor", 0.05, 3, needs_params="scale_by_param_block_rms"),
    optimizer("adafactor", 0.05, 3, 0.7, 0, False, None, 0.9),
    optimizer("adafactor", 0.05, weight_decay_rate=0.01, needs_params="scale_by_param_block_rms"),
    optimizer("adamax", 0.05),
    optimizer("nadam", 0.05),
    optimizer("radam", 0.1),
    optimizer("radam", 0.1, b2=0.9, nesterov=True),
    optimizer("rmsprop", 0.05),
    optimizer("rmsprop", 0.01, eps=1e-2, eps_in_sqrt=False, momentum=0.9, bias_correction=True),
    optimizer("rmsprop", 0.02, initial_scale=1.0, centered=True, momentum=0.5, nesterov=True),
    optimizer("lamb", 0.05, weight_decay=0.1, needs_params=DECAY),
    optimizer("lars", 10.0, needs_params=DECAY),
    optimizer("lars", 0.02, 0.1, MASK, 0.5, 1e-3, MASK, nesterov=True, needs_params=DECAY),
    optimizer("lion", 0.05, needs_params=DECAY),
    optimizer("yogi", 0.05),
    optimizer("muon", 0.1, needs_params=DECAY),
    optimizer("muon", 0.1, "dion", weight_decay=0.1, preconditioning="aol", needs_params=DECAY),
    optimizer("muon", 0.02, adaptive=True, preconditioning="schatten", needs_params=DECAY),
    optimizer("muon", 0.1, consistent_rms=0.2, preconditioning="spectral", needs_params=DECAY),
    optimizer("muon", 0.1, nesterov=False, adam_learning_rate=0.02, needs_params=DECAY),
    Row("noisy_sgd", call("noisy_sgd", 0.1, key=3), True, oracle=False),
]

SCHEDULES = [
    step("constant_schedule", 0.3),
    step("linear_schedule", 1.0, 0.1, 30, 5),
    step("linear_schedule", 1.0, 0.1, 0),
    step("polynomial_schedule", 1.0, 0.1, 2.5, 30, 5),
    step("exponential_decay", 1.0, 10, 0.5),
    step("exponential_decay", 1.0, 10, 0.5, 3, True, 0.1),
    step("exponential_decay", 0.1, 10, 2.0, end_value=1.0),
    step("cosine_decay_schedule", 1.0, 40, 0.1, 2.0),
    step("warmup_cosine_decay_schedule", 0.0, 1.0, 10, 40, 0.1, 1.5),
    step("warmup_cosine_decay_schedule", 0.0, 1.0, 0, 40),
    step("cosine_onecycle_schedule", 45, 1.0),
    step("linear_onecycle_schedule", 45, 1.0, final_div_factor=10.0),
    step("piecewise_constant_schedule", 1.0, {30: 0.1, 10: 0.5}),
    Row("join_schedules", lambda o: o.join_schedules([fading(o), lambda n: n, fading(o)], [5, 9])),
]


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=[row.name for row in rows])


def plainest(rows):
    return list({row.name: row for row in reversed(rows)}.values())[::-1]


def random_tree(dtype=torch.float32, shapes=SHAPES):
    if isinstance(shapes, dict):
        return {key: random_tree(dtype, shape) for key, shape in shapes.items()}
    return torch.randn(shapes, dtype=torch.float64).to(dtype)


def leaves(tree):
    return list(F.deep_flatten(tree)[0].values())


def train(tx, params, gradients):
    """Return the parameters after one pure step for each gradient."""
    state = tx.init(params)
    for gradient in gradients:
        updates, state = tx.update(gradient, state, params)
        params = optimizers.apply_updates(params, updates)
    return params


def trainable(tensors):
    return F.deep_new(tensors, lambda tensor: torch.nn.Parameter(tensor.clone()))


def drive(optimizer, params, gradients, scheduler=None):
    """Step a torch optimizer once for each gradient, which may hold `None`."""
    for gradient in gradients:
        given = F.deep_flatten(gradient)[0]
        for path, param in F.deep_flatten(params)[0].items():
            param.grad = given[path].clone() if path in given else None
        optimizer.step()
        if scheduler:
            scheduler.step()
    return params
