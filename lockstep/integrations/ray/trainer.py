"""A Ray `TorchTrainer` whose workers each get a strategy."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

from lockstep.config import StrategyConfig, load_config, names
from lockstep.config.load import Spec
from lockstep.config.options import OPTIONS
from lockstep.errors import ConfigError, suggest
from lockstep.integrations.ray.checkpoints import check_before_first_update
from lockstep.strategies import ray_setup
from lockstep.strategies.registry import create_strategy, register_strategy, set_aside_own_options


def create_trainer(train_fn: Callable[..., Any], strategy: Spec = "accelerate", **arguments: Any) -> Any:
    """A `TorchTrainer` whose workers each get a strategy. Not collective: the driver calls it.

    Args:
        train_fn: Run as `train_fn(strategy, config)`, where `config` is `train_loop_config` or {}.
        strategy: What `create_strategy` takes. It is resolved here, so its files need exist on the driver only.
        **arguments: Those of `TorchTrainer`, and any options of the strategy.

    Raises:
        ConfigError: Ray is not installed, an argument is unknown, or the workers don't fit the strategy.
    """
    trainer_class = ray_setup.trainer_class()
    _check_function(train_fn)
    strategy, own_options = set_aside_own_options(strategy, arguments)
    config = load_config(strategy, **{name: arguments.pop(name) for name in OPTIONS if name in arguments})
    known = inspect.signature(trainer_class).parameters.keys() - {"train_loop_per_worker"}
    for name in arguments.keys() - known:
        raise ConfigError(
            f"{name!r} is neither an argument of TorchTrainer nor an option of the strategy. "
            f"{suggest(name, [*known, *OPTIONS])}"
        )
    arguments["torch_config"] = arguments.get("torch_config") or ray_setup.torch_config(
        backend=None if config.process_group_backend == "auto" else config.process_group_backend,
        timeout_s=math.ceil(config.timeout),
    )
    trainer = trainer_class(_worker_function(train_fn, config, own_options), **arguments)
    _check_workers(config, trainer.scaling_config)
    if arguments.get("datasets") and arguments.get("dataset_config") is None:
        _check_default_split(config)
    return trainer


def _worker_function(
    train_fn: Callable[..., Any], config: StrategyConfig, own_options: dict[str, Any]
) -> Callable[[dict[str, Any]], Any]:
    # A worker has not run the driver's `register_strategy`, so the factory is pickled with the function.
    factory: Any = None
    if config.type in names.registered:
        factory = functools.partial(names.registered[config.type], **own_options)
        factory.default_backend = getattr(factory.func, "default_backend", "local")

    def train_with_lockstep(loop_config: dict[str, Any]) -> Any:
        if config.type and factory:
            register_strategy(config.type, factory)
        strategy = create_strategy(config)
        check_before_first_update(strategy.training.history)
        # No shutdown after an error. It could wait for a rank that is gone, or let the others fail first and
        # hide the cause. Ray ends the workers.
        result = train_fn(strategy, loop_config)
        strategy.shutdown()
        return result

    return train_with_lockstep


def _check_function(train_fn: Any) -> None:
    try:
        inspect.signature(train_fn).bind(None, None)
    except TypeError:
        raise ConfigError(
            f"create_trainer needs a function of two arguments, but got {train_fn!r}. Write "
            "`def train_fn(strategy, config):` and call create_trainer(train_fn, strategy=...)."
        ) from None


def _check_workers(config: StrategyConfig, scaling: Any) -> None:
    """What would otherwise fail only once the workers are up, and again at each retry."""
    if config.backend == "local" and config.type is None and scaling.max_workers > 1:
        raise ConfigError(
            f"The strategy 'local' is one process, but num_workers is {scaling.num_workers}. Use 'ddp', "
            "'fsdp' or a ZeRO stage."
        )
    if not scaling.use_gpu and (config.device.startswith("cuda") or config.process_group_backend == "nccl"):
        raise ConfigError(
            "The strategy asks for GPUs, but Ray would reserve none for the workers. Pass "
            "scaling_config=ScalingConfig(use_gpu=True, ...)."
        )
    sizes = range(scaling.min_workers, scaling.max_workers + 1)
    for size in sizes:
        try:
            config.parallel_sizes.check(size)
        except ConfigError as error:
            fixed = " Make num_workers one such number, not a range." if len(sizes) > 1 else ""
            raise ConfigError(f"Ray may start {size} workers. {error}{fixed}") from None
    if len(sizes) > 1 and config.global_batch_size is None:
        raise ConfigError(
            f"With num_workers={scaling.num_workers}, the samples in an update would change with the number "
            "of workers. Give the strategy a global_batch_size."
        )
    if len(sizes) > 1 and config.gradient_accumulation_steps > 1:
        raise ConfigError(
            f"gradient_accumulation_steps={config.gradient_accumulation_steps} fits the global batch at one "
            f'size only, but num_workers is {scaling.num_workers}. Leave it out ("auto" in a file).'
        )


def _check_default_split(config: StrategyConfig) -> None:
    """What a `DataConfig` of the user's own hands out, `accumulate` checks."""
    for option in ("tensor_parallel_size", "pipeline_parallel_size"):
        if (size := getattr(config, option)) > 1:
            raise ConfigError(
                f"Ray Data would give each worker other rows, but with {option}={size} several share each batch. Use "
                "a DataLoader with prepare_loader, or one dataset for each data-parallel rank with "
                "dataset_config=DataConfig(datasets_to_split=[]): see docs/ray.md."
            )
