"""Which transformers models can share their sequences.

Nothing in a model tells whether it mixes tokens outside attention, by a convolution, a recurrence or a bias
on distance. Such a model would run on slices without any error, so only families that a test holds to one
process's numbers are accepted.
"""

from typing import Any

from torch import nn

from lockstep.errors import ConfigError, abridge
from lockstep.internals import transformers_attention as internals
from lockstep.models.kinds import adapter_configs
from lockstep.parallel.sequence.group import OPT_IN_ATTRIBUTE
from lockstep.parallel.sequence.ulysses import require_divisible

FAMILIES = frozenset(
    """
    apertus arcee cohere cohere2 deepseek_v3 ernie4_5 exaone4 gemma gemma2 gemma3_text glm glm4 glm4_moe
    gpt2 gpt_bigcode gpt_neox gpt_oss granite granitemoe helium llama ministral mistral mixtral olmo olmo2
    olmo3 olmoe phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe seed_oss smollm3 starcoder2
    """.split()  # noqa: SIM905
)
CAUSAL_HEADS = ("ForCausalLM", "LMHeadModel")


def check_model(model: Any, size: int, *, has_opted_in: bool) -> None:
    config = model.config
    opt_in = (
        f"set `model.{OPT_IN_ATTRIBUTE} = True` before prepare, and compare a few updates with one process's"
    )
    is_causal_lm = any(kind.__name__.endswith(CAUSAL_HEADS) for kind in type(model).__mro__)
    if (not is_causal_lm and model.base_model is not model) or getattr(config, "add_cross_attention", False):
        raise _refusal(model, "it is not a causal language model. Leave out sequence_parallel_size.")
    if not internals.attention_layers(model) or not internals.has_mask_function(config):
        raise _refusal(
            model,
            "its attention or its masks don't go through transformers' AttentionInterface. Leave out "
            "sequence_parallel_size.",
        )
    if getattr(config, "output_router_logits", False):
        raise _refusal(
            model,
            "its experts' balancing loss would be taken over one slice. Set config.output_router_logits = "
            "False.",
        )
    if not has_opted_in and config.model_type not in FAMILIES:
        raise _refusal(
            model,
            f"the {config.model_type!r} family is not known to mix tokens through attention alone, as are "
            f"{abridge(sorted(FAMILIES), len(FAMILIES))}. If this one does, {opt_in}.",
        )
    if not has_opted_in and not internals.is_stock(model):
        raise _refusal(
            model,
            "it has a forward pass or a loss function of its own. If that honours `shift_labels` and "
            f"`num_items_in_batch`, {opt_in}.",
        )
    require_divisible(config.num_attention_heads, size)


def check_adapters(model: nn.Module) -> None:
    for module in model.modules():
        for settings in adapter_configs(module).values():
            if settings.is_prompt_learning or settings.is_adaption_prompt:
                raise _refusal(model, "its peft method adds tokens to the sequence. Use LoRA.")
            if getattr(settings, "alora_invocation_tokens", None):
                raise _refusal(model, "activated LoRA searches the whole sequence. Use plain LoRA.")


def check_wrapper(model: nn.Module, inner: list[nn.Module]) -> None:
    """What surrounds a transformers model gets slices too. Only peft is known to pass them on."""
    if model not in inner and not type(model).__module__.startswith("peft."):
        raise _refusal(
            model,
            f"it would get one slice of each sequence from the {type(inner[0]).__name__} inside it. If it "
            f"treats each token by itself, or uses lockstep.sequence, set `{OPT_IN_ATTRIBUTE} = True` on it.",
        )


def _refusal(model: nn.Module, reason: str) -> ConfigError:
    return ConfigError(f"Sequence parallelism can't serve {type(model).__name__}: {reason}")
