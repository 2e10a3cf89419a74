"""What a model exports, as plain data. A checkpoint stores it, so that exporting needs no model code.

A recipe has `files`, texts by name, and `weights`: for each set of weight files, its stem and the
source of each exported name, which is a state-dict key or one of `steps` (see `conversions`). It may have
`metadata` for a stem's file, and a `warning`. For a model that can't be exported it has only `refusal`.
"""

import copy
import functools
import json
import pathlib
import tempfile
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from lockstep.checkpointing.parts.conversions import UnknownConversionError, keys_behind, record
from lockstep.checkpointing.parts.live import LiveModel
from lockstep.internals.bitsandbytes import is_four_bit
from lockstep.internals.state_dicts import without_weights
from lockstep.internals.transformers import as_it_saves
from lockstep.models.kinds import (
    adapter_configs,
    is_diffusers_model,
    is_peft_model,
    is_transformers_model,
)
from lockstep.shards import Shard

ExportMetadata = dict[str, Any]

# Every save needs them, and a large mixture of experts takes seconds. By model: its keys, and its conversions.
_CONVERSIONS: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def export_metadata(model: LiveModel, shards: Mapping[str, Shard], keys: list[str]) -> ExportMetadata:
    """`keys` are those of the model's state dict, in order."""
    module: Any = model.module
    try:
        if is_peft_model(module) or (is_transformers_model(module) and adapter_configs(module)):
            return _adapter_recipe(model, shards)
        if is_transformers_model(module):
            return _transformers_recipe(model, shards, keys)
        if is_diffusers_model(module):
            return _diffusers_recipe(model, shards, keys, adapter_configs(module))
    except Exception as error:
        # That is no reason to fail a save, which holds the whole state in any case.
        return {"refusal": f"{type(error).__name__}: {error}"}
    return {"files": {}, "weights": {"model": {key: key for key in keys}}}


def merged_metadata(model: Any) -> ExportMetadata:
    """For a `MergedModel`, whose module still has its adapters."""
    module, shards, keys = model.module, model.shards, list(model.shards)
    if is_transformers_model(module):
        recipe = _transformers_recipe(model, shards, keys)
    elif is_diffusers_model(module):
        recipe = _diffusers_recipe(model, shards, keys, {})
    else:
        return {"files": {}, "weights": {"model": {key: key for key in keys}}}
    config = json.loads(recipe["files"]["config.json"])
    if any(map(is_four_bit, module.modules())):
        config.pop("quantization_config", None)
    ties = getattr(module, "all_tied_weights_keys", {}).items()
    if any(model.aliases.get(target, target) != model.aliases.get(source, source) for target, source in ties):
        for each in [
            config,
            *(inner for inner in config.values() if isinstance(inner, dict) and "model_type" in inner),
        ]:
            each["tie_word_embeddings"] = False
    return recipe | {
        "files": recipe["files"] | {"config.json": json.dumps(config, indent=2, sort_keys=True) + "\n"}
    }


def keys_of_export(recipe: ExportMetadata) -> set[str]:
    sources = [source for names in recipe.get("weights", {}).values() for source in names.values()]
    return set(keys_behind(sources, recipe.get("steps", [])))


def read_tree(folder: str) -> dict[str, bytes]:
    root = pathlib.Path(folder)
    return {
        path.relative_to(root).as_posix(): path.read_bytes()
        for path in sorted(root.rglob("*"))
        if path.is_file()
    }


def _own_class(module: object) -> type:
    """FSDP swaps a module's class for a subclass of its own making."""
    return next(base for base in type(module).__mro__ if not base.__module__.startswith("torch.distributed"))


def _transformers_recipe(model: LiveModel, shards: Mapping[str, Shard], keys: list[str]) -> ExportMetadata:
    module: Any = model.module
    config = copy.deepcopy(module.config)
    config.architectures = [_own_class(module).__name__]
    files = {}
    if module.is_remote_code():
        from transformers.dynamic_module_utils import custom_object_save

        with tempfile.TemporaryDirectory() as scratch:
            custom_object_save(object.__new__(_own_class(module)), scratch, config=config)
            config.save_pretrained(scratch)
            files = {name: content.decode() for name, content in read_tree(scratch).items()}
    files["config.json"] = config.to_json_string(use_diff=True)
    if module.can_generate():
        files["generation_config.json"] = module.generation_config.to_json_string(
            use_diff=True, keys_to_pop=["compile_config"]
        )
    # Only ties that `from_pretrained` makes again can be left out. Others are written under each name.
    tied = {
        target
        for target, source in getattr(module, "all_tied_weights_keys", {}).items()
        if source in keys and model.aliases.get(target, target) == model.aliases.get(source, source)
    }
    kept = [key for key in keys if key not in tied]
    if _CONVERSIONS.get(module, [None])[0] != kept:
        _CONVERSIONS[module] = kept, _convert_back(model, shards, kept)
    return {"files": files} | _CONVERSIONS[module][1]


def _convert_back(model: LiveModel, shards: Mapping[str, Shard], keys: list[str]) -> ExportMetadata:
    everything = _meta_tensors(model, shards)
    meta_tensors = {key: everything[key] for key in keys if key in everything}
    extras = {key: key for key in keys if key not in meta_tensors}
    try:
        names, steps = record(functools.partial(as_it_saves, model.module), meta_tensors)
    except UnknownConversionError as error:
        warning = (
            f"The export has the names of the model's state dict, which from_pretrained reads, and not those that "
            f"save_pretrained converts them to: {error}."
        )
        return {"weights": {"model": {key: key for key in keys}}, "warning": warning}
    return {"weights": {"model": names | extras}, "steps": steps}


def _meta_tensors(model: LiveModel, shards: Mapping[str, Shard]) -> dict[str, torch.Tensor]:
    keys = [*shards, *model.aliases]
    return {key: torch.empty(shards[model.aliases.get(key, key)].shape, device="meta") for key in keys}


def _diffusers_recipe(
    model: LiveModel, shards: Mapping[str, Shard], keys: list[str], adapters: Any
) -> ExportMetadata:
    """As `save_pretrained`, or for a model with adapters as `save_lora_adapter`."""
    module: Any = model.module
    if not adapters:
        config = json.loads(module.to_json_string()) | {"_class_name": _own_class(module).__name__}
        files = {"config.json": json.dumps(config, indent=2, sort_keys=True) + "\n"}
        return {"files": files, "weights": {"diffusion_pytorch_model": {key: key for key in keys}}}
    recipe: ExportMetadata = {"files": {}, "weights": {}, "metadata": {}}
    for adapter, config in adapters.items():
        stem = "pytorch_lora_weights" if len(adapters) == 1 else f"{adapter}/pytorch_lora_weights"
        recipe["weights"][stem] = _adapter_names(model, shards, adapter, embeddings=False)
        settings = json.dumps(config.to_dict(), indent=2, sort_keys=True, default=sorted)
        recipe["metadata"][stem] = {"lora_adapter_metadata": settings}
    return recipe


def _adapter_recipe(model: LiveModel, shards: Mapping[str, Shard]) -> ExportMetadata:
    import peft

    module: Any = model.module
    # Adapters that were added to a transformers model are stored as if a PeftModel wrapped it.
    prefix = "" if isinstance(module, peft.PeftModel) else "base_model.model."
    base = module if prefix else module.get_base_model()
    files, weights = {}, {}
    for adapter, original in module.peft_config.items():
        config = copy.deepcopy(original)
        config.inference_mode = True
        config.base_model_name_or_path = (
            config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
        )
        settings = config.to_dict()
        if config.task_type is None:
            own = _own_class(base)
            settings["auto_mapping"] = {"base_model_class": own.__name__, "parent_library": own.__module__}
        folder = "" if adapter == "default" or (prefix and len(module.peft_config) == 1) else f"{adapter}/"
        files[f"{folder}adapter_config.json"] = json.dumps(settings, indent=2, sort_keys=True, default=sorted)
        names = _adapter_names(model, shards, adapter, _embeddings_changed(base, config))
        weights[f"{folder}adapter_model"] = {prefix + name: key for name, key in names.items()}
    return {"files": files, "weights": weights}


def _adapter_names(
    model: LiveModel, shards: Mapping[str, Shard], adapter: str, embeddings: bool
) -> dict[str, str]:
    """peft picks and renames the adapter's weights from a state dict of meta tensors."""
    import peft

    module: Any = model.module
    config = module.peft_config[adapter]
    keys = [*shards, *model.aliases]
    computed = ValueError(
        f"peft computes the exported weights of a {config.peft_type.value} adapter from the trained ones. "
        "Load strategy.full_state_dict(model) into a plain copy of the model, and call its save_pretrained"
    )
    if config.is_prompt_learning:
        table = f"prompt_encoder.{adapter}.embedding.weight"
        if [key for key in keys if key.startswith(f"prompt_encoder.{adapter}.")] != [table]:
            raise computed
        # peft would run the encoder, so the modules that it saves beside the prompt are picked here.
        kept = f".modules_to_save.{adapter}."
        return {"prompt_embeddings": table} | {key.replace(kept, "."): key for key in keys if kept in key}
    meta_tensors = _meta_tensors(model, shards)
    key_of = {id(tensor): key for key, tensor in meta_tensors.items()}

    # It asks some modules for their own state dicts, which for sharded weights would take all ranks.
    with without_weights(
        module, lambda weight: torch.nn.Parameter(torch.empty(weight.shape, device="meta"), False)
    ):
        chosen = peft.get_peft_model_state_dict(
            module, dict(meta_tensors), adapter, save_embedding_layers=embeddings
        )
    if any(id(tensor) not in key_of for tensor in chosen.values()):
        raise computed
    return {name: key_of[id(tensor)] for name, tensor in chosen.items()}


def _embeddings_changed(base: Any, config: Any) -> bool:
    """Whether the base model's vocabulary was resized. peft's own test would ask the Hub at every save."""
    if not is_transformers_model(base) or not config.base_model_name_or_path:
        return False
    try:
        original = type(base.config).from_pretrained(config.base_model_name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return False
    sizes = [getattr(each.get_text_config(), "vocab_size", None) for each in (original, base.config)]
    return sizes[0] != sizes[1]
