"""What holds for every layer."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings, strategies as st

import ranvier as rv
from ranvier import functional as F, layers as L
from ranvier.shapes.dims import evaluate, names_in

from .cases import every_case

CASES = every_case()

pytestmark = pytest.mark.usefixtures("device")


def leaves(tree):
    return list(F.deep_flatten(tree)[0].values())


def symbols(patterns):
    return F.deep_new((patterns,) if isinstance(patterns, str) else patterns, rv.Input)


def data(inputs, sizes, dtype=torch.float32):
    def draw(x):
        shape = [evaluate(size, sizes) for size in x.shape]
        if x.dtype.is_floating_point:
            return torch.randn(shape).to(dtype)
        return torch.randint(3, shape).to(x.dtype)

    return F.deep_new(inputs, draw)


class Subject:
    """A case's layer in a model, with weights that hide nothing. The batch axis is named `b`."""

    def __init__(self, case):
        self.case, self.layer = case, case.make()
        self.inputs = (symbols(case.inputs), F.deep_new(case.kwargs, rv.Input))
        self.outputs = self.layer(*self.inputs[0], **self.inputs[1])
        self.model = rv.Model(leaves(self.inputs), self.outputs).eval()
        with torch.no_grad():
            for tensor in self.model.parameters():
                tensor.uniform_(-1, 1)
            for tensor in self.model.buffers():
                if tensor.is_floating_point():
                    tensor.add_(torch.rand_like(tensor))
        self.names = sorted(names_in(size for x in leaves(self.inputs) for size in x.shape))
        self.sizes = {name: 6 + 2 * i for i, name in enumerate(self.names)} | {"b": 3}

    def sample(self, dtype=torch.float32, **sizes):
        return data(self.inputs, self.sizes | sizes, dtype)

    def __call__(self, sample):
        return self.model(*leaves(sample))


@pytest.fixture(params=CASES, ids=lambda case: type(case.make()).__name__)
def subject(request):
    return Subject(request.param)


def test_every_layer_has_a_case():
    exported = {name for name in L.__all__ if isinstance(getattr(L, name), type)}
    exported = {name for name in exported if issubclass(getattr(L, name), rv.Layer)}
    assert exported <= {type(case.make()).__name__ for case in CASES}


def test_the_inferred_shape_is_the_real_one_and_the_requirements_are_true(subject):
    @settings(max_examples=12)
    @given(st.fixed_dictionaries({name: st.integers(1, 9) for name in subject.names}))
    def at(sizes):
        args, kwargs = sample = subject.sample(**sizes)
        try:
            outputs = subject(sample)
        except rv.ShapeError:
            with pytest.raises((rv.ShapeError, RuntimeError)):
                subject.layer(*args, **kwargs)
            return
        for real, inferred in zip(leaves(outputs), leaves(subject.outputs), strict=True):
            assert real.shape == tuple(evaluate(size, sizes) for size in inferred.shape)
            assert real.dtype == inferred.dtype

    at()


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("odd", [0, 1], ids=["even", "odd"])
def test_values_and_gradients_agree_with_the_oracle_in_float64(subject, training, odd):
    subject.model.double().train(training)
    twin = copy.deepcopy(subject.layer)
    sample = subject.sample(torch.float64, **{n: size + odd for n, size in subject.sizes.items()})
    floats = [x.requires_grad_() for x in leaves(sample) if x.is_floating_point()]

    def results(run, layer):
        torch.manual_seed(1)
        outputs = leaves(run())
        mix = torch.Generator(outputs[0].device).manual_seed(2)
        loss = sum((y * torch.randn(y.shape, generator=mix)).sum() for y in outputs)
        wanted = [*floats, *layer.parameters()]
        if not loss.requires_grad:
            return outputs
        return [*outputs, *torch.autograd.grad(loss, wanted, materialize_grads=True)]

    def oracle():
        return subject.case.oracle(twin, *sample[0], **sample[1])

    try:
        ours = results(lambda: subject(sample), subject.layer)
    except rv.ShapeError:
        if not odd:
            raise
        with pytest.raises(RuntimeError):  # odd sizes break a requirement, so the oracle fails too
            oracle()
    else:
        torch.testing.assert_close(ours, results(oracle, twin), atol=1e-6, rtol=1e-6)


def test_samples_are_independent_in_eval_mode(subject):
    sample = subject.sample()
    first = F.deep_map(
        lambda x, s: x[:1] if str(s.shape[:1]) == "(b,)" else x, sample, subject.inputs
    )
    together = [y[:1] for y in leaves(subject(sample))]
    torch.testing.assert_close(
        [y[:1] for y in leaves(subject(first))], together, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_an_empty_batch_gives_an_empty_batch(subject, training):
    subject.model.train(training)
    outputs = leaves(subject(subject.sample(b=0)))
    sizes = subject.sizes | {"b": 0}
    expected = [tuple(evaluate(size, sizes) for size in y.shape) for y in leaves(subject.outputs)]
    assert [y.shape for y in outputs] == expected
    assert all(tensor.isfinite().all() for tensor in subject.model.state_dict().values())


def test_bfloat16_stays_bfloat16_and_close(subject):
    sample = subject.sample(torch.bfloat16)
    subject.model.bfloat16()
    halves = leaves(subject(sample))
    subject.model.float()
    singles = leaves(
        subject(F.deep_new(sample, lambda x: x.float() if x.is_floating_point() else x))
    )
    for half, single in zip(halves, singles, strict=True):
        assert half.dtype == (torch.bfloat16 if single.is_floating_point() else single.dtype)
        assert (half.float() - single.float()).norm() <= 0.05 * single.float().norm()


def test_copies_pickles_and_state_dicts_round_trip(subject):
    sample = subject.sample()
    expected = subject(sample)
    fresh = Subject(subject.case).model
    fresh.load_state_dict(subject.model.state_dict())
    for model in (fresh, copy.deepcopy(subject.model), pickle.loads(pickle.dumps(subject.model))):
        torch.testing.assert_close(model(*leaves(sample)), expected, atol=0, rtol=0)


def test_it_compiles_as_one_graph(subject):
    sample = subject.sample()
    compiled = torch.compile(subject.model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*leaves(sample)), subject(sample), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "case", [c for c in CASES if c.wrong], ids=lambda c: type(c.make()).__name__
)
def test_a_wrong_input_names_the_layer(case):
    subject, wrong = Subject(case), symbols(case.wrong)
    subject.layer.name = "suspect"
    with pytest.raises(rv.ShapeError, match="suspect"):
        subject.layer(*wrong, **subject.inputs[1])

    names = names_in(size for x in leaves(wrong) for size in x.shape)
    args, kwargs = data((wrong, subject.inputs[1]), dict.fromkeys(names, 7) | subject.sizes)
    with pytest.raises(Exception, match="suspect"):
        subject.layer(*args, **kwargs)
