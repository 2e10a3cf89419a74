"""A workload's update, save and load, as a user of each library would write them."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import lockstep
from benchmarks.common.workloads import MAX_GRAD_NORM, Batch, LinearLayers, Window, Workload


class Contender:
    workload: Workload
    device: torch.device

    def update(self, window: Window) -> Any:
        """One update. Returns a loss whose mean over the ranks is the update's."""
        raise NotImplementedError

    def save(self, folder: Path) -> None:
        raise NotImplementedError

    def start_save(self, folder: Path) -> Callable[[], Any]:
        """Return as soon as training could go on, with a function that waits for the rest."""
        self.save(folder)
        return lambda: None

    def load(self, folder: Path) -> None:
        raise NotImplementedError

    def windows(self, updates: int) -> list[Window]:
        """What to pass to each of the next updates."""
        rank = dist.get_rank() if dist.is_initialized() else 0
        return [self.workload.window(update, rank, self.device) for update in range(updates)]


def join_ranks(workload: Workload) -> torch.device:
    device = torch.device("cpu")
    if workload.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl")
    return device


def compile_blocks(workload: Workload, model: nn.Module) -> None:
    for block in workload.blocks(model):
        block.compile()


class Lockstep(Contender):
    """`options` are those of `create_strategy`."""

    def __init__(
        self, workload: Workload, backend: str, *, create: Any = lockstep.create_strategy, **options: Any
    ) -> None:
        if "global_batch_size" not in options:
            options["gradient_accumulation_steps"] = workload.accumulation
        strategy = create(
            backend, device=workload.device, mixed_precision=workload.mixed_precision, **options
        )
        self.workload, self.strategy, self.device = workload, strategy, strategy.device
        self.model, self.optimizer = strategy.prepare(workload.build_model(), workload.build_optimizer)
        self.handle = strategy.create_checkpoint_handle(self.model, optimizer=self.optimizer)

    def read_from(self, loader: DataLoader, **options: Any) -> None:
        prepared = self.strategy.prepare_loader(loader)
        self.reader = self.strategy.accumulate(prepared, self.workload.weight(), **options)

    def windows(self, updates: int) -> list[Window]:
        """`update` reads these from a prepared loader instead, so that weighing them is part of its cost."""
        ranks = range(self.strategy.data_parallel_size())
        rows = [
            {name: values[index] for name, values in batch.items()}
            for update in range(updates)
            for batches in zip(*(self.workload.window(update, rank) for rank in ranks), strict=True)
            for batch in batches
            for index in range(self.workload.batch_size)
        ]
        self.read_from(DataLoader(rows, self.workload.batch_size, pin_memory=self.device.type == "cuda"))
        rank = self.strategy.data_parallel_rank()
        return [self.workload.window(update, rank, self.device) for update in range(updates)]

    def update(self, window: Window | None = None) -> float:
        for batch in next(self.reader):
            self.strategy.backward(self.workload.loss(self.model, batch), self.model)
        result = self.step()
        self.strategy.zero_grad(self.optimizer)
        return result.loss

    def step(self) -> lockstep.StepResult:
        result = self.strategy.step(self.optimizer, max_grad_norm=MAX_GRAD_NORM)
        if result.skipped:
            raise RuntimeError("Lockstep skipped an update, which would make it look cheap.")
        return result

    def save(self, folder: Path) -> None:
        self.handle.save(folder)

    def start_save(self, folder: Path) -> Callable[[], Any]:
        self.handle.save(folder, wait=False)
        return self.handle.wait

    def load(self, folder: Path) -> None:
        self.handle.load(folder)


def data_parallel(
    model: nn.Module,
    blocks: Iterable[nn.Module],
    backend: str,
    mesh: DeviceMesh,
    *,
    ignored: Iterable[nn.Parameter] = (),
    bf16: bool = False,
    frees: bool = False,
) -> nn.Module:
    """DDP or `fully_shard`, with every setting that is known to help."""
    ignored = set(ignored)
    if backend == "ddp":
        names = [name for name, parameter in model.named_parameters() if parameter in ignored]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
        return DistributedDataParallel(
            model, process_group=mesh.get_group(), gradient_as_bucket_view=True, broadcast_buffers=False
        )
    policy = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None, torch.float32)
    shard = functools.partial(fully_shard, mesh=mesh, mp_policy=policy, ignored_params=ignored)
    for block in blocks:
        shard(block, reshard_after_forward=frees)
    return shard(model, reshard_after_forward=False)


def accumulate(workload: Workload, model: nn.Module, window: Window, *, frees: bool = False) -> torch.Tensor:
    """The passes of one update under `data_parallel`, which reduce once. Returns this rank's mean loss."""
    total: Any = 0
    is_ddp = isinstance(model, DistributedDataParallel)
    for batch in window:
        is_last = batch is window[-1]
        if isinstance(model, FSDPModule) and not frees:
            model.set_requires_gradient_sync(is_last)
            model.set_reshard_after_backward(is_last)
        with model.no_sync() if is_ddp and not is_last else contextlib.nullcontext():
            with torch.autocast(workload.device, torch.bfloat16, enabled=workload.bf16 and is_ddp):
                loss = workload.loss(model, batch) / len(window)
            loss.backward()
        total = total + loss.detach()
    return total


class PyTorch(Contender):
    """The bare engine, tuned by hand. With `frees`, it holds one block at a time."""

    def __init__(
        self, workload: Workload, backend: str, *, compile: bool = False, frees: bool = False
    ) -> None:
        self.workload, self.device, self.frees = workload, join_ranks(workload), frees
        model = workload.build_model().to(self.device)
        if compile:
            compile_blocks(workload, model)
            model.loss_function = torch.compile(model.loss_function)
        mesh = init_device_mesh(self.device.type, (dist.get_world_size(),))
        blocks = workload.blocks(model)
        self.model = data_parallel(model, blocks, backend, mesh, bf16=workload.bf16, frees=frees)
        self.optimizer = workload.build_optimizer(self.model, fused=True)

    def update(self, window: Window) -> torch.Tensor:
        loss = accumulate(self.workload, self.model, window, frees=self.frees)
        nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def state(self) -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

    def save(self, folder: Path) -> None:
        dcp.save(self.state(), checkpoint_id=folder)

    @functools.cached_property
    def background_group(self) -> Any:
        return dist.new_group(backend="gloo")

    def start_save(self, folder: Path) -> Callable[[], Any]:
        return dcp.async_save(self.state(), checkpoint_id=folder, process_group=self.background_group).result

    def load(self, folder: Path) -> None:
        state = self.state()
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )


def deepspeed_config(workload: Workload, backend: str) -> dict[str, Any]:
    import deepspeed

    # On a CPU it would compile an all-reduce of its own, and so compare transports and not loops.
    deepspeed.ops.__compatible_ops__ = {}
    os.environ["LOCAL_SIZE"] = os.environ["LOCAL_WORLD_SIZE"]
    return {
        "train_micro_batch_size_per_gpu": workload.batch_size,
        "gradient_accumulation_steps": workload.accumulation,
        "gradient_clipping": MAX_GRAD_NORM,
        "bf16": {"enabled": workload.bf16},
        "zero_optimization": {"stage": int(backend[-1])},
    }


class DeepSpeed(Contender):
    """The bare engine, with a fused optimizer and buckets that fit the model. With `frees`, it keeps no layer whole."""

    def __init__(self, workload: Workload, backend: str, *, frees: bool = False) -> None:
        import deepspeed

        self.workload, self.device = workload, join_ranks(workload)
        model = workload.build_model().to(self.device)
        config = deepspeed_config(workload, backend)
        zero = config["zero_optimization"]
        zero["reduce_bucket_size"] = min(sum(p.numel() for p in model.parameters()), 50_000_000)
        if frees:
            zero |= {"stage3_max_live_parameters": 0, "stage3_max_reuse_distance": 0}
        optimizer = workload.build_optimizer(model, fused=True)
        self.model = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def update(self, window: Window) -> torch.Tensor:
        total: Any = 0
        for batch in window:
            loss = self.workload.loss(self.model, batch)
            total = total + loss.detach() / len(window)
            self.model.backward(loss)
            self.model.step()
        return total

    def save(self, folder: Path) -> None:
        self.model.save_checkpoint(folder)

    def load(self, folder: Path) -> None:
        self.model.load_checkpoint(folder)


def bare_engine(workload: Workload, backend: str, *, frees: bool = False) -> PyTorch | DeepSpeed:
    return (DeepSpeed if backend.startswith("zero") else PyTorch)(workload, backend, frees=frees)


class Accelerate(Contender):
    """With its defaults, or with `best`: a fused optimizer and no resharding after the forward pass."""

    def __init__(
        self, workload: Workload, backend: str, *, best: bool = False, compile: bool = False
    ) -> None:
        from accelerate import Accelerator, PartialState
        from accelerate.utils import DeepSpeedPlugin, DistributedType, FullyShardedDataParallelPlugin

        self.workload, self.device = workload, join_ranks(workload)
        options: dict[str, Any] = {"gradient_accumulation_steps": workload.accumulation}
        # Left to itself on a CPU, it would run every backend as DDP or on one rank.
        state = PartialState(cpu=workload.device == "cpu")
        if backend == "fsdp":
            state.distributed_type = DistributedType.MULTI_GPU
            options["fsdp_plugin"] = FullyShardedDataParallelPlugin(
                fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=not best
            )
        elif backend != "ddp":
            options["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=deepspeed_config(workload, backend))
        self.accelerator = Accelerator(mixed_precision=workload.mixed_precision, **options)
        model = workload.build_model()
        if compile:
            compile_blocks(workload, model)
        optimizer = workload.build_optimizer(model, **({"fused": True} if best else {}))
        self.model, self.optimizer = self.accelerator.prepare(model, optimizer)
        expected = {"ddp": "DistributedDataParallel", "fsdp": "FSDP"}.get(backend, "DeepSpeedEngine")
        # With one process it wraps nothing in DDP, and its users get the plain model's speed.
        is_plain = backend == "ddp" and self.accelerator.num_processes == 1
        if expected not in type(self.model).__name__ and not is_plain:
            raise RuntimeError(f"Accelerate built a {type(self.model).__name__} for {backend}.")

    def update(self, window: Iterable[Batch]) -> torch.Tensor:
        total: Any = 0
        for batch in window:
            with self.accelerator.accumulate(self.model):
                loss = self.workload.loss(self.model, batch)
                total = total + loss.detach() / self.workload.accumulation
                self.accelerator.backward(loss)
                if self.accelerator.sync_gradients:
                    self.accelerator.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
                self.optimizer.step()
                self.optimizer.zero_grad()
        return total

    def save(self, folder: Path) -> None:
        self.accelerator.save_state(folder)

    def load(self, folder: Path) -> None:
        self.accelerator.load_state(folder)


class Fabric(Contender):
    """`backend` is a strategy of Fabric's. With "auto", one process has no wrapper."""

    def __init__(self, workload: Workload, backend: str) -> None:
        from lightning import fabric

        local_size = int(os.environ["LOCAL_WORLD_SIZE"])
        self.fabric = fabric.Fabric(
            accelerator=workload.device,
            strategy=backend,
            devices=local_size,
            num_nodes=int(os.environ["WORLD_SIZE"]) // local_size,
            precision="bf16-mixed" if workload.bf16 else "32-true",
        )
        self.fabric.launch()
        self.workload, self.device = workload, self.fabric.device
        model = workload.build_model()
        self.model, self.optimizer = self.fabric.setup(model, workload.build_optimizer(model))

    def update(self, window: Window) -> torch.Tensor:
        total: Any = 0
        for batch in window:
            with self.fabric.no_backward_sync(self.model, enabled=batch is not window[-1]):
                loss = self.workload.loss(self.model, batch) / len(window)
                self.fabric.backward(loss)
            total = total + loss.detach()
        self.fabric.clip_gradients(self.model, self.optimizer, max_norm=MAX_GRAD_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total

    def save(self, folder: Path) -> None:
        self.fabric.save(folder / "state.ckpt", {"model": self.model, "optimizer": self.optimizer})

    def load(self, folder: Path) -> None:
        self.fabric.load(folder / "state.ckpt", {"model": self.model, "optimizer": self.optimizer})


class BareCopy:
    """The floor of a stall: one rank's shard of each tensor of the state, copied to host memory."""

    def __init__(self, workload: LinearLayers, device: torch.device) -> None:
        size = workload.width**2 // dist.get_world_size()
        self.state = [torch.randn(size, device=device) for _ in range(3 * workload.layers)]
        self.host = [torch.zeros(size, pin_memory=device.type == "cuda") for _ in self.state]

    def __call__(self) -> None:
        for target, source in zip(self.host, self.state, strict=True):
            target.copy_(source, non_blocking=True)
