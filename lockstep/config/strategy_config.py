"""The resolved options of a strategy."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

from lockstep.config.deepspeed import read_deepspeed
from lockstep.config.files import naming_file, path_of, plain_copy, read_document
from lockstep.config.fsdp import read_fsdp
from lockstep.config.options import OPTIONS, check_combination, parse_options
from lockstep.config.parallel_sizes import ParallelSizes
from lockstep.config.settings import DeepSpeedSettings, FsdpSettings, LossScaling
from lockstep.config.statements import Statements
from lockstep.errors import ConfigError

# Every option defaults to this, so that a file can fill it in. None is left after construction, except
# where the annotation allows it.
NOT_GIVEN: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class StrategyConfig:
    """Validated options. One that is not given comes from the backend's own settings, else its default.

    Files are read on construction, so the object can be sent to a machine that lacks them. Not collective.

    Attributes:
        backend: "local", "ddp", "fsdp" or "deepspeed".
        zero_stage: 0 to 3, under DeepSpeed.
        mixed_precision: "no", "bf16", "fp16" or "fp8": the compute type. Master weights stay fp32. "fp8" is
            "bf16" with the blocks' large linear layers multiplied in fp8.
        gradient_accumulation_steps: The micro-batches on each rank in one update.
        global_batch_size: The samples in one update, at any world size. Accumulation is derived from it.
        micro_batch_size: Needed only where there is no prepared loader to read it from.
        max_grad_norm: The default for `step`. None is no clipping.
        fsdp_config: FSDP's settings, as a dict or a path.
        deepspeed_config: DeepSpeed's settings, as a dict or a path.
        offload_optimizer: Keep master weights and optimizer state in host memory.
        offload_parameters: Keep the shards of the weights in host memory.
        activation_checkpointing: Recompute each repeated block in the backward pass. "selective" keeps the results
            of matrix products and attention, and a fraction is the share of the blocks to recompute.
        compile: Apply `torch.compile` to each repeated block.
        fused_loss: Compute a transformers language model's training loss without its whole logits.
        max_tokens: The default for `accumulate`. Under a bridge it regroups each update's rows in the same way.
        sequence_parallel_size: The ranks that share one sequence.
        tensor_parallel_size: The ranks that split each layer's matrices and share a batch.
        expert_parallel_size: The data-parallel ranks over which each layer's experts are spread.
        pipeline_parallel_size: The stages into which the repeated blocks are split. They share a batch.
        device: "auto", "cpu" or "cuda".
        process_group_backend: "auto", "gloo" or "nccl".
        seed: Seeds the RNGs of Python, NumPy and torch, and fixes the data order.
        unused_parameters: "skip" leaves a parameter that no rank used alone, and "zero" gives it a zero gradient.
        dynamic_graph: Under FSDP and ZeRO-3, the ranks agree on each block of every pass, and never replay one.
        timeout: The seconds that a rank waits for the others.
        log_with: Accelerate's trackers for `log`: a name, an object, or a list of them.
        log_dir: Where they write.
        max_skipped_updates: `step` raises at this many updates in a row that were not finite. None is no limit.
        peak_flops: One device's operations per second, for the MFU. None looks the GPU up in a table.

    Raises:
        ConfigError: A file can't be read, or an option is malformed or conflicting.

    Examples:
        >>> json = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}}
        >>> config = StrategyConfig(deepspeed_config=json)
        >>> config.backend, config.zero_stage, config.mixed_precision
        ('deepspeed', 3, 'bf16')
    """

    backend: str = NOT_GIVEN
    zero_stage: int | None = NOT_GIVEN
    mixed_precision: str = NOT_GIVEN
    gradient_accumulation_steps: int = NOT_GIVEN
    global_batch_size: int | None = NOT_GIVEN
    micro_batch_size: int | None = NOT_GIVEN
    max_grad_norm: float | None = NOT_GIVEN
    # These two hold what was written. What it means is in `fsdp` and `deepspeed`, which are compared.
    fsdp_config: Any = dataclasses.field(default=NOT_GIVEN, compare=False)
    deepspeed_config: Any = dataclasses.field(default=NOT_GIVEN, compare=False)
    offload_optimizer: bool = NOT_GIVEN
    offload_parameters: bool = NOT_GIVEN
    activation_checkpointing: bool | float | str = NOT_GIVEN
    compile: bool = NOT_GIVEN
    sequence_parallel_size: int = NOT_GIVEN
    device: str = NOT_GIVEN
    process_group_backend: str = NOT_GIVEN
    seed: int | None = NOT_GIVEN
    unused_parameters: str = NOT_GIVEN
    dynamic_graph: bool = NOT_GIVEN
    timeout: float = NOT_GIVEN
    log_with: Any = NOT_GIVEN
    log_dir: str | None = NOT_GIVEN
    # Here None is a choice.
    max_skipped_updates: int | None = OPTIONS["max_skipped_updates"].default
    peak_flops: float | None = NOT_GIVEN
    fused_loss: bool = NOT_GIVEN
    max_tokens: int | None = NOT_GIVEN
    tensor_parallel_size: int = NOT_GIVEN
    expert_parallel_size: int = NOT_GIVEN
    pipeline_parallel_size: int = NOT_GIVEN

    # The name given to `register_strategy`.
    type: str | None = None
    # One sentence for each setting that has no effect.
    notes: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    fsdp: FsdpSettings = dataclasses.field(init=False, repr=False)
    deepspeed: DeepSpeedSettings | None = dataclasses.field(init=False, repr=False)
    loss_scaling: LossScaling = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        said = Statements(parse_options({name: getattr(self, name) for name in OPTIONS}))
        backend = _choose_backend(said, default="local" if self.type else "ddp")
        fsdp, deepspeed, scaling = FsdpSettings(), None, LossScaling()
        if backend == "fsdp":
            fsdp = _read_fsdp_config(said)
        elif backend == "deepspeed":
            written = _as_mapping(said.options.get("deepspeed_config", {}))
            with naming_file(path_of(written)):
                stored, deepspeed, scaling = read_deepspeed(written, said)
            said.options["deepspeed_config"] = stored or None
        options = {name: option.default for name, option in OPTIONS.items()} | said.options
        if options["max_grad_norm"] == math.inf:
            options["max_grad_norm"] = None
        check_combination(options)
        notes = tuple(dict.fromkeys([*self.notes, *said.notes]))
        derived = {"fsdp": fsdp, "deepspeed": deepspeed, "loss_scaling": scaling, "notes": notes}
        for name, value in (options | derived).items():
            object.__setattr__(self, name, value)
        if deepspeed and deepspeed.zenflow is not None and self.parallel_sizes.splits_models:
            raise ConfigError(
                "ZenFlow picks its columns from whole gradients, so it can't be combined with tensor, expert or "
                "pipeline parallelism. Leave one of them out."
            )
        if self.global_batch_size and self.micro_batch_size:
            self._micro_batches_in_global_batch(self.micro_batch_size)

    @property
    def parallel_sizes(self) -> ParallelSizes:
        """The four `*_parallel_size` options. Not collective."""
        return ParallelSizes(*(getattr(self, f"{kind}_parallel_size") for kind in ParallelSizes._fields))

    def micro_batches_per_update(self, micro_batch_size: int | None, data_parallel_size: int) -> int:
        """The micro-batches of one update over all data-parallel ranks. Not collective.

        Args:
            micro_batch_size: The loader's batch size, or None where it is not known.
            data_parallel_size: The number of parts into which the data is split.

        Raises:
            ConfigError: The batch sizes and the accumulation don't agree.
        """
        in_file = self.deepspeed.micro_batch_size if self.deepspeed else None
        if in_file and micro_batch_size and in_file != micro_batch_size:
            raise ConfigError(
                f"The DeepSpeed config's train_micro_batch_size_per_gpu is {in_file}, but the batch size is "
                f'{micro_batch_size}. Make them agree, or set the key to "auto".'
            )
        accumulated = self.gradient_accumulation_steps * data_parallel_size
        if self.global_batch_size is None:
            return accumulated
        steps_are_fixed = self.gradient_accumulation_steps > 1 or bool(
            self.deepspeed and self.deepspeed.gradient_accumulation_steps
        )
        size = micro_batch_size or self.micro_batch_size
        if size is None and not steps_are_fixed:
            raise ConfigError(
                f"global_batch_size={self.global_batch_size} needs the size of a micro-batch, and these "
                "batches don't tell it. Use a loader from prepare_loader that has a batch_size, or pass "
                "micro_batch_size."
            )
        if size is None:
            agree = self.global_batch_size % accumulated == 0
        else:
            window = self._micro_batches_in_global_batch(size)
            if not steps_are_fixed:
                return window
            agree = window == accumulated
        if not agree:
            total = (
                f"micro-batches of {size} make {size * accumulated}" if size else "whole micro-batches don't"
            )
            raise ConfigError(
                f"The global batch (global_batch_size, or DeepSpeed's train_batch_size) is "
                f"{self.global_batch_size}, but with gradient_accumulation_steps="
                f"{self.gradient_accumulation_steps} on {data_parallel_size} data-parallel ranks, {total}"
                f'{"" if size else " add up to that"}. Leave gradient_accumulation_steps out ("auto" in a '
                "file) to have it derived."
            )
        return accumulated

    def fingerprint(self) -> dict[str, str]:
        """The settings that must be equal on all ranks, as text. Not collective."""
        own = {"fsdp_config", "deepspeed_config", "device", "timeout", "log_with", "log_dir", "peak_flops"}
        fingerprint = {name: repr(getattr(self, name)) for name in [*OPTIONS, "type"] if name not in own}
        fingerprint["log_with"] = "given" if self.log_with else "None"
        fingerprint["device"] = repr(self.device.partition(":")[0])
        for name in ("fsdp", "deepspeed", "loss_scaling"):
            if settings := getattr(self, name):
                fingerprint |= _flatten(name, dataclasses.asdict(settings))
        return fingerprint

    def _micro_batches_in_global_batch(self, size: int) -> int:
        count, rest = divmod(self.global_batch_size or 0, size)
        if rest:
            nearest = " or ".join(str(n * size) for n in (count, count + 1) if n)
            raise ConfigError(
                f"global_batch_size={self.global_batch_size} (train_batch_size in a DeepSpeed file) is not a "
                f"multiple of the micro-batch size, {size}. Make it {nearest}, or change the batch size."
            )
        return count


def _choose_backend(said: Statements, default: str) -> str:
    implied = {"fsdp_config": "fsdp", "deepspeed_config": "deepspeed", "zero_stage": "deepspeed"}
    empty = []
    for option, backend in implied.items():
        if said.options.get(option) == {}:
            del said.options[option]
            empty.append(backend)
        elif option in said.options:
            said.state("backend", backend, f"the option {option}")
    # Templates carry an empty block for a backend that they don't use. Only a lone one is a choice.
    return said.options.setdefault("backend", empty[0] if len(empty) == 1 else default)


def _read_fsdp_config(said: Statements) -> FsdpSettings:
    written = _as_mapping(said.options.get("fsdp_config", {}))
    with naming_file(path_of(written)):
        # A file of its own may repeat the key that it was cut from.
        block = written["fsdp_config"] if list(written) == ["fsdp_config"] else written
        settings = read_fsdp(block, said)
    if said.options.get("offload_parameters"):
        said.state("offload_optimizer", True, "FSDP's offload of parameters (the optimizer moves with them)")
    said.options["fsdp_config"] = plain_copy(block) or None
    return settings


def _as_mapping(settings: Any) -> Mapping[str, Any]:
    return settings if isinstance(settings, Mapping) else read_document(settings)


def _flatten(name: str, value: Any) -> dict[str, str]:
    if not isinstance(value, dict):
        return {name: json.dumps(value, default=str)}
    flat: dict[str, str] = {}
    for key, item in value.items():
        if not str(key).endswith(("_path", "_dir", "_file")):
            flat |= _flatten(f"{name}.{key}", item)
    return flat
