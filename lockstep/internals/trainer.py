"""The private names of transformers' `Trainer` and `TrainingArguments`, other than the methods that are overridden."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import nn

from lockstep.patches import patched


def building_accelerators_with(build: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    from transformers import trainer

    return patched(trainer, "Accelerator", build)


def rotating_in_order(key: Callable[[str], Any]) -> contextlib.AbstractContextManager[None]:
    """Inside, `save_total_limit` takes the checkpoint with the greatest `key` for the newest."""
    from transformers import trainer_utils

    own_order = trainer_utils.sort_checkpoints
    return patched(
        trainer_utils, "sort_checkpoints", lambda *args, **kwargs: sorted(own_order(*args, **kwargs), key=key)
    )


def use_one_device(arguments: Any) -> None:
    """One process that sees several GPUs would wrap the model in `DataParallel`."""
    arguments._n_gpu = min(arguments._n_gpu, 1)


def undo_zero_init(model: nn.Module | None) -> None:
    """After arguments with a ZeRO-3 config, `from_pretrained` shards a model for an engine of DeepSpeed's own."""
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    unset_hf_deepspeed_config()
    if model is None:
        return
    plain: dict[int, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in list(module._parameters.items()):
            if hasattr(parameter, "ds_id"):
                import deepspeed

                if id(parameter) not in plain:
                    with deepspeed.zero.GatheredParameters(parameter):
                        full = parameter.data.to("cpu", copy=True)  # type: ignore[union-attr]
                    plain[id(parameter)] = nn.Parameter(full, parameter.requires_grad)  # type: ignore[union-attr]
                module._parameters[name] = plain[id(parameter)]
