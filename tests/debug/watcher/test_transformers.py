import copy
import inspect
import re
import sys
import textwrap

import pytest
import torch

import ranvier as rv

pytestmark = pytest.mark.interop

# Batch, length and heads.
SIZES = [(3, 5, 2), (4, 4, 4)]
WIDTH, VOCABULARY = 16, 32


def build(name, batch, length, heads, attention):
    import transformers as hf

    tokens = torch.randint(1, VOCABULARY, (batch, length))
    keep = torch.ones_like(tokens)
    keep[0, -1] = 0
    text = {"input_ids": tokens, "attention_mask": keep, "labels": tokens}
    images = {"pixel_values": torch.randn(batch, 3, 8, 8), "labels": torch.arange(batch)}
    shared = {"attn_implementation": attention, "vocab_size": VOCABULARY}
    blocks = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": heads}
    blocks |= {"intermediate_size": WIDTH, **shared}
    match name:
        case "bert":
            return hf.BertForMaskedLM(hf.BertConfig(**blocks)), text
        case "gpt2":
            config = hf.GPT2Config(n_embd=WIDTH, n_layer=2, n_head=heads, **shared)
            return hf.GPT2LMHeadModel(config), text
        case "llama":
            config = hf.LlamaConfig(num_key_value_heads=heads, **blocks)
            return hf.LlamaForCausalLM(config), text
        case "grouped llama":
            config = hf.LlamaConfig(num_key_value_heads=heads // 2, **blocks)
            return hf.LlamaForCausalLM(config), text
        case "t5":
            sizes = {"d_model": WIDTH, "d_kv": 4, "d_ff": WIDTH, "vocab_size": VOCABULARY}
            config = hf.T5Config(num_layers=2, num_heads=heads, decoder_start_token_id=0, **sizes)
            return hf.T5ForConditionalGeneration(config), text
        case "vit":
            config = hf.ViTConfig(image_size=8, patch_size=4, num_labels=batch, **blocks)
            return hf.ViTForImageClassification(config), images
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], num_labels=batch)
    return hf.ResNetForImageClassification(config), images


def train(model, batch):
    torch.manual_seed(1)
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for _ in range(2):
        loss = model.train()(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "grouped llama", "t5", "vit", "resnet"])
def test_training_gives_no_finding_and_the_same_losses(name, sizes, attention):
    model, batch = build(name, *sizes, attention)
    expected = train(copy.deepcopy(model), batch)
    with rv.watch() as watcher:
        losses = train(model, batch)
    assert (watcher.findings, watcher.faults) == ([], [])
    assert losses == expected


def without_each_transpose(function):
    """Copies of `function`, each of which lacks one `.transpose(1, 2)`."""
    function = inspect.unwrap(function)
    source = textwrap.dedent(inspect.getsource(function))
    for match in re.finditer(r"\.transpose\(1, 2\)", source):
        scope = {}
        broken = source[: match.start()] + source[match.end() :]
        exec(compile(broken, "<broken>", "exec"), function.__globals__, scope)
        yield scope[function.__name__]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize(
    ("name", "layer"),
    [("bert", "BertSelfAttention"), ("gpt2", "GPT2Attention"), ("llama", "LlamaAttention")],
)
def test_a_removed_head_transpose_is_found(name, layer, sizes, attention, monkeypatch):
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    model, batch = build(name, *sizes, attention)
    module = sys.modules[type(model).__module__]
    layer = getattr(module, layer)

    def run():
        with rv.watch(quiet=True) as watcher:
            try:
                logits = model.eval()(**batch).logits.tolist()
            except RuntimeError:
                logits = None
        assert not watcher.faults, watcher.faults[0]
        return logits, watcher.findings

    right, _ = run()
    outcomes = []
    for broken in without_each_transpose(layer.forward):
        with monkeypatch.context() as patch:
            patch.setattr(layer, "forward", broken)
            outcomes.append(run())
    merging = module.eager_attention_forward if attention == "eager" else sdpa_attention_forward
    for broken in without_each_transpose(merging):
        with monkeypatch.context() as patch:
            patch.setattr(module, "eager_attention_forward", broken)
            patch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", broken)
            outcomes.append(run())

    # Some transposes lie on branches that these models do not take.
    changed = [findings for logits, findings in outcomes if logits != right]
    assert len(changed) == 4
    for findings in changed:
        assert any("transpose" in finding.message for finding in findings), findings
