"""Whisper, with the weights of `openai/whisper-tiny`.

Run `python -m examples.whisper speech.wav` to transcribe up to 30 seconds of English. It needs
`transformers`, for the spectrogram and the tokenizer.
"""

import sys
import wave
from typing import Any

import torch
from torch import Tensor, nn

import ranvier as rv
from ranvier import layers as L

from .generation import decoder_inputs, generate
from .published import Weights, load, renamed

REPOSITORY = "openai/whisper-tiny"
RATE, SECONDS = 16_000, 30


def attention(heads: int, causal: bool = False) -> L.MultiHeadAttention:
    return L.MultiHeadAttention(heads, causal=causal, bias=["q_proj", "v_proj", "out_proj"])


def encoder(width: int, depth: int, heads: int, **options: Any) -> rv.Model:
    """Gives a vector for every two frames of a log-mel spectrogram."""
    spectrogram = rv.Input("batch 80 frames", name="spectrogram")
    x = L.Conv(width, 3, padding=1, activation="gelu", name="conv1")(spectrogram)
    x = L.Conv(width, 3, stride=2, padding=1, activation="gelu", name="conv2")(x)
    x = L.LearnedPositions(1500, name="positions")(x.transpose(1, 2))
    for index in range(depth):
        x = L.TransformerBlock(attention(heads), L.FeedForward(4 * width), name=f"block_{index}")(x)
    return rv.Model(spectrogram, L.LayerNorm(name="norm")(x), **options)


def decoder(vocabulary: int, width: int, depth: int, heads: int, **options: Any) -> rv.Model:
    """Takes `(tokens, audio, caches, audio_caches)`, and gives `(logits, caches, audio_caches)`."""
    tokens, caches, *_ = decoder_inputs(depth, heads, width // heads, preallocated=True)
    audio = rv.Input(("batch", "source", width), name="audio")
    held = ("batch", heads, "held", width // heads)
    audio_caches = [(rv.Input(held, default=0), rv.Input(held, default=0)) for _ in caches]

    words, extended, projected = L.Embedding(vocabulary, width, name="words"), [], []
    x = L.LearnedPositions(448, name="positions")(words(tokens), start=caches[0][2])
    for index in range(depth):
        block = L.TransformerBlock(
            attention(heads, causal=True),
            L.FeedForward(4 * width),
            cross_attention=attention(heads),
            name=f"block_{index}",
        )
        x, cache, audio_cache = block(
            x, audio, cache=caches[index], context_cache=audio_caches[index]
        )
        extended.append(cache)
        projected.append(audio_cache)
    logits = L.TiedHead(words, name="head")(L.LayerNorm(name="norm")(x))
    return rv.Model([tokens, audio, caches, audio_caches], (logits, extended, projected), **options)


def whisper(
    vocabulary: int = 51865, width: int = 384, depth: int = 4, heads: int = 6, **options: Any
) -> nn.ModuleDict:
    """An `encoder`, which runs once, and a `decoder`, which runs for every token."""
    parts = {
        "encoder": encoder(width, depth, heads, **options),
        "decoder": decoder(vocabulary, width, depth, heads, **options),
    }
    return nn.ModuleDict(parts)


@torch.inference_mode()
def transcribe(
    model: nn.ModuleDict, spectrogram: Tensor, prompt: Tensor, steps: int, stop: int | None = None
) -> Tensor:
    """The likeliest tokens after `(batch, seq)` prompts, which name the language and the task."""
    audio, audio_caches = model["encoder"](spectrogram), None

    def decode(tokens: Tensor, caches: Any, *_: None) -> tuple[Tensor, Any]:
        nonlocal audio_caches
        logits, caches, audio_caches = model["decoder"](tokens, audio, caches, audio_caches)
        return logits, caches

    return generate(decode, prompt, steps, stop=stop)


RENAMES = {
    "proj_out": None,
    r"^model\.": "",
    "embed_tokens": "words",
    "embed_positions": "positions",
    r"layers\.": "block_",
    "self_attn_layer_norm": "attention_norm",
    "encoder_attn_layer_norm": "cross_attention_norm",
    "final_layer_norm": "feed_forward_norm",
    "layer_norm": "norm",
    "self_attn": "attention",
    "encoder_attn": "cross_attention",
    "fc1": "feed_forward.up_proj",
    "fc2": "feed_forward.down_proj",
}


def from_transformers(weights: Weights) -> Weights:
    return renamed(weights, RENAMES)


def pretrained() -> nn.ModuleDict:
    return load(whisper(device="meta"), REPOSITORY, from_transformers)


def read_wav(path: str) -> Tensor:
    """The samples of a 16-bit WAV file, from -1 to 1, with its channels averaged."""
    with wave.open(path) as file:
        channels, sample_bytes, rate, frames, *_ = file.getparams()
        if (sample_bytes, rate) != (2, RATE) or not 0 < frames <= SECONDS * RATE:
            raise ValueError(
                f"expected up to {SECONDS} s of 16-bit sound at {RATE} Hz; {path} has "
                f"{frames / rate:.1f} s of {8 * sample_bytes}-bit sound at {rate} Hz"
            )
        samples = torch.frombuffer(bytearray(file.readframes(frames)), dtype=torch.int16)
    return (samples.reshape(-1, channels) / 2**15).mean(1)


if __name__ == "__main__":
    from transformers import AutoProcessor

    if len(sys.argv) != 2:
        sys.exit(__doc__)
    processor: Any = AutoProcessor.from_pretrained(REPOSITORY, language="en", task="transcribe")
    sound = processor(read_wav(sys.argv[1]).numpy(), sampling_rate=RATE, return_tensors="pt")
    prompt, end = (
        torch.tensor([processor.tokenizer.prefix_tokens]),
        processor.tokenizer.eos_token_id,
    )
    text = transcribe(pretrained(), sound.input_features, prompt, 224, stop=end)[0]
    print(processor.decode(text, skip_special_tokens=True).strip())
