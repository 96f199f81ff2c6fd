import re
import shutil
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import ranvier as rv
from ranvier import layers as L

needs_graphviz = pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz")

NAMES = [
    'a"] --> b["',
    "<script>&amp;</script>",
    r"\N\n\\ %%{x}%%",
    "`**b** __i__` #35; $$x$$",
    "end",
]


def branching():
    x = rv.Input("batch 4", name="features")
    left, right = L.Dense(6, name="wide")(x).chunk(2, -1)
    return rv.Model(x, {"sum": left + right * torch.ones(3), "same": x})


def read_mermaid(text):
    """Each box's lines, and each edge as the titles at its ends around its label."""

    def plain(label):
        return re.sub(r"#(\d+);", lambda found: chr(int(found[1])), label)

    nodes = re.findall(r'^ +(n\d+)\(\[?"([^"]*)"\]?\):::\w+$', text, re.MULTILINE)
    boxes = {key: [*map(plain, label.split("<br/>"))] for key, label in nodes}
    edges = re.findall(r'(n\d+) -->\|"([^"]*)"\| (n\d+)', text)
    return [*boxes.values()], {(boxes[a][0], plain(label), boxes[b][0]) for a, label, b in edges}


def svg_texts(path):
    texts = ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")
    return [text.text.replace("\xa0", " ").strip() for text in texts]


def test_every_edge_carries_its_shape():
    boxes, edges = read_mermaid(str(rv.diagram(branching())))
    assert ["wide", "Dense(6)", "30 parameters"] in boxes
    assert edges == {
        ("features", "(batch, 4)", "wide"),
        ("wide", "(batch, 6)", "chunk"),
        ("chunk", "(batch, 3)", "mul"),
        ("constant_0", "(3,)", "mul"),
        ("chunk", "(batch, 3)", "add"),
        ("mul", "(batch, 3)", "add"),
        ("add", "(batch, 3)", "sum"),
        ("features", "(batch, 4)", "same"),
    }


@pytest.mark.parametrize("name", NAMES)
def test_names_stay_text_in_mermaid(name):
    text = rv.diagram(rv.Sequential("b 2", L.Dense(2, name=name))).mermaid
    assert read_mermaid(text)[0][1][0] == name
    assert not re.search(r"<script|&|%|`|\*|__|\$|\\", text)


@needs_graphviz
def test_names_stay_text_in_pictures(tmp_path):
    model = rv.Sequential("b 2", *[L.Dense(2, name=name) for name in NAMES])
    rv.diagram(model).save(tmp_path / "model.svg")
    assert {*NAMES, "(b, 2)"} <= set(svg_texts(tmp_path / "model.svg"))


@needs_graphviz
def test_the_suffix_picks_the_format(tmp_path):
    picture = rv.diagram(branching())
    for suffix, start in [(".png", b"\x89PNG"), (".dot", b"digraph"), (".mmd", b"flowchart")]:
        picture.save(tmp_path / f"model{suffix}")
        assert (tmp_path / f"model{suffix}").read_bytes().startswith(start)
    assert "<svg" in picture._repr_mimebundle_()["image/svg+xml"]
    with pytest.raises(ValueError, match="unknown diagram format"):
        picture.save(tmp_path / "model.jpeg")


def test_without_graphviz_a_notebook_gets_mermaid_and_no_file_is_lost(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    picture, path = rv.diagram(branching()), tmp_path / "model.svg"
    assert picture._repr_mimebundle_()["text/markdown"].startswith("```mermaid\nflowchart")
    path.write_text("earlier")
    with pytest.raises(RuntimeError, match="needs Graphviz"):
        picture.save(path)
    assert path.read_text() == "earlier"


def test_a_module_with_no_graph_is_sent_to_summary():
    with pytest.raises(TypeError, match="rv.summary"):
        rv.diagram(nn.Linear(2, 2))


def test_the_edges_follow_a_layer_that_was_replaced():
    x = rv.Input("b 4", name="x")
    model = rv.Model(x, L.Dense(2, name="head")(x).tanh())
    model.head = nn.Linear(4, 5)
    assert read_mermaid(rv.diagram(model).mermaid)[1] == {
        ("x", "(b, 4)", "head"),
        ("head", "(b, 5)", "tanh"),
        ("tanh", "(b, 5)", "output"),
    }


def test_a_new_layer_is_drawn_in_any_dtype_and_left_unbuilt():
    model = rv.Sequential("b 4", L.Dense(4), L.Dense(2, name="head")).half()
    model.head = L.Dense(5)
    assert ("head", "(b, 5)", "output") in read_mermaid(rv.diagram(model).mermaid)[1]
    assert not model.head.state_dict()


def residual(blocks, depth):
    start = x = rv.Input("b 2", name="x")
    for block in range(blocks):
        y = x
        for index in range(depth):
            y = L.Dense(2, name=f"dense_{block}_{index}")(y)
        x = x + y
    return rv.diagram(rv.Model(start, x, device="meta"))


def test_a_large_flowchart_lists_each_run_of_layers_in_one_box():
    picture = residual(60, 7)
    boxes, edges = read_mermaid(picture.mermaid)
    assert [f"dense_59_{index} Dense(2)" for index in range(7)] in boxes
    assert {("x", "(b, 2)", "add"), ("dense_0_0 Dense(2)", "(b, 2)", "add")} <= edges
    assert picture.dot.count(" -> ") == 60 * 9 + 1


@pytest.mark.parametrize(("blocks", "depth"), [(1, 501), (300, 1)])
def test_any_flowchart_is_within_what_mermaid_draws(blocks, depth):
    text = residual(blocks, depth).mermaid
    assert len(text) <= 50_000
    assert 0 < text.count("-->") <= 500
    assert "dense_0_0" in text
    assert "output" in text
