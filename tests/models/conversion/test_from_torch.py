"""What a converted model keeps, and that it computes what the module does."""

import copy
import dataclasses
import pickle
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional as nnf
from torch.testing import assert_close

import ranvier as rv
from ranvier import layers as L
from tests.models.conversion.common import Classifier, Net, assert_same, reloaded


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_keys_paths_frozen_weights_and_modes_stay_and_the_original_is_untouched():
    net = Classifier()
    net.stem.weight.requires_grad_(False)
    net.blocks[1].eval()
    before, random_state = copy.deepcopy(net), torch.get_rng_state()
    model = rv.from_torch(net, "batch 3 h w")

    assert torch.equal(torch.get_rng_state(), random_state)
    assert_close(net.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert [vars(m).keys() for m in net.modules()] == [vars(m).keys() for m in before.modules()]
    assert list(model.state_dict()) == list(net.state_dict())
    assert all(model.get_submodule(path).training == m.training for path, m in net.named_modules())
    assert [p.requires_grad for p in model.parameters()] == [
        p.requires_grad for p in net.parameters()
    ]
    memory = {x.data_ptr() for x in (*net.parameters(), *net.buffers(), net.shift)}
    assert memory.isdisjoint(x.data_ptr() for x in (*model.parameters(), *model.buffers()))
    assert type(model.blocks[-1].conv) is L.Conv and len(model.blocks) == 2
    assert_same(model, net, torch.randn(5, 3, 4, 7))

    other = Classifier()
    model.load_state_dict(other.state_dict())
    net.load_state_dict(model.state_dict())
    assert_same(pickle.loads(pickle.dumps(copy.deepcopy(model))), net, torch.randn(2, 3, 3, 3))


def test_tied_weights_and_shared_modules_stay_so(tmp_path):
    inner = nn.Sequential(nn.Linear(4, 4), nn.GELU())
    net = nn.Sequential(nn.Embedding(9, 4), inner, inner, nn.Linear(4, 9, bias=False))
    net[3].weight = net[0].weight
    model = rv.from_torch(net, "batch seq: int64")
    for each in (model, reloaded(model, tmp_path), rv.merge_lora(rv.lora(model, only="1"))):
        at = each.get_submodule
        assert at("3").weight is at("0").weight and at("1") is at("2")
    assert_same(model, net, torch.randint(9, (2, 5)))


STOCK = {
    "conv": (lambda: nn.Conv1d(4, 6, 4, padding="same", groups=2), "b 4 t", L.Conv),
    "strided": (lambda: nn.Conv2d(4, 2, (3, 2), 2, (1, 0), 2), "b 4 t 8", L.Conv),
    "transposed": (lambda: nn.ConvTranspose1d(4, 2, 3, 2, 1, 1), "b 4 t", L.ConvTranspose),
    "batch_norm": (lambda: nn.BatchNorm1d(4, momentum=None), "b 4 t", L.BatchNorm),
    "layer_norm": (lambda: nn.LayerNorm((2, 4), bias=False), "b t 2 4", L.LayerNorm),
    "rms_norm": (lambda: nn.RMSNorm(4), "b t 4", L.RMSNorm),
    "group_norm": (lambda: nn.GroupNorm(2, 4), "b 4 t", L.GroupNorm),
    "instance_norm": (lambda: nn.InstanceNorm1d(4, affine=True), "b 4 t", L.InstanceNorm),
    "prelu": (lambda: nn.PReLU(4), "b 4 t", L.PReLU),
    "max_pool": (lambda: nn.MaxPool1d(3, 2, 1), "b 4 t", L.MaxPool),
    "avg_pool": (lambda: nn.AvgPool1d(2), "b 4 t", L.AvgPool),
    "dropout": (lambda: nn.Dropout1d(0.5), "b 4 t", L.SpatialDropout),
    "leaky_relu": (lambda: nn.LeakyReLU(0.3), "b t", L.Activation),
    "reflecting": (lambda: nn.Conv1d(4, 2, 3, padding=1, padding_mode="reflect"), "b 4 t", None),
    "unbatched": (lambda: nn.Conv1d(4, 2, 3), "4 t", None),
    "padded_mean": (lambda: nn.AvgPool1d(3, padding=1), "b 4 t", None),
    "no_statistics": (lambda: nn.BatchNorm1d(4, track_running_stats=False), "b 4 t", None),
    "weight_norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), "b t 4", None),
    "lstm": (lambda: nn.LSTM(4, 3, 2, batch_first=True, dropout=0.5), "b t 4", None),
}


@pytest.mark.parametrize("name", STOCK)
def test_a_stock_layer_becomes_ours_only_if_that_is_exact(name, tmp_path):
    make, pattern, kind = STOCK[name]
    net = nn.Sequential(make())
    model = reloaded(rv.from_torch(net, pattern), tmp_path)
    layer = model.get_submodule("0")
    assert type(layer) is kind if kind else not isinstance(layer, rv.Layer)
    assert_same(model, net, torch.randn([int({"b": 4, "t": 9}.get(n, n)) for n in pattern.split()]))


def assign_slices(self, x):
    out = torch.zeros(x.shape[0], x.shape[1] + 1, 4)
    out[:, 1:] = x
    out[:, 0, ::2] += x[:, -1, :2]
    out[out > 1] = 1.0
    return out


def write_through_views(self, x):
    y = x * 2
    row, columns = y[0], y.transpose(1, 2)
    columns[:, 1].mul_(3)
    y.view(-1, 2)[:, 0].add_(1)
    y.narrow(2, 2, 2).neg_()
    y -= 1
    return y, row, columns


def keep_the_old_value(self, x):
    y, total = x + 1, torch.empty(x.shape)
    old = y.clone()
    y.clamp_(max=1).unsqueeze_(0)
    torch.add(old.detach(), 1, out=total)
    return y, old, total, nnf.relu(old - 1, inplace=True)


def stop_gradients(self, x):
    with torch.no_grad():
        scale = self.linear(x).abs().amax()
    return self.linear(x) / scale + x.detach().square()


def stochastic_depth(self, x):
    y = self.linear(x)
    if self.training:
        y = y * y.new_empty(len(x), 1, 1).bernoulli_(0.5).div_(0.5)
    return x + y if self.training else (x + y).softmax(-1)


def attend(self, x):
    q = self.linear(x) * x.size(1) ** -0.5
    rate = 0.5 if self.training else 0.0
    return nnf.scaled_dot_product_attention(q, x, x, dropout_p=rate, is_causal=x.shape[1] > 1)


def unused_draw(self, x):
    if self.training and torch.rand([]) < 0.0:
        return x
    return nnf.dropout(x, 0.5, self.training) + nnf.dropout(x, 0.1, training=True)


def constants(self, x):
    rates = torch.linspace(0, 1, 4)
    return x * rates[2].item() + torch.tensor([1.0, 2, 3, 4]) + torch.arange(x.shape[1])[:, None]


def select_by_value(self, x):
    y = torch.zeros_like(x)
    y[x[..., 0] > 0] = self.linear(x[x[..., 0] > 0])
    return y


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


def custom_function(self, x):
    return Square.apply(self.linear(x))


def cached_table(self, x):
    if getattr(self, "table", None) is None or self.table.shape[0] != x.shape[1]:
        self.table = torch.arange(x.shape[1]).float().cos()[:, None]
    return x + self.table


def pad_if_needed(self, x):
    if x.shape[1] % 4:
        x = nnf.pad(x, (0, 0, 0, -x.shape[1] % 4))
    return x.reshape(x.shape[0], -1, 16)


def resize_if_needed(self, x):
    half = x.mT[..., ::2]
    up = torch.stack([half, half], -1).flatten(-2)
    if up.shape != x.mT.shape:
        up = nnf.interpolate(up, size=x.shape[1])
    return up + x.mT


def shortcut_for_one_step(self, x):
    return x.view(-1, 1, 4) + x if x.shape[1] == 1 else x.cumsum(1) + x


def pad_to_windows(self, x):
    padding = (5 - x.shape[1] % 5) % 5
    return nnf.pad(x, (0, 0, 0, padding)) if padding > 0 else x


def pad_to_pairs(self, x):
    return nnf.pad(x, (0, 0, 0, x.shape[1] % 2)) if x.shape[1] % 2 >= 1 else x


FORWARDS = [
    *(assign_slices, write_through_views, keep_the_old_value, stop_gradients, stochastic_depth),
    *(attend, unused_draw, constants, select_by_value, custom_function, cached_table),
    *(pad_if_needed, resize_if_needed, shortcut_for_one_step, pad_to_windows, pad_to_pairs),
]


@pytest.mark.parametrize("forward", FORWARDS)
def test_outputs_and_gradients_are_the_same_at_other_sizes_in_both_modes(forward, tmp_path):
    net = Net(forward, linear=nn.Linear(4, 4))
    model = reloaded(rv.from_torch(net, "batch seq 4"), tmp_path)
    for shape in ((4, 8, 4), (1, 1, 4), (2, 5, 4)):
        assert_same(model, net, torch.randn(shape))


def test_each_submodule_follows_its_own_mode():
    net = nn.Sequential(*(Net(f, linear=nn.Linear(4, 4)) for f in (stochastic_depth, attend)))
    model, x = rv.from_torch(net, "batch seq 4"), torch.randn(6, 3, 4)
    for path in "01":
        outputs = []
        for module in (net, model):
            module.train().get_submodule(path).eval()
            torch.manual_seed(1)
            outputs.append(module(x))
        assert_close(*outputs)


def test_a_norm_that_the_module_keeps_in_eval_mode_stays_there():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()
            return self

    net = Frozen(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.BatchNorm1d(4))
    assert_same(rv.from_torch(net, "batch 4"), net, torch.randn(5, 4))


def test_layer_drop_skips_each_layer_at_its_rate():
    def forward(self, x):
        for layer in self.layers:
            if self.training and torch.rand([]) < 0.25:
                continue
            x = layer(x)
        return x

    layers = [Net(lambda self, x, step=step: x + step) for step in (1, 2, 4)]
    net = Net(forward, layers=nn.ModuleList(layers))
    model, x = rv.from_torch(net, "batch"), torch.zeros(1)
    totals = []
    for module in (net, model):
        torch.manual_seed(2)
        totals.append([module(x).item() for _ in range(100)])
    assert totals[0] == totals[1] and len(set(totals[0])) > 5
    assert model.eval()(x).item() == 7


def test_a_loop_over_the_experts_that_were_chosen_runs_only_their_writes(tmp_path):
    def forward(self, x):
        chosen, out = nnf.one_hot(self.router(x).argmax(-1), 3).T, torch.zeros_like(x)
        for (index,) in chosen.sum(-1).nonzero():
            (rows,) = torch.where(chosen[index])
            out.index_add_(0, rows, self.experts[index](x[rows]))
            out += 1
        return out

    experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
    net = Net(forward, router=nn.Linear(4, 3), experts=experts)
    model = reloaded(rv.from_torch(net, "tokens 4"), tmp_path)
    for count in (1, 2, 40):
        assert_same(model, net, torch.randn(count, 4))


def test_a_check_on_values_is_still_made():
    def forward(self, x):
        assert x.abs().max().item() < 50
        if x.isnan().any():
            raise ValueError(f"{x.isnan().sum().item()} are NaN")
        return x + 1

    model = rv.from_torch(Net(forward), "batch")
    assert model(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="check at test_from_torch.py"):
        model(torch.tensor([1.0, 99]))


def test_what_the_code_asserts_about_sizes_is_checked_at_the_entry(tmp_path):
    def forward(self, x):
        assert x.size(1) % 8 == 0 and x.size(1) <= 40
        return x[:, :512].sum(1, keepdim=True).squeeze()

    model = reloaded(rv.from_torch(Net(forward), "batch seq"), tmp_path)
    assert model(torch.ones(2, 8)).tolist() == [8, 8]
    for shape, need in (((2, 9), "seq"), ((2, 48), "at most 40"), ((1, 8), "batch to be at least")):
        with pytest.raises(rv.ShapeError, match=f"test_from_torch.py.*needs.*{need}"):
            model(torch.ones(shape))


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    extra: dict
    absent: None = None


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


def test_keyword_inputs_and_structured_outputs(tmp_path):
    class Masked(nn.Module):
        def forward(self, x, scale=1.0, mask=None, how="mean"):
            y = x.masked_fill(~mask, 0) * scale
            return Result(getattr(y, how)(1), {"range": Pair(*y.aminmax())})

    kwargs = {"mask": rv.Input("batch seq: bool"), "scale": 2.0, "how": "sum"}
    model = rv.from_torch(Masked(), "batch seq", kwargs=kwargs)
    x, mask = torch.tensor([[1.0, 2, 3]]), torch.tensor([[True, True, False]])
    assert type(model(x, mask=mask)) is Result
    assert type(reloaded(model, tmp_path, classes=[Result])(x, mask)) is Result
    for each in (model, reloaded(model, tmp_path)):
        result = each(mask=mask, x=x)
        assert (result.logits.item(), result.extra["range"].high.item()) == (6, 4)
        assert result.absent is None


def mixed_precision(self, x):
    y = self.linear(x)
    wide = y.float().softmax(-1).to(y.dtype) + torch.ones(4, dtype=y.dtype)
    masked = wide.masked_fill(x > 0, torch.finfo(y.dtype).min)
    with torch.autocast("cpu", enabled=False):
        exact = self.router(x.to(self.router.weight.dtype)) @ self.linear.weight
    return self.linear(wide), masked, exact, torch.ones(len(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_dtypes_follow_the_model_as_they_follow_the_module(dtype, tmp_path):
    net = Net(mixed_precision, linear=nn.Linear(4, 4), router=nn.Linear(4, 4))
    model, x = rv.from_torch(net, "batch 4"), torch.randn(3, 4)
    with torch.autocast("cpu"):
        assert_close(model(x)[2], net(x)[2], atol=0, rtol=0)
    net.to(dtype)
    for each in (model.to(dtype), rv.from_torch(net, "batch 4")):
        for form in (each, reloaded(each, tmp_path), rv.rewrite(each, lambda *_: None)):
            assert_close(form(x.to(dtype)), net(x.to(dtype)), atol=0, rtol=0)


def test_autocast_that_is_turned_off_for_a_gpu_is_noticed_on_the_cpu():
    def forward(self, x):
        with torch.autocast("cuda", enabled=False):
            return x @ x.T

    with torch.no_grad():
        model, x = rv.from_torch(Net(forward), "batch 4"), torch.randn(3, 4)
    assert not torch.is_autocast_enabled("cuda")
    with torch.autocast("cpu"):
        assert model(x).dtype == torch.float32


def test_ranvier_layers_are_kept_whole_and_no_wrap_is_left():
    inner = rv.Sequential("batch 4", L.Dense(4), nn.Linear(4, 4), L.Chain(nn.Tanh()))
    net = nn.Sequential(inner, L.Lambda(lambda x: x * float(x.sum() > 0), output_shape=lambda x: x))
    model = rv.from_torch(net, "batch 4")
    assert not any(isinstance(module, L.Wrap) for module in model.modules())
    assert_same(model, net, torch.randn(3, 4))


@pytest.mark.interop
def test_torchs_transformer_with_masks(tmp_path):
    def forward(self, source, target, padding):
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        return self.net(source, target, tgt_mask=causal, src_key_padding_mask=padding)

    net = Net(forward, net=nn.Transformer(8, 2, 1, 1, 16, batch_first=True))
    model = reloaded(rv.from_torch(net, "b s 8", "b t 8", "b s: bool"), tmp_path)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    assert_same(model, net, torch.randn(2, 5, 8), torch.randn(2, 4, 8), padding)


@pytest.mark.interop
def test_a_converted_model_compiles_and_exports_in_each_mode():
    net = Net(stochastic_depth, linear=nn.Linear(4, 4))
    model, x = rv.from_torch(nn.Sequential(net), "batch seq 4"), torch.randn(3, 5, 4)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for training in (False, True):
        outputs = []
        for module in (net, compiled):
            torch.manual_seed(1)
            outputs.append(module.train(training)(x))
        assert_close(*outputs)
    assert_close(torch.export.export(model.eval(), (x,)).module()(x), net.eval()(x))


@pytest.mark.interop
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_transformers_model_with_its_own_class_of_output(attention, tmp_path):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 20}
    config = hf.BertConfig(num_hidden_layers=1, attn_implementation=attention, **sizes)
    net = hf.BertModel(config)
    kwargs = {"attention_mask": rv.Input("batch seq: int64"), "output_hidden_states": True}
    model = rv.from_torch(net, "batch seq: int64", kwargs=kwargs).eval()
    assert not any(module._forward_hooks for module in net.modules())
    tokens, mask = torch.randint(20, (2, 6)), (torch.arange(6) < torch.tensor([[6], [4]])).long()
    expected = net.eval()(tokens, attention_mask=mask, output_hidden_states=True)
    assert type(model(tokens, attention_mask=mask)) is type(expected)
    result = reloaded(model, tmp_path)(tokens, attention_mask=mask)
    assert_close(dict(result), dict(expected))
    assert result.pooler_output is result[1]


@pytest.mark.interop
@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_a_transformers_mixture_of_experts(experts, tmp_path):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 20}
    config = hf.MixtralConfig(
        num_hidden_layers=1, num_key_value_heads=1, experts_implementation=experts, **sizes
    )
    net = hf.MixtralModel(config).eval()
    model = rv.from_torch(net, "batch seq: int64", "batch seq: int64", kwargs={"use_cache": False})
    model = reloaded(model, tmp_path)
    for tokens in (torch.randint(20, (1, 2)), torch.randint(20, (3, 7))):
        inputs = tokens, torch.ones_like(tokens)
        assert_close(model(*inputs).last_hidden_state, net(*inputs).last_hidden_state)
