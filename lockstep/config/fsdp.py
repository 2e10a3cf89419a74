"""`fsdp_config`, in the words of FSDP1, FSDP2, Accelerate or transformers."""

from collections.abc import Mapping
from typing import Any, Literal

from lockstep.config import values
from lockstep.config.settings import FsdpSettings
from lockstep.config.statements import Statements, refuse
from lockstep.errors import ConfigError

# In the order of their old numbers, each with: reshard after forward, and the ranks that share a copy.
SHARDING_STRATEGIES: dict[str, tuple[bool | None, int | Literal["node"] | None]] = {
    "full_shard": (True, None),
    "shard_grad_op": (False, None),
    "no_shard": (None, 1),
    "hybrid_shard": (True, "node"),
    "hybrid_shard_zero2": (False, "node"),
}
WRAP_POLICIES = ("transformer_based_wrap", "size_based_wrap", "no_wrap")
DEFAULT_MIN_NUM_PARAMS = 100_000_000

SPELLINGS = {
    "cpu_offload": "offload_params",
    "transformer_cls_names_to_wrap": "transformer_layer_cls_to_wrap",
    "transformer_cls_to_wrap": "transformer_layer_cls_to_wrap",
    "backward_prefetch_policy": "backward_prefetch",
    "mixed_precision_policy": "mixed_precision",
}
HONOURED = (
    "version",
    "sharding_strategy",
    "reshard_after_forward",
    "shard_size",
    "sync_each_batch",
    "auto_wrap_policy",
    "transformer_layer_cls_to_wrap",
    "min_num_params",
    "forward_prefetch",
    "offload_params",
    "activation_checkpointing",
    "mixed_precision",
)
ONE_FORMAT = "checkpoints have one format on every backend"
NO_EFFECT = {
    "backward_prefetch": "FSDP2 always prefetches in the backward pass",
    "cpu_offload_pin_memory": "offloaded parameters are pinned wherever there is a GPU",
    "cpu_ram_efficient_loading": "strategy.init_context() decides how a model is loaded",
    "limit_all_gathers": "FSDP2 needs no such limit",
    "param_init_fn": "strategy.init_context() decides how a model is built",
    "sync_module_states": "all ranks always start from the coordinator's weights",
    "use_orig_params": "FSDP2 always keeps the original parameters",
    "state_dict_type": ONE_FORMAT,
    "final_state_dict_type": ONE_FORMAT,
    "state_dict_config": ONE_FORMAT,
    "optim_state_dict_config": ONE_FORMAT,
    "xla_fsdp_settings": "it is for TPUs",
}
REFUSED = {
    "activation_checkpointing_offload": "offloading activations",
    "ignored_modules": "modules that FSDP leaves alone",
    "xla": "TPUs (XLA)",
    "xla_fsdp_v2": "TPUs (XLA)",
    "xla_fsdp_grad_ckpt": "TPUs (XLA)",
}
KEYS = (*HONOURED, *SPELLINGS, *NO_EFFECT, *REFUSED)


def canonical_key(written: object) -> str:
    key = values.word(written).removeprefix("fsdp_")
    return SPELLINGS.get(key, key)


def read_fsdp(written: Mapping[str, Any], said: Statements) -> FsdpSettings:
    keys = _Keys(written)
    for key, value in keys.values.items():
        if key in REFUSED and not values.is_off(value):
            raise refuse(keys.name(key), REFUSED[key])
        if key in NO_EFFECT:
            said.no_effect(keys.name(key), NO_EFFECT[key])
    # A switch that is off is Accelerate's default, which its tools write out. An option may turn it on.
    if keys.switch("offload_params"):
        said.state("offload_parameters", True, keys.name("offload_params"))
    if keys.switch("activation_checkpointing"):
        said.state("activation_checkpointing", True, keys.name("activation_checkpointing"))
    if not values.is_off(keys.values.get("mixed_precision")):
        name = keys.name("mixed_precision")
        said.state("mixed_precision", values.as_precision(name, keys.values["mixed_precision"]), name)
    return FsdpSettings(
        **_sharding(keys, said),
        **_wrapping(keys, said),
        sync_each_batch=keys.switch("sync_each_batch"),
        forward_prefetch=bool(keys.switch("forward_prefetch")),
    )


class _Keys:
    """The block under canonical keys, with the user's own spelling for messages."""

    def __init__(self, written: Mapping[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        self._spelling: dict[str, str] = {}
        for spelling, value in values.as_block("fsdp_config", written).items():
            key = canonical_key(spelling)
            if key not in KEYS:
                prefix = "fsdp_" if spelling.lower().startswith("fsdp") else ""
                raise values.unknown("fsdp_config key", spelling, [prefix + key for key in KEYS])
            if value is None:
                continue
            if key in self.values and not values.same(self.values[key], value):
                raise ConfigError(
                    f"{self.name(key)} is {self.values[key]!r}, but {spelling}, the same setting, is "
                    f"{value!r}. Keep one."
                )
            self.values[key], self._spelling[key] = value, spelling

    def name(self, key: str) -> str:
        return f"fsdp_config.{self._spelling.get(key, key)}"

    def switch(self, key: str) -> bool | None:
        return values.as_bool(self.name(key), self.values[key]) if key in self.values else None

    def choice(self, key: str, choices: tuple[str, ...]) -> str | None:
        if key not in self.values:
            return None
        # Old files number the choices from 1, and torch's own enum marks one as private.
        text = values.word(self.values[key]).rpartition(".")[2].lstrip("_")
        numbered = {str(number): choice for number, choice in enumerate(choices, 1)}
        known = numbered.get(values.word(self.values[key]), text)
        return known if known in choices else values.as_choice(self.name(key), self.values[key], choices)


def _sharding(keys: _Keys, said: Statements) -> dict[str, Any]:
    version = values.as_int(keys.name("version"), keys.values.get("version", 1), maximum=2)
    strategy = keys.choice("sharding_strategy", tuple(SHARDING_STRATEGIES))
    reshard, size = SHARDING_STRATEGIES[strategy] if strategy else (None, None)
    if "reshard_after_forward" in keys.values:
        # FSDP2's switch, which Accelerate also uses for the names of FSDP1's strategies.
        value, name = keys.values["reshard_after_forward"], keys.name("reshard_after_forward")
        if values.word(value) in ("true", "false", "yes", "no", "on", "off", "0", "1"):
            wanted: bool | None = keys.switch("reshard_after_forward")
            agrees = reshard in (None, wanted) or version == 2
        elif version == 2 and values.word(value).isdigit():
            raise refuse(f"{name}={value}", "resharding to a smaller group", "Use true or false.")
        else:
            second = keys.choice("reshard_after_forward", tuple(SHARDING_STRATEGIES))
            wanted, size = SHARDING_STRATEGIES[str(second)]
            agrees = strategy in (None, second)
        if not agrees:
            raise ConfigError(
                f"{name} is {value!r}, but {keys.name('sharding_strategy')} is "
                f"{keys.values['sharding_strategy']!r}. Keep one."
            )
        if reshard not in (None, wanted):
            said.no_effect(keys.name("sharding_strategy"), f"under fsdp_version 2, {name} decides")
        reshard = wanted
    if "shard_size" in keys.values:
        value = keys.values["shard_size"]
        given: Any = "node" if values.word(value) == "node" else values.as_int(keys.name("shard_size"), value)
        if size == 1 and given != 1:
            raise ConfigError(f"{keys.name('shard_size')} is {value!r}, but NO_SHARD makes it 1. Keep one.")
        size = given
    return {"reshard_after_forward": reshard, "shard_size": size}


def _wrapping(keys: _Keys, said: Statements) -> dict[str, Any]:
    by_class, by_size = "transformer_layer_cls_to_wrap", "min_num_params"
    if callable(keys.values.get("auto_wrap_policy")):
        raise refuse(
            keys.name("auto_wrap_policy"), "wrapping by a function", f"Name the classes in {by_class}."
        )
    if values.is_off(keys.values.get("auto_wrap_policy")):
        keys.values.pop("auto_wrap_policy", None)
    classes = values.as_names(keys.name(by_class), keys.values.get(by_class))
    size = values.as_int(keys.name(by_size), keys.values.get(by_size, 0), minimum=0)
    policy = keys.choice("auto_wrap_policy", WRAP_POLICIES)
    policy = policy or ("size_based_wrap" if size and not classes else "transformer_based_wrap")
    for key, value, needs in ((by_class, classes, WRAP_POLICIES[0]), (by_size, size, WRAP_POLICIES[1])):
        if value and policy != needs:
            said.no_effect(keys.name(key), f"the wrap policy is {policy.upper()}")
    if policy == "size_based_wrap":
        return {"min_num_params": max(size, 1) if by_size in keys.values else DEFAULT_MIN_NUM_PARAMS}
    return {"wrap": False} if policy == "no_wrap" else {"wrap_classes": classes}
