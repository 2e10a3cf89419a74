"""The workload's update, save and load, as a user of each library would write them."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from workload import MAX_GRAD_NORM, Workload

import lockstep

Window = list[dict[str, torch.Tensor]]


class Contender:
    device: torch.device

    def update(self, window: Window) -> Any:
        """One update. Returns a loss whose mean over the ranks is the update's."""
        raise NotImplementedError

    def start_save(self, path: str) -> Callable[[], Any]:
        """Return as soon as training could go on, with a function that waits for the rest."""
        raise NotImplementedError

    def load(self, path: str) -> None:
        raise NotImplementedError


def nothing_left() -> None:
    pass


def compile_blocks(model: Any) -> None:
    for layer in model.model.layers:
        layer.compile()


def join(workload: Workload) -> torch.device:
    device = torch.device("cpu")
    if workload.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl")
    return device


class Lockstep(Contender):
    def __init__(
        self, workload: Workload, backend: str, *, tuned: bool = False, strategy: Any = None
    ) -> None:
        self.strategy = strategy = strategy or lockstep.create_strategy(
            backend,
            device=workload.device,
            mixed_precision="bf16" if workload.bf16 else "no",
            gradient_accumulation_steps=workload.accumulation,
            compile=tuned,
            fused_loss=tuned,
        )
        self.device = strategy.device
        self.model, self.optimizer = strategy.prepare(workload.build_model(), workload.build_optimizer)
        self.handle = strategy.create_checkpoint_handle(self.model, optimizer=self.optimizer)
        self.loader: Any = None

    def read_from(self, windows: list[Window]) -> None:
        """Windows come through a prepared loader, so that weighing them is part of the cost."""
        rows = [row for window in windows for batch in window for row in batch["input_ids"].cpu()]
        # Each rank's own rows, repeated so that dealing in turn gives it back just these.
        size = len(windows[0][0]["input_ids"])
        dealt = [
            row
            for first in range(0, len(rows), size)
            for row in rows[first : first + size] * self.strategy.size()
        ]
        dataset = [{"input_ids": row, "labels": row} for row in dealt]
        loader = torch.utils.data.DataLoader(dataset, size, pin_memory=self.device.type == "cuda")
        # The ranks' datasets differ on purpose, which `sharded=False` allows.
        prepared = self.strategy.prepare_loader(loader, sharded=False)
        self.loader = self.strategy.accumulate(prepared, lockstep.count_tokens)

    def update(self, window: Window) -> float:
        for batch in next(self.loader):
            self.strategy.backward(self.model(**batch).loss, self.model)
        result = self.strategy.step(self.optimizer, max_grad_norm=MAX_GRAD_NORM)
        self.strategy.zero_grad(self.optimizer)
        return result.loss

    def start_save(self, path: str) -> Callable[[], Any]:
        self.handle.save(path, wait=False)
        return self.handle.wait

    def load(self, path: str) -> None:
        self.handle.load(path)


class PyTorch(Contender):
    """The bare engine with every setting that is known to help. With `frees`, it holds one block at a time."""

    def __init__(self, workload: Workload, backend: str, *, tuned: bool = False, frees: bool = False) -> None:
        self.frees = frees
        self.device = join(workload)
        self.model: Any = workload.build_model().to(self.device)
        self.is_ddp = backend == "ddp"
        self.autocast = functools.partial(
            torch.autocast, self.device.type, torch.bfloat16, enabled=workload.bf16 and self.is_ddp
        )
        if tuned:
            compile_blocks(self.model)
            self.model.loss_function = torch.compile(self.model.loss_function)
        if self.is_ddp:
            self.model = DistributedDataParallel(
                self.model, gradient_as_bucket_view=True, broadcast_buffers=False
            )
        else:
            mesh = init_device_mesh(self.device.type, (dist.get_world_size(),))
            policy = MixedPrecisionPolicy(torch.bfloat16 if workload.bf16 else None, torch.float32)
            for layer in self.model.model.layers:
                fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=frees)
            fully_shard(self.model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
        self.optimizer = workload.build_optimizer(self.model, fused=True)

    def update(self, window: Window) -> torch.Tensor:
        total: Any = 0
        for batch in window:
            is_last = batch is window[-1]
            if not self.is_ddp and not self.frees:
                self.model.set_requires_gradient_sync(is_last)
                self.model.set_reshard_after_backward(is_last)
            with self.model.no_sync() if self.is_ddp and not is_last else contextlib.nullcontext():
                with self.autocast():
                    loss = self.model(**batch).loss / len(window)
                loss.backward()
            total = total + loss.detach()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total

    def state(self) -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

    def start_save(self, path: str) -> Callable[[], Any]:
        return dcp.async_save(self.state(), checkpoint_id=path).result

    def load(self, path: str) -> None:
        state = self.state()
        dcp.load(state, checkpoint_id=path)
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

        self.device = join(workload)
        model = workload.build_model().to(self.device)
        config = deepspeed_config(workload, backend)
        config["zero_optimization"]["reduce_bucket_size"] = min(model.num_parameters(), 50_000_000)
        if frees:
            config["zero_optimization"] |= {"stage3_max_live_parameters": 0, "stage3_max_reuse_distance": 0}
        optimizer = workload.build_optimizer(model, fused=True)
        self.engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def update(self, window: Window) -> torch.Tensor:
        total: Any = 0
        for batch in window:
            loss = self.engine(**batch).loss
            total = total + loss.detach() / len(window)
            self.engine.backward(loss)
            self.engine.step()
        return total

    def start_save(self, path: str) -> Callable[[], Any]:
        self.engine.save_checkpoint(path)
        return nothing_left

    def load(self, path: str) -> None:
        self.engine.load_checkpoint(path)


class Accelerate(Contender):
    """With its defaults, or with `best`: a fused optimizer and no resharding after the forward pass."""

    def __init__(self, workload: Workload, backend: str, *, best: bool = False, tuned: bool = False) -> None:
        from accelerate import Accelerator, PartialState
        from accelerate.utils import DeepSpeedPlugin, DistributedType, FullyShardedDataParallelPlugin

        self.device = join(workload)
        options: dict[str, Any] = {"gradient_accumulation_steps": workload.accumulation}
        options["mixed_precision"] = "bf16" if workload.bf16 else "no"
        # Left to itself on a CPU, it would run every backend as DDP or on one rank.
        state = PartialState(cpu=workload.device == "cpu")
        if backend == "fsdp":
            state.distributed_type = DistributedType.MULTI_GPU
            options["fsdp_plugin"] = FullyShardedDataParallelPlugin(
                fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=not best
            )
        elif backend != "ddp":
            options["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=deepspeed_config(workload, backend))
        self.accelerator = Accelerator(**options)
        model = workload.build_model()
        if tuned:
            compile_blocks(model)
        optimizer = workload.build_optimizer(model, **({"fused": True} if best else {}))
        self.model, self.optimizer = self.accelerator.prepare(model, optimizer)
        expected = {"ddp": "DistributedDataParallel", "fsdp": "FSDP"}.get(backend, "DeepSpeedEngine")
        # With one process it wraps nothing in DDP, and its users get the plain model's speed.
        is_plain = backend == "ddp" and self.accelerator.num_processes == 1
        if expected not in type(self.model).__name__ and not is_plain:
            raise RuntimeError(f"Accelerate built a {type(self.model).__name__} for {backend}.")

    def update(self, window: Window) -> torch.Tensor:
        total: Any = 0
        for batch in window:
            with self.accelerator.accumulate(self.model):
                loss = self.model(**batch).loss
                total = total + loss.detach() / len(window)
                self.accelerator.backward(loss)
                if self.accelerator.sync_gradients:
                    self.accelerator.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
                self.optimizer.step()
                self.optimizer.zero_grad()
        return total

    def start_save(self, path: str) -> Callable[[], Any]:
        self.accelerator.save_state(path)
        return nothing_left

    def load(self, path: str) -> None:
        self.accelerator.load_state(path)


class Fabric(Contender):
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
        self.device = self.fabric.device
        model = workload.build_model()
        self.model, self.optimizer = self.fabric.setup(model, workload.build_optimizer(model))

    def update(self, window: Window) -> torch.Tensor:
        total: Any = 0
        for batch in window:
            with self.fabric.no_backward_sync(self.model, enabled=batch is not window[-1]):
                loss = self.model(**batch).loss / len(window)
                self.fabric.backward(loss)
            total = total + loss.detach()
        self.fabric.clip_gradients(self.model, self.optimizer, max_norm=MAX_GRAD_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total

    def start_save(self, path: str) -> Callable[[], Any]:
        self.fabric.save(f"{path}.ckpt", {"model": self.model, "optimizer": self.optimizer})
        return nothing_left

    def load(self, path: str) -> None:
        self.fabric.load(f"{path}.ckpt", {"model": self.model, "optimizer": self.optimizer})


def line_up(*, compiled: bool) -> dict[tuple[str, str], Callable[[Workload], Contender]]:
    """Each contender by backend and name."""
    entries: dict[tuple[str, str], Callable[[Workload], Contender]] = {}

    def enter(backend: str, name: str, kind: Any, **settings: bool) -> None:
        entries[backend, name] = functools.partial(kind, backend=backend, **settings)

    for backend in ("ddp", "fsdp", "zero1", "zero2", "zero3"):
        enter(backend, "Lockstep", Lockstep)
        enter(backend, "Accelerate", Accelerate)
        if backend.startswith("zero"):
            enter(backend, "DeepSpeed by hand", DeepSpeed)
            continue
        enter(backend, "Accelerate, best settings", Accelerate, best=True)
        enter(backend, "PyTorch by hand", PyTorch)
        if backend == "ddp":
            enter(backend, "Fabric", Fabric)
        if compiled:
            enter(backend, "Lockstep, compiled", Lockstep, tuned=True)
            enter(backend, "Accelerate, best settings, compiled", Accelerate, best=True, tuned=True)
            enter(backend, "PyTorch by hand, compiled", PyTorch, tuned=True)
    return entries


# What the GPU targets compare, with rivals next to each other. A run that is cut off loses the last ones.
HEADLINE = [
    *((backend, name) for backend in ("ddp", "fsdp") for name in ("Lockstep", "Accelerate")),
    *((f"zero{stage}", name) for stage in (3, 2, 1) for name in ("Lockstep", "Accelerate")),
    *(
        (backend, f"{name}, compiled")
        for backend in ("fsdp", "ddp")
        for name in ("Lockstep", "PyTorch by hand", "Accelerate, best settings")
    ),
]
