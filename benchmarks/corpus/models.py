"""Builds an architecture at a tiny size with random weights, and makes its inputs."""

import copy
import inspect
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor, nn

from .architectures import ARCHITECTURES


class Sizes(NamedTuple):
    batch: int
    length: int
    target: int
    classes: int
    patch: int


HEADS, WIDTH, VOCABULARY, IMAGE = 4, 48, 67, 32
# Where sizes coincide, with each other and with the heads, more mistakes raise nothing.
SETTINGS = {"distinct": Sizes(5, 7, 9, 11, 4), "coincide": Sizes(4, 4, 4, 4, 16)}

# A configuration takes whichever of these names it knows.
TINY = {
    "hidden_size d_model n_embd dim emb_dim embedding_size": WIDTH,
    "intermediate_size d_ff n_inner hidden_dim d_inner dff ffn_dim": 40,
    "encoder_ffn_dim decoder_ffn_dim shared_expert_intermediate_size": 40,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads": HEADS,
    "decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads": HEADS,
    "head_dim d_kv d_head": WIDTH // HEADS,
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers": 2,
    "num_encoder_layers num_decoder_layers num_key_value_heads num_experts_per_tok": 2,
    "num_local_experts num_experts n_routed_experts": 6,
    "moe_intermediate_size projection_dim": 20,
    "max_position_embeddings n_positions max_seq_len": 64,
    "vocab_size": VOCABULARY,
    "image_size": IMAGE,
    "pad_token_id": 0,
    "bos_token_id decoder_start_token_id": 1,
    "eos_token_id sep_token_id": 2,
    "use_cache": False,
}


class Case(nn.Module):
    """A model with a labelled batch. Called, it takes the unlabelled `inputs` by position.

    Args:
        eager: Keep attention and experts in the modeling file, and out of torch's fused kernels.
    """

    def __init__(self, name: str, sizes: Sizes, seed: int, *, eager: bool = True) -> None:
        super().__init__()
        torch.manual_seed(seed)
        architecture, kind = ARCHITECTURES[name], hf.CONFIG_MAPPING[name]
        config = kind(**_options(kind, sizes, architecture.config))
        config.num_labels = sizes.classes
        how = dict.fromkeys(["attn_implementation", "experts_implementation"] * eager, "eager")
        self.model = getattr(hf, f"AutoModel{architecture.head}").from_config(config, **how)
        with torch.no_grad():  # tiny or zero weights would hide mistakes
            for weight in self.model.parameters():
                weight.add_(torch.randn_like(weight), alpha=0.1)
        self.architecture, self.batch = architecture, example(architecture.input, sizes)
        self.names = [key for key in self.batch if key not in ("labels", "return_loss")]
        self.inputs = tuple(self.batch[key] for key in self.names)
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:
        output = self.model(**dict(zip(self.names, inputs, strict=True)))
        return output["text_embeds" if "text_embeds" in output else "logits"]

    def step(self) -> Any:
        """Run forward, loss and backward, and return the logits."""
        torch.manual_seed(1)
        output = self.model(**self.batch)
        output.loss.backward()
        return output["logits_per_text" if "logits_per_text" in output else "logits"].detach()

    def promises(self) -> dict[str, Any]:
        """What `rv.diagnose` is told: which input is causal, and which is the padding mask."""
        told = {}
        if "decoder_input_ids" in self.names or self.architecture.head == "ForCausalLM":
            told["causal"] = max(i for i, key in enumerate(self.names) if key.endswith("input_ids"))
        if "attention_mask" in self.names and "pixel_values" not in self.names:
            told["mask"] = self.names.index("attention_mask")
        return told

    def patterns(self) -> list[str]:
        """One for each input, with names for the batch and for the length of a text or a wave."""
        lengths = {"input_ids": "length", "attention_mask": "length"}
        lengths |= {"decoder_input_ids": "target", "input_values": "samples"}
        return [
            " ".join(map(str, ["batch", lengths.get(key, x.shape[1]), *x.shape[2:]]))
            + ("" if x.is_floating_point() else ": int64")
            for key, x in zip(self.names, self.inputs, strict=True)
        ]


def example(kind: str, sizes: Sizes) -> dict[str, Any]:
    """Keyword inputs, with labels. The first sample of a text is padded."""
    batch, length, target, classes, _ = sizes
    tokens, targets = (torch.randint(4, VOCABULARY, (batch, n)) for n in (length, target))
    keep = torch.ones_like(tokens)
    keep[0, -1] = 0
    text = {"input_ids": tokens, "attention_mask": keep}
    image = {"pixel_values": torch.randn(batch, 3, IMAGE, IMAGE)}
    label = {"labels": torch.randint(classes, (batch,))}
    decoder = {"decoder_input_ids": targets.roll(1, 1), "labels": targets}
    mixed = torch.cat([torch.full((batch, 4), 3), tokens], 1)
    kinds: dict[str, dict[str, Any]] = {
        "text": text | {"labels": tokens.clone()},
        "pair": text | decoder,
        "image": image | label,
        "video": {"pixel_values": torch.randn(batch, 4, 3, IMAGE, IMAGE)} | label,
        "wave": {"input_values": torch.randn(batch, 8 * length + 8)} | label,
        "mels": {"input_features": torch.randn(batch, 10, 26)} | decoder,
        "contrastive": {**text, **image, "return_loss": True},
        "captioned": text | image | {"labels": tokens.clone()},
        "interleaved": image | {"input_ids": mixed, "labels": mixed.clone()},
    }
    return kinds[kind]


def _options(kind: Any, sizes: Sizes, special: dict[str, Any]) -> dict[str, Any]:
    known = inspect.signature(kind.__init__).parameters
    table = TINY | {"patch_size": sizes.patch}
    options = {key: value for keys, value in table.items() for key in keys.split() if key in known}
    options |= copy.deepcopy(special)
    for key in {"text_config", "vision_config"} & set(kind.sub_configs):
        given = special.get(key, {})
        inner = hf.CONFIG_MAPPING[given["model_type"]] if given else kind.sub_configs[key]
        options[key] = _options(inner, sizes, given)
    return options
