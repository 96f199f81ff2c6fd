import contextlib
import copy
import html
import io
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import ranvier as rv
from ranvier import cli, layers as L
from ranvier.shapes.dims import evaluate
from tests.debug.diagnosis.test_assertions import Apply


class Mixer(rv.Layer):
    """A custom layer whose rule hides a sublayer and a product."""

    def declare(self, x):
        self.up = L.Dense(6)
        self.weight = rv.Weight((6, x.shape[-1]))

    def output_shape(self, x):
        self.up(x) if isinstance(x, rv.Spec) else None
        return x.shape

    def forward(self, x):
        return self.up(x) @ self.weight


def cells(table, name):
    """The printed cells of the first row called `name`."""
    lines = [line.lstrip("│├└ ").split("  ") for line in str(table).splitlines()]
    return next([cell.strip() for cell in line if cell] for line in lines if line[0] == name)


def shapes(table):
    return {row.name: [str(spec.shape) for spec in row.outputs] for row in table.rows}


def counted_by_torch(module, *inputs, **kwargs):
    """Fused kernels are invisible to torch's counter, so they are switched off."""
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(False, allow_tf32=None):
        counter = FlopCounterMode(display=False)
        with counter:
            module(*inputs, **kwargs)
    return counter.get_total_flops() // 2


def residual():
    image = rv.Input("batch 1 8 8", name="image")
    x = L.Conv(4, 3, padding="same")(image)
    block = rv.Sequential("b 4 h w", L.Conv(4, 1), L.BatchNorm(), name="block")
    return rv.Model(image, L.Dense(2, name="head")(L.Flatten()(x + block(x))))


def test_a_model_prints_as_a_nested_table():
    model = residual()
    model.conv_0.requires_grad_(False)
    expected = """\
Layer           Type                        Output            Parameters  Mult-adds   Memory
────────────────────────────────────────────────────────────────────────────────────────────────────
image           Input                       (batch, 1, 8, 8)                           256 B
conv_0          Conv(4, 3, padding='same')  (batch, 4, 8, 8)          40      2.3 k  1.02 kB  frozen
block           Model                       (batch, 4, 8, 8)          28     1.02 k  1.02 kB
├ conv_0        Conv(4, 1)                  (batch, 4, 8, 8)          20     1.02 k  1.02 kB
└ batch_norm_0  BatchNorm                   (batch, 4, 8, 8)           8             1.02 kB
add                                         (batch, 4, 8, 8)                         1.02 kB
flatten_0       Flatten                     (batch, 256)                             1.02 kB
head            Dense(2)                    (batch, 2)               514        512      8 B
────────────────────────────────────────────────────────────────────────────────────────────────────
Parameters: 582 (542 trainable, 40 frozen)
Multiply-adds for batch = 1: 3.84 k
Memory for batch = 1: 2.37 kB of weights, 5.13 kB of layer outputs"""
    assert str(rv.summary(model)) == expected
    assert "block.conv_0" not in shapes(rv.summary(model, depth=1))
    assert shapes(rv.summary(model, torch.ones(5, 1, 8, 8)))["block.conv_0"] == ["(5, 4, 8, 8)"]
    assert cells(rv.summary(model.half()), "head")[-1] == "4 B"


COSTS = [
    (lambda: nn.Conv2d(4, 6, 3, stride=2, groups=2), ["n 4 n 9"]),
    (lambda: nn.ConvTranspose1d(4, 6, 3, stride=2), ["n 4 n"]),
    (lambda: nn.LSTM(4, 6, 2, bidirectional=True), ["n 2 4"]),
    (lambda: nn.GRUCell(4, 6), ["n 4"]),
    (lambda: nn.MultiheadAttention(8, 2, kdim=4, vdim=6), ["n 2 8", "3 2 4", "3 2 6"]),
    (lambda: Apply(nn.functional.scaled_dot_product_attention), ["2 2 n 4", "2 2 3 4", "2 2 3 6"]),
    (lambda: Apply(lambda a, b: torch.einsum("...ij,jk->...ik", a, b)), ["2 n 4", "4 3"]),
    (lambda: Apply(lambda a, b: torch.tensordot(a, b, ([0], [1]))), ["4 n", "3 4"]),
    (lambda: Apply(lambda a, b: torch.addmm(b[0], mat1=a, mat2=b) @ b.T), ["n 4", "4 3"]),
    (lambda: rv.Sequential("n 3 4", Mixer(), nn.Linear(4, 2)), ["n 3 4"]),
    (lambda: rv.build(nn.Sequential(nn.Linear(4, 4), Mixer()), "n 4"), ["n 4"]),
    (residual, ["n 1 8 8"]),
]


@pytest.mark.parametrize(("make", "patterns"), COSTS)
def test_multiply_adds_are_those_that_torch_counts(make, patterns):
    module = make()
    inputs = [torch.randn(*map(int, p.replace("n", "5").split())) for p in patterns]
    expected = counted_by_torch(module, *inputs)
    assert evaluate(rv.summary(module, *patterns).multiply_adds, {"n": 5}) == expected > 0
    assert rv.summary(module, *inputs).multiply_adds == expected


def test_a_torch_module_gets_formulas_and_allocates_nothing():
    net = nn.Sequential(nn.Conv2d(3, 8, 4, 2, 1), nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)))
    table = rv.summary(net, "batch 3 h w")
    assert shapes(table)["1.1"] == ["(batch, 8, h//4, w//4)"]
    assert cells(table, "0")[-2:] == ["~96*h*w", "~8*h*w bytes"]
    assert cells(rv.summary(net, "1000 3 100000 100000"), "0")[-1] == "80 TB"


def test_tied_and_unused_parameters_are_counted_once():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
            self.spare = nn.Linear(2, 2)
            self.head.weight = self.embed.weight
            self.head.bias.requires_grad_(False)

        def forward(self, tokens):
            return self.head(self.embed(tokens))

    table = rv.summary(Tied(), "batch seq: int")
    assert [(row.name, row.parameters, row.marks) for row in table.rows[1:]] == [
        ("embed", 36, ()),
        ("head", 9, ("tied", "partly frozen")),
        ("spare", 6, ("not called",)),
    ]
    assert (table.parameters, table.trainable) == (51, 42)


@pytest.mark.parametrize("given", ["batch 4", torch.ones(3, 4)], ids=["pattern", "tensor"])
@pytest.mark.parametrize("built", [lambda: nn.Linear(5, 2), lambda: rv.build(L.Dense(2), "b 5")])
def test_a_failure_shows_the_rows_up_to_it(given, built):
    net = nn.Sequential(nn.Linear(4, 6), nn.Sequential(nn.ReLU(), built()), nn.Tanh())
    table = rv.summary(net, given)
    assert [row.name for row in table.rows] == ["input", "0", "1", "1.0", "1.1"]
    assert [row.name for row in table.rows if "failed" in row.marks] == ["1.1"]
    assert f"Failed with {type(table.error).__name__}" in str(table)


@pytest.mark.parametrize("given", ["batch 4", torch.randn(1, 4)], ids=["pattern", "tensor"])
def test_modes_statistics_hooks_and_random_state_are_left_alone(given):
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(2))

        def forward(self, x):
            self.calls += 1
            self.last = x
            return x.add_(torch.rand(4))

    net = nn.Sequential(Restless(), nn.BatchNorm1d(4), nn.Dropout().eval())
    state, random_state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    assert rv.summary(net, given).error is None
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [module.training for module in net] == [True, True, False]
    assert not hasattr(net[0], "last") and not net[0]._forward_hooks


def test_an_unbuilt_module_stays_unbuilt():
    net = nn.Sequential(L.Dense(3))
    assert rv.summary(net, "batch 4").parameters == 15
    assert rv.build(net, "batch 7")[0].weight.shape == (3, 7)


def test_code_that_reads_values_needs_example_tensors():
    net = nn.Sequential(Apply(lambda x: x[:, : int(x.sum())]))
    assert "example tensors" in str(rv.summary(net, "batch 4"))
    assert shapes(rv.summary(net, torch.eye(2, 4)))["0"] == ["(2, 2)"]
    model = rv.Sequential("batch 4", L.Wrap(net, output_shape=lambda x: (x.shape[0], 2)))
    table = rv.summary(model)
    assert (table.error, table.multiply_adds) == (None, None)


def test_a_size_that_the_code_fixes_is_reported():
    table = rv.summary(Apply(lambda x: torch.stack(list(x))), "rows 4")
    assert "as a plain number; the table is for rows = " in str(table)


def test_containers_keywords_and_optional_inputs():
    x, gate = rv.Input("b 4"), rv.Input("b 1", default=1.0)
    model = rv.Model({"x": x, "gate": gate}, {"y": L.Dense(2)(x * gate)})
    assert shapes(rv.summary(model))["gate"] == ["(b, 1)"]
    assert shapes(rv.summary(model, kwargs={"x": rv.Input("n 4")}))["dense_0"] == ["(n, 2)"]


def test_a_long_table_folds_repeated_blocks():
    blocks = [rv.Sequential("b 2", L.Dense(2), L.Dense(2)) for _ in range(40)]
    table = rv.summary(rv.Sequential("b 2", *blocks))
    assert len(table.rows) == 121 and str(table).count("dense_1") == 1
    assert cells(table, "model_39")[-1] == "like model_0"


def test_names_stay_text():
    name = "<b>[red]x[/red]</b>\n\x1b&"
    table = rv.summary(rv.Sequential("b 2", L.Dense(2, name=name)))
    shown = r"<b>[red]x[/red]</b>\n\x1b&"
    assert shown in str(table) and html.escape(shown) in table._repr_html_()


def test_a_torch_module_without_inputs_is_refused():
    with pytest.raises(TypeError, match="needs a pattern or a tensor"):
        rv.summary(nn.Linear(2, 2))


def test_a_ranvier_model_is_summarized_without_the_compiler():
    program = """
import sys, ranvier as rv
from ranvier import layers as L
model = rv.Sequential("batch 3 h w", L.Conv(8, 3, activation="relu"), L.BatchNorm(), L.MaxPool(2),
    L.GlobalAvgPool(), L.Dropout(0.1), L.LayerNorm(), L.Dense(10**10), device="meta")
print(rv.summary(model), {"torch._dynamo", "sympy"} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "90,000,000,256" in result.stdout and result.stdout.endswith("set()\n")


@pytest.fixture
def command(tmp_path, monkeypatch):
    source = "from torch import nn\nnet = nn.Linear(4, 2)\ndef make(): return net\nsize = 3"
    (tmp_path / "summarized.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda *arguments: cli.main(["summary", *arguments])
    sys.modules.pop("summarized", None)


@pytest.mark.parametrize("model", ["summarized:net", "summarized:make", "summarized.py:net"])
def test_the_command_prints_a_summary_and_fails_with_the_model(command, capsys, model):
    assert command(model, "batch 4") == 0
    assert "(batch, 2)" in capsys.readouterr().out
    assert command(model, "batch 5") == 1


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["summarized"], "expected package.module:name"),
        (["absent.module:net"], "there is no module"),
        (["absent.py:net"], "there is no file"),
        (["summarized:nett"], "did you mean 'net'"),
        (["summarized:size"], "not an nn.Module"),
        (["torch.nn:Linear"], "without arguments"),
        (["summarized:net", "batch 4)"], "bad pattern"),
    ],
)
def test_a_mistaken_command_names_the_cause(command, capsys, arguments, says):
    with pytest.raises(SystemExit, match="2"):
        command(*arguments)
    assert says in capsys.readouterr().err


@pytest.mark.interop
@pytest.mark.parametrize("name", ["Bert", "GPT2", "Llama"])
def test_hugging_face_models_are_summarized_from_patterns(name):
    import transformers

    sizes = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{name}Config")(**sizes, intermediate_size=12)
    model, tokens = transformers.AutoModel.from_config(config), torch.ones(3, 5).long()
    table = rv.summary(model, "batch seq: int64")
    assert table.error is None
    assert table.parameters == model.num_parameters()
    assert evaluate(table.multiply_adds, {"batch": 3, "seq": 5}) == counted_by_torch(model, tokens)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiled_and_scripted_modules_are_summarized_without_compiling():
    def backend(graph, _):
        pytest.fail("compiled")

    net, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), torch.randn(2, 4)
    assert rv.summary(torch.compile(net, backend=backend), x).multiply_adds == 24
    scripted = torch.jit.script(net)
    table = rv.summary(scripted, x)
    assert (table.error, table.parameters, scripted.training) == (None, 21, True)
    assert table.multiply_adds is None


def test_a_packed_sequence_costs_only_its_own_positions():
    gru, packed = nn.GRU(4, 6), nn.utils.rnn.pack_sequence([torch.ones(3, 4), torch.ones(2, 4)])
    assert rv.summary(gru, packed).multiply_adds == counted_by_torch(gru, packed) == 5 * 18 * 10


def test_the_top_rows_add_up_when_a_module_is_called_from_outside_its_parent():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = Apply(torch.relu)
            self.body.head = nn.Linear(4, 2)

        def forward(self, x):
            return self.body.head(self.body(x))

    table = rv.summary(Net(), torch.ones(1, 4), depth=1)
    assert sum(row.parameters for row in table.rows) == table.parameters == 10


@pytest.mark.parametrize("make", [lambda: nn.Linear(8, 5), lambda: rv.build(L.Dense(5), "b 8")])
@pytest.mark.parametrize("where", ["head", "inner.head", "forward_.down_proj", "wrapped.module.0"])
def test_shapes_follow_a_layer_that_was_replaced(make, where):
    holders = {
        "head": L.Dense(2, name="head"),
        "inner": rv.Sequential("b 8", L.Dense(2, name="head"), name="inner"),
        "forward_": L.FeedForward(8, name="forward_"),
        "wrapped": L.Wrap(nn.Sequential(nn.Linear(8, 2)), name="wrapped"),
    }
    x = rv.Input("b 8")
    model = rv.Model(x, L.Activation("relu")(holders[where.partition(".")[0]](x).tanh()))
    model.set_submodule(where, make())
    assert model(torch.ones(3, 8)).shape == (3, 5)
    table = rv.summary(model)
    assert [str(row.outputs[0].shape) for row in table.rows if not row.depth][1:] == ["(b, 5)"] * 3
    assert table.parameters == sum(row.parameters for row in table.rows if not row.depth)


def test_a_replacement_that_breaks_a_later_layer_is_reported_there():
    model = rv.Sequential("b 8", L.Dense(4, name="body"), L.Dense(2, name="head"))
    model.body = nn.Linear(8, 5)
    table = rv.summary(model)
    assert isinstance(table.error, rv.ShapeError)
    assert (table.rows[-1].name, table.rows[-1].marks) == ("head", ("failed",))


@pytest.mark.parametrize(("encoding", "name"), [("cp1252", r"\u5c42é"), ("ascii", r"\u5c42\xe9")])
def test_a_table_prints_to_a_stream_that_lacks_its_characters(encoding, name):
    net = nn.Sequential(nn.Sequential(nn.ReLU()), nn.ReLU())
    net[0].add_module("层é", nn.ReLU())
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding)) as stream:
        print(rv.summary(net, "b 3"), flush=True)
    lines = stream.buffer.getvalue().decode(encoding).splitlines()
    assert set(lines[1]) == {"-"}
    assert lines[5].startswith(f"` {name} ")
    assert lines[5].index("ReLU") == lines[0].index("Type")


def test_hooks_that_forward_installs_are_undone_with_the_flag_that_notes_them():
    class Lazy(nn.Linear):
        hooked = False

        def forward(self, x):
            if not self.hooked:
                self.hooked = True
                self.register_forward_hook(lambda _, __, y: y + 1)
            return super().forward(x)

    module = nn.Sequential(Lazy(2, 2))
    rv.summary(module, torch.ones(1, 2))
    assert not module[0].hooked and not module[0]._forward_hooks
