"""The text examples: small and random by default, and against transformers when pretrained."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import ranvier as rv
from examples import bert, gpt2, llama
from examples.generation import generate
from tests.models.common import roughened

TOLERANCE = {"atol": 1e-3, "rtol": 1e-4}
TEXTS = ["The capital of France is", "Once upon a time, in a village by the sea, there lived a"]
SMALL = {"vocabulary": 50, "width": 16, "depth": 2, "heads": 4, "seed": 0}


@pytest.fixture(params=["gpt2", "llama"])
def make(request):
    if request.param == "gpt2":
        return partial(gpt2.gpt2, **SMALL)
    return partial(llama.llama, **SMALL, kv_heads=2, hidden=24, tied=False)


@pytest.fixture
def decoder(make):
    return make().eval()


def test_the_cache_gives_the_logits_of_a_whole_pass(decoder):
    tokens, caches, parts = torch.randint(50, (2, 7)), None, []
    for chunk in tokens.split([3, 1, 2, 1], 1):
        logits, caches = decoder(chunk, caches)
        parts.append(logits)
    assert_close(torch.cat(parts, 1), decoder(tokens)[0])


def test_padding_does_not_change_what_is_generated(decoder):
    tokens, mask = torch.randint(50, (2, 6)), torch.arange(6) >= torch.tensor([[0], [4]])
    alone = [generate(decoder, row[kept][None], 5) for row, kept in zip(tokens, mask, strict=True)]
    assert_close(generate(decoder, tokens, 5, mask=mask), torch.cat(alone))


@pytest.mark.interop
@pytest.mark.parametrize("padded", [False, True])
def test_preallocated_caches_give_the_same_tokens_and_compile_once(make, padded):
    growing, model, graphs = roughened(make()).eval(), make(preallocated=True).eval(), []
    model.load_state_dict(growing.state_dict())
    step = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for length, steps in ((6, 5), (4, 9)):
        tokens = torch.randint(50, (2, length))
        mask = torch.arange(length) >= torch.tensor([[0], [3]]) if padded else None
        assert_close(model(tokens, mask=mask)[0], growing(tokens, mask=mask)[0])
        expected = generate(growing, tokens, steps, mask=mask)
        assert_close(generate(model, tokens, steps, mask=mask), expected)
        assert_close(generate(model, tokens, steps, mask=mask, capacity=12, step=step), expected)
    assert len(graphs) == 1
    with pytest.raises(ValueError, match="4 tokens and 10 steps do not fit in 12"):
        generate(model, tokens, 10, capacity=12)


def test_a_mask_that_is_too_long_does_not_invent_a_cache(decoder):
    with pytest.raises(rv.ShapeError, match="mask"):
        decoder(torch.zeros(1, 3, dtype=torch.int64), mask=torch.ones(1, 5, dtype=torch.bool))


def test_generation_ends_once_every_sample_has_stopped():
    def count(tokens, *_):
        return torch.nn.functional.one_hot(tokens + 1, 10), None

    assert generate(count, torch.tensor([[1], [3]]), 8, stop=4).tolist() == [[2, 3, 4], [4, 4, 4]]


def test_padding_does_not_change_a_sentence_vector():
    model, tokens = bert.bert(**SMALL).eval(), torch.randint(50, (1, 6))
    padded = model(tokens, torch.arange(6)[None] < 4)["sentences"]
    assert_close(padded, model(tokens[:, :4])["sentences"])


def test_gpt2_refuses_a_text_past_its_positions():
    with pytest.raises(rv.ShapeError, match="1024"):
        gpt2.gpt2(**SMALL)(torch.zeros(1, 1025, dtype=torch.int64))


def test_seventy_billion_parameters_compose_without_memory():
    model = llama.llama(**llama.LLAMA_2_70B, device="meta")
    assert all(parameter.is_meta for parameter in model.parameters())
    assert sum(parameter.numel() for parameter in model.parameters()) == 68_976_648_192
    table = str(rv.summary(model))
    assert "68,976,648,192" in table
    assert table.count(" Input ") == 4
    assert "and 159 more like it" in table


@pytest.mark.interop
def test_the_models_compose_without_fake_tensors():
    script = """if True:
        import sys
        from examples import bert, gpt2, llama
        for make in (bert.bert, gpt2.gpt2, llama.llama):
            make(depth=1, device="meta")
        sys.exit(any(name in sys.modules for name in ("sympy", "torch._dynamo")))
    """
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def reference_of(example, kind, side):
    """transformers' model and tokenizer, and `TEXTS` as a batch padded on that side."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(example.REPOSITORY, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = getattr(transformers, kind).from_pretrained(example.REPOSITORY, dtype=torch.float32)
    return model.eval(), tokenizer, tokenizer(TEXTS, padding=True, return_tensors="pt")


@pytest.mark.pretrained
@torch.no_grad()
def test_minilm_matches_transformers():
    reference, _, batch = reference_of(bert, "AutoModel", "right")
    batch["token_type_ids"][:, 4:] = 1
    mask, expected = batch.attention_mask.bool(), reference(**batch).last_hidden_state
    assert not mask.all()
    ours = bert.pretrained()(batch.input_ids, mask, batch.token_type_ids)
    assert_close(ours["tokens"], expected, **TOLERANCE)
    means = torch.stack([row[kept].mean(0) for row, kept in zip(expected, mask, strict=True)])
    assert_close(ours["sentences"], means / means.norm(dim=1, keepdim=True), **TOLERANCE)


@pytest.mark.pretrained
@pytest.mark.parametrize("example", [gpt2, llama], ids=["distilgpt2", "smollm2"])
@torch.no_grad()
def test_a_language_model_matches_transformers_in_logits_and_greedy_tokens(example):
    reference, tokenizer, left = reference_of(example, "AutoModelForCausalLM", "left")
    right = tokenizer(TEXTS, padding=True, padding_side="right", return_tensors="pt")
    single = tokenizer(TEXTS[1:], return_tensors="pt")
    model, stop = example.pretrained(), tokenizer.eos_token_id
    assert model.head.weight is model.words.weight

    for batch in (left, right):
        mask = batch.attention_mask.bool()
        assert not mask.all()
        logits, _ = model(batch.input_ids, mask=mask)
        assert_close(logits[mask], reference(**batch).logits[mask], **TOLERANCE)
    assert_close(model(single.input_ids)[0], reference(**single).logits, **TOLERANCE)

    for batch, mask in ((single, None), (left, left.attention_mask.bool())):
        expected = reference.generate(
            **batch, max_new_tokens=20, do_sample=False, pad_token_id=stop
        )
        tokens = generate(model, batch.input_ids, 20, mask=mask, stop=stop)
        assert tokens.shape[1] == 20
        assert tokens.tolist() == expected[:, batch.input_ids.shape[1] :].tolist()
