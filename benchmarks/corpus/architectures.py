"""Two sets of architectures, each with its head, its input, and what `models.TINY` leaves out."""

from typing import Any, NamedTuple


class Architecture(NamedTuple):
    head: str  # completes `AutoModel`
    input: str  # a key in `models.example`
    config: dict[str, Any]


def _group(head: str, input: str, plain: str, **special: Any) -> dict[str, Architecture]:
    configs = {name: {} for name in plain.split()} | special
    return {name: Architecture(head, input, config) for name, config in configs.items()}


_STAGES = {"depths": [1, 1], "hidden_sizes": [12, 20]}
_CONVNEXT = _STAGES | {"num_stages": 2, "patch_size": 4}
_PYRAMID = _STAGES | {"num_encoder_blocks": 2, "strides": [4, 2], "mlp_ratios": [2, 2]}
_PYRAMID |= {"num_attention_heads": [2, 4]}
_SWIN = {"depths": [2, 1], "embed_dim": 12, "num_heads": [2, 4], "window_size": 4, "patch_size": 4}
_VIDEO = {"num_frames": 4, "patch_size": 16}
_WAVE = {"conv_dim": [10, 14], "conv_stride": [4, 2], "conv_kernel": [8, 3], "mask_time_prob": 0.0}
_WAVE |= {"num_conv_pos_embeddings": 6, "num_conv_pos_embedding_groups": 2}
_WAVE |= {"classifier_proj_size": 20}

FIRST = {
    **_group(
        "ForMaskedLM",
        "text",
        "bert albert distilbert roformer xlm squeezebert",
        convbert={"conv_kernel_size": 3},
        funnel={"block_sizes": [1, 1]},
    ),
    **_group("ForCausalLM", "text", "gpt2 llama opt falcon phi qwen3 ctrl", gptj={"rotary_dim": 6}),
    **_group("ForCausalLM", "text", "mixtral gpt_oss", jetmoe={"kv_channels": 12}),
    **_group("ForCausalLM", "text", "", mamba={"state_size": 6, "conv_kernel": 3}),
    **_group("ForCausalLM", "text", "rwkv", lfm2={"layer_types": ["conv", "full_attention"]}),
    **_group(
        "ForSeq2SeqLM",
        "pair",
        "t5 bart prophetnet",
        switch_transformers={"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    ),
    **_group(
        "ForImageClassification",
        "image",
        "vit",
        beit={"use_relative_position_bias": True},
        resnet=_STAGES,
        convnext=_CONVNEXT,
        swin=_SWIN,
        segformer=_PYRAMID | {"sr_ratios": [2, 1], "patch_sizes": [7, 3]},
    ),
    **_group("ForVideoClassification", "video", "", videomae=_VIDEO),
    **_group("ForAudioClassification", "wave", "", wav2vec2=_WAVE),
    **_group(
        "ForSpeechSeq2Seq", "mels", "", whisper={"num_mel_bins": 10, "max_source_positions": 13}
    ),
    **_group("", "contrastive", "clip"),
    **_group("ForImageTextToText", "captioned", "blip"),
    **_group(
        "ForImageTextToText",
        "interleaved",
        "",
        llava={
            "image_token_index": 3,
            "text_config": {"model_type": "llama"},
            "vision_config": {"model_type": "clip_vision_model", "patch_size": 16},
        },
    ),
}

SECOND = {
    **_group(
        "ForMaskedLM",
        "text",
        "deberta deberta-v2 electra mpnet modernbert fnet esm",
        longformer={"attention_window": 4},
        mobilebert={"intra_bottleneck_size": 24},
        nystromformer={"num_landmarks": 64},
    ),
    **_group(
        "ForCausalLM",
        "text",
        "bloom gpt_neox gemma2 gpt_bigcode mpt openai-gpt cohere persimmon xglm qwen2_moe "
        "granitemoe olmoe",
        codegen={"rotary_dim": 6},
        gpt_neo={"attention_types": [[["global", "local"], 1]]},
        mamba2={"num_heads": 8, "state_size": 6, "n_groups": 2, "chunk_size": 4},
        recurrent_gemma={"lru_width": 48, "block_types": ["recurrent", "attention"]},
    ),
    **_group(
        "ForSeq2SeqLM",
        "pair",
        "marian umt5",
        longt5={"local_radius": 2},
        pegasus_x={"block_size": 4, "num_global_tokens": 3},
    ),
    **_group(
        "ForImageClassification",
        "image",
        "dinov2 siglip",
        poolformer=_STAGES | {"num_encoder_blocks": 2},
        regnet=_STAGES | {"groups_width": 4},
        convnextv2=_CONVNEXT,
        swinv2=_SWIN,
        pvt=_PYRAMID | {"sequence_reduction_ratios": [2, 1], "patch_sizes": [4, 2]},
        focalnet={"depths": [1, 1], "embed_dim": 12, "patch_size": 4}
        | {"focal_levels": [2, 2], "focal_windows": [3, 3]},
        mobilevit={"patch_size": 2, "hidden_sizes": [12, 16, 20]}
        | {"neck_hidden_sizes": [4, 6, 8, 10, 12, 14, 16]},
    ),
    **_group("ForVideoClassification", "video", "", timesformer=_VIDEO),
    **_group("ForAudioClassification", "wave", "", wavlm=_WAVE, **{"wav2vec2-conformer": _WAVE}),
}

ARCHITECTURES = FIRST | SECOND
