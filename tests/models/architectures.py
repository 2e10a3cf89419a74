"""Tiny versions of transformers' architectures."""

import copy

import torch
import transformers

from tests.models.sweep import job_for

WORDS, WIDTH, SPECIAL = 40, 16, 39


def each(value, names):
    return dict.fromkeys(names.split(), value)


SMALL = {
    **each(WORDS, "vocab_size vocab_size_per_layer_input"),
    **each(
        WIDTH,
        "hidden_size d_model n_embd dim embed_dim word_embed_proj_dim projection_dim pooler_hidden_size",
    ),
    **each(24, "intermediate_size d_ff ffn_dim ffn_hidden_size hidden_dim encoder_ffn_dim decoder_ffn_dim"),
    **each(8, "head_dim d_kv embedding_size moe_intermediate_size shared_expert_intermediate_size"),
    **each(
        2, "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers"
    ),
    **each(2, "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads"),
    **each(2, "num_key_value_heads num_experts_per_tok"),
    **each(4, "num_experts num_local_experts n_routed_experts patch_size"),
    **each(8, "image_size"),
    **each(64, "max_position_embeddings n_positions"),
    **each(1, "pad_token_id bos_token_id eos_token_id decoder_start_token_id"),
    **each(SPECIAL, "image_token_index image_token_id"),
    **each(False, "apply_spec_augment"),
}
# These follow from the number of layers.
DERIVED = ("layer_types", "mlp_layer_types", "no_rope_layers", "stage_names", "out_features", "out_indices")


def shrunk(settings, changes):
    small = {}
    for key, value in settings.items():
        if isinstance(value, dict) and key.endswith("_config"):
            small[key] = shrunk(value, changes.get(key, {}))
        elif key not in DERIVED:
            is_rate = isinstance(value, float) and ("drop" in key or "jitter" in key)
            small[key] = 0.0 if is_rate else SMALL.get(key, value)
    return small | {key: value for key, value in changes.items() if not key.endswith("_config")}


def tokens(length=8):
    return torch.randint(2, SPECIAL - 2, (length,))


def text():
    return {"input_ids": tokens(), "labels": tokens()}


def image(size=8):
    return {"pixel_values": torch.randn(3, size, size), "labels": torch.randint(2, ())}


def waveform():
    return {"input_values": torch.randn(80), "labels": torch.randint(2, ())}


def pair():
    return {"input_ids": tokens(), "pixel_values": torch.randn(3, 8, 8)}


def prompt_with_image():
    return pair() | {"input_ids": torch.cat([torch.full((4,), SPECIAL), tokens()]), "labels": tokens(12)}


STAGES = {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [2, 2]}
WAVES = {"conv_dim": [8, 8], "conv_stride": [4, 2], "conv_kernel": [4, 2], "num_conv_pos_embeddings": 4}
WAVES |= {"num_conv_pos_embedding_groups": 2, "num_feat_extract_layers": 2, "classifier_proj_size": 8}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
LATENT |= {"head_dim": 4, "qk_head_dim": 8, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}

# The class, how to draw a sample, and the settings that `SMALL` doesn't cover.
ARCHITECTURES = {
    # Text
    "GPT2LMHeadModel": (text, {}),
    "LlamaForCausalLM": (text, {}),
    "MistralForCausalLM": (text, {"sliding_window": 4}),
    "Qwen3ForCausalLM": (text, {}),
    "Gemma2ForCausalLM": (text, {}),
    "Gemma3ForCausalLM": (text, {}),
    "Phi3ForCausalLM": (text, {}),
    "GPTNeoXForCausalLM": (text, {}),
    "OPTForCausalLM": (text, {}),
    "BloomForCausalLM": (text, {}),
    "FalconForCausalLM": (text, {"num_kv_heads": 2}),
    "Olmo2ForCausalLM": (text, {}),
    "CohereForCausalLM": (text, {}),
    "MambaForCausalLM": (text, {"state_size": 4, "intermediate_size": 32, "time_step_rank": 2}),
    "BertForMaskedLM": (text, {}),
    "RobertaForMaskedLM": (text, {}),
    "AlbertForMaskedLM": (text, {}),
    "DistilBertForMaskedLM": (text, {}),
    "DebertaV2ForMaskedLM": (text, {"embedding_size": WIDTH, "relative_attention": True}),
    "ElectraForMaskedLM": (text, {}),
    "ModernBertForMaskedLM": (text, {"cls_token_id": 1, "sep_token_id": 1}),
    # Encoder-decoder
    "T5ForConditionalGeneration": (text, {"decoder_start_token_id": 0}),
    "UMT5ForConditionalGeneration": (text, {}),
    "BartForConditionalGeneration": (text, {}),
    "PegasusForConditionalGeneration": (text, {}),
    "M2M100ForConditionalGeneration": (text, {}),
    # Mixture of experts
    "MixtralForCausalLM": (text, {"output_router_logits": True}),
    "Qwen2MoeForCausalLM": (text, {}),
    "Qwen3MoeForCausalLM": (text, {}),
    "OlmoeForCausalLM": (text, {}),
    "GraniteMoeForCausalLM": (text, {}),
    "GptOssForCausalLM": (text, {}),
    "DeepseekV3ForCausalLM": (text, LATENT),
    "SwitchTransformersForConditionalGeneration": (
        text,
        {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "decoder_start_token_id": 0},
    ),
    # Vision
    "ViTForImageClassification": (image, {}),
    "BeitForImageClassification": (image, {"use_relative_position_bias": True}),
    "Dinov2ForImageClassification": (image, {}),
    "ConvNextForImageClassification": (image, STAGES),
    "ResNetForImageClassification": (lambda: image(32), STAGES),
    "SwinForImageClassification": (
        lambda: image(16),
        {"depths": [2, 2], "num_heads": [2, 2], "window_size": 2},
    ),
    # Audio
    "Wav2Vec2ForSequenceClassification": (waveform, WAVES),
    "HubertForSequenceClassification": (waveform, WAVES),
    "WhisperForConditionalGeneration": (
        lambda: {"input_features": torch.randn(8, 12), "labels": tokens()},
        {"num_mel_bins": 8, "max_source_positions": 6, "begin_suppress_tokens": None},
    ),
    # Multimodal
    # At the usual scale the gradient norm is so large that 1e-5 is its last bit.
    "CLIPModel": (pair, {"logit_scale_init_value": 0.5}),
    "SiglipModel": (pair, {"text_config": {"projection_size": WIDTH}}),
    "LlavaForConditionalGeneration": (prompt_with_image, {}),
    "PaliGemmaForConditionalGeneration": (
        lambda: prompt_with_image() | {"token_type_ids": (torch.arange(12) >= 6).long()},
        {},
    ),
    "BlipForConditionalGeneration": (
        lambda: pair() | text(),
        {"text_config": {"encoder_hidden_size": WIDTH}},
    ),
}
CONTRASTIVE = ("CLIPModel", "SiglipModel")


def architecture_job(name):
    kind = getattr(transformers, name)
    row, changes = ARCHITECTURES[name]
    settings = shrunk(kind.config_class().to_dict(), changes)
    extra = {"return_loss": True} if name in CONTRASTIVE else {}
    return job_for(
        lambda: kind(kind.config_class.from_dict(copy.deepcopy(settings))),
        row,
        lambda model, batch: model(**batch, **extra).loss,
    )
