"""DeepSpeed's ZenFlow optimizer for stages 1 and 2, driven from below its `backward`.

Faults of DeepSpeed 0.20.3 are repaired here. Each is marked "Repair", and docs/zenflow.md lists them.
"""

import atexit
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from lockstep.errors import LockstepError
from lockstep.internals.deepspeed import destroy_engine
from lockstep.internals.deepspeed_adam import load_kernel
from lockstep.patches import Patches, do_nothing
from lockstep.shards import Shard
from lockstep.transfers import pin

SETTINGS = ("lr", "betas", "eps", "weight_decay")
MOMENTS = ("exp_avg", "exp_avg_sq")
# What must survive a checkpoint: on the engine, on its optimizer in each mode, and on each matrix.
ENGINE_COUNTERS = ("micro_steps", "global_steps")
OPTIMIZER_COUNTERS = ("micro_step",)
OVERLAP_COUNTERS = ("process_optimizer_established", "first_update_round_after_warmup")
AUTO_COUNTERS = ("update_interval", "zenflow_state", "zenflow_need_update")
SELECTION = (
    "selected_indices",
    "partition_selected_indices",
    "selected_shape",
    "non_critic_sum",
    "avg_critic_sum",
)
# The sum of gradients since the last full update.
PENDING = "pending_gradient"

# Apart from the numbers that DeepSpeed's optimizers and `CpuAdam` take.
_identifiers = itertools.count(2**25)


class ZenFlow:
    """`matrices` are the engine's parameters. A matrix lies in its group's flat buffer column by column."""

    def __init__(self, engine: Any, matrices: Sequence[nn.Parameter], rank: int, cores: list[int]) -> None:
        self._engine = engine
        self._optimizer = optimizer = engine.optimizer
        self._matrices: list[Any] = list(matrices)
        self._rank = rank
        self._group_of = {id(m): index for index, group in enumerate(optimizer.bit16_groups) for m in group}
        for hook in optimizer._grad_acc_hooks:
            hook.remove()
        # Repair: it reads the columns back as rows, which scrambles each matrix and misplaces its updates.
        for matrix in self._matrices:
            if matrix.ndim == 2:
                matrix.data = matrix.data.as_strided(matrix.shape, (1, len(matrix)))
        optimizer._update_model_bit16_weights = do_nothing

        self._squares: list[torch.Tensor] = []
        self._keep_gradient = optimizer.copy_grads_in_partition
        optimizer.copy_grads_in_partition = self._measure_and_keep
        self._must_select = False
        is_due = optimizer.is_zenflow_select_boundary
        optimizer.is_zenflow_select_boundary = lambda: self._must_select or is_due()

        self._masters = optimizer.single_partition_of_fp32_groups
        # What the host holds beside each group's partition of the weights, by its name in a checkpoint.
        self._host: dict[str, list[torch.Tensor]] = {"master": [master.data for master in self._masters]}
        self._worker = _Worker(optimizer, self._host, cores) if engine.overlap_step else None
        if not self._worker:
            for key in MOMENTS:
                self._host[key] = [torch.zeros_like(master) for master in self._host["master"]]
                for master, moment in zip(self._masters, self._host[key], strict=True):
                    optimizer.optimizer.state[master][key] = moment

    def set_groups(self, groups: Sequence[dict[str, Any]]) -> None:
        """Repair: it gives its selective optimizer only the rate from these, and that one step late."""
        for inner in (self._optimizer.optimizer, self._optimizer.selective_optimizer):
            for theirs, ours in zip(inner.param_groups, groups, strict=True):
                for key in SETTINGS:
                    theirs[key] = tuple(map(float, ours[key])) if key == "betas" else float(ours[key])

    def step(
        self, gradient_of: Callable[[int], torch.Tensor], select_interval: int, max_norm: float
    ) -> tuple[bool, torch.Tensor]:
        """One step on this rank's gradient of each matrix, which it asks for by index. Collective.

        Returns whether it was a full update, and this rank's term of the reduced gradient's squared norm.
        """
        engine, optimizer = self._engine, self._optimizer
        engine.select_interval = optimizer.select_interval = select_interval
        optimizer.clip_grad = max_norm
        if engine.auto_update:
            # Repair: it turns to the other flag after the prologue, which so clears each call for a full
            # update before it is read.
            optimizer.zenflow_state ^= 1
            optimizer.param_id_sum_buffer_offset.clear()
        is_full = bool(engine.is_gradient_accumulation_boundary())
        optimizer.micro_step += 1
        selects = optimizer.is_zenflow_select_boundary()
        optimizer.micro_step -= 1
        if is_full or selects:
            # Both write to memory that the host's step may still be using.
            self.wait()
        self._squares = [torch.zeros((), dtype=torch.float32, device=self._matrices[0].device)]
        with _silenced():
            optimizer.backward_prologue()
            optimizer.set_gradient_accumulation_boundary(is_full)
            optimizer.setup_buckets()
            # Repair: in selecting, it forgets the vectors that lie before a matrix in the bucket, and ranks
            # the columns by the wrong gradients. So vectors go last.
            for index, matrix in sorted(enumerate(self._matrices), key=lambda pair: -pair[1].ndim):
                matrix.grad = gradient_of(index)
                optimizer.reduce_ready_partitions_and_remove_grads(matrix, self._group_of[id(matrix)])
            optimizer.independent_gradient_partition_epilogue()
            engine.step()
        self._must_select = False
        if is_full:
            # Repair: with overlap_step it never starts a new sum, and adds up all gradients of the run.
            self._set_pending(False)
        return is_full, torch.stack(self._squares).double().sum()

    def _measure_and_keep(self, matrix: Any, group: int) -> None:
        _, start, _, length = self._optimizer.grad_position[self._optimizer.get_param_id(matrix)]
        own = matrix.grad.view(-1).narrow(0, start, length)
        self._squares.append(torch.linalg.vector_norm(own, dtype=torch.float32).square())
        self._keep_gradient(matrix, group)

    def _set_pending(self, is_pending: bool) -> None:
        optimizer = self._optimizer
        own = set(optimizer.grad_position) if is_pending else set()
        optimizer._offload_accumulated_param_ids = own
        optimizer._offload_unpublished_param_ids = set(own)
        optimizer._offload_partition_only_param_ids = set()

    def wait(self) -> None:
        """Until the host has finished an overlapped step. The model still gets it at the next full update."""
        if self._worker:
            self._worker.wait()

    def adopt_weights(self) -> None:
        """Make the host go on from the weights that the model now has."""
        self.wait()
        for key in ("master", "next_weights") if self._worker else ("master",):
            partitions = self._optimizer.parallel_partitioned_bit16_groups
            for copy, by_rank in zip(self._host[key], partitions, strict=True):
                copy.copy_(by_rank[self._rank].data)

    def state_tensors(self) -> list[Any]:
        """Containers of all that it keeps on the device between steps."""
        optimizer = self._optimizer
        flats = [optimizer.bit16_groups_flat, optimizer.parallel_partitioned_bit16_groups]
        selections = [list(map(vars, self._matrices)), list(optimizer.selective_optimizer.state.values())]
        return [flats, selections, optimizer.temp_grad_buffer_for_gpu_offload]

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        destroy_engine(self._engine)

    # State, for checkpoints

    def weights_checksum(self) -> int:
        """It depends on the values alone, and not on how they are partitioned."""
        flats = [flat.data.view(torch.int16) for flat in self._optimizer.bit16_groups_flat]
        return sum(int(part.sum()) for flat in flats for part in flat.split(2**24))

    def blank(self, index: int, dtype: torch.dtype) -> Shard:
        """New memory for this rank's shard of a matrix, which is a range of its transpose."""
        shard = self._shard(index, self._host["master"])
        return shard.like(torch.empty_like(shard.data, dtype=dtype))

    def _shard(self, index: int, flats: list[torch.Tensor]) -> Shard:
        matrix = self._matrices[index]
        nowhere = (self._group_of[id(matrix)], 0, 0, 0)
        position = self._optimizer.grad_position.get(self._optimizer.get_param_id(matrix), nowhere)
        group, start, offset, length = position
        return Shard(
            shape=tuple(matrix.shape)[::-1], data=flats[group][offset : offset + length], start=start
        )

    def _pending(self, index: int) -> Shard:
        matrix = self._matrices[index]
        if self._optimizer.get_param_id(matrix) not in self._optimizer.grad_position:
            return self.blank(index, matrix.dtype)
        shard = self._shard(index, self._host["master"])
        return shard.like(self._optimizer._get_cpu_offload_accumulator_slice(matrix))

    def host_state(self, index: int, *, pending: bool) -> dict[str, Shard]:
        """Live memory. It is at rest after `wait`."""
        state = {key: self._shard(index, flats) for key, flats in self._host.items()}
        return state | {PENDING: self._pending(index)} if pending else state

    def selection(self, index: int) -> dict[str, Any]:
        """A matrix's selected columns and the selective optimizer's state for them, equal on all ranks."""
        matrix = self._matrices[index]
        found = {key: getattr(matrix, key) for key in SELECTION if hasattr(matrix, key)}
        return found | {"adam": dict(self._optimizer.selective_optimizer.state.get(matrix, {}))}

    def set_selection(self, index: int, saved: dict[str, Any] | None) -> None:
        """With None, the next step after the warm-up selects anew."""
        matrix, states = self._matrices[index], self._optimizer.selective_optimizer.state
        for key in (*SELECTION, "selected_grad", "temp_selected_param"):
            vars(matrix).pop(key, None)
        states.pop(matrix, None)
        if saved is None:
            self._must_select = self._optimizer.micro_step >= self._optimizer.full_warm_up_rounds
            return
        vars(matrix).update({key: saved[key] for key in SELECTION if key in saved})
        states[matrix] = {
            key: value.to(matrix.dtype) if key in MOMENTS else value for key, value in saved["adam"].items()
        }

    def layout(self) -> list[Any]:
        """All that decides how many columns of each matrix each rank selects."""
        optimizer = self._optimizer
        offsets = [matrix.storage_offset() for matrix in self._matrices]
        return [optimizer.topk_ratio, list(map(int, optimizer.partition_size)), offsets]

    def _counters(self) -> dict[str, Any]:
        """Each one's owner."""
        keys = [*OPTIMIZER_COUNTERS, *(OVERLAP_COUNTERS if self._worker else ())]
        keys += AUTO_COUNTERS if self._engine.auto_update else ()
        return dict.fromkeys(ENGINE_COUNTERS, self._engine) | dict.fromkeys(keys, self._optimizer)

    def progress(self) -> dict[str, Any]:
        counters = {key: getattr(owner, key) for key, owner in self._counters().items()}
        return counters | {"must_select": self._must_select}

    def set_progress(self, saved: dict[str, Any], *, pending: bool) -> None:
        for key, owner in self._counters().items():
            setattr(owner, key, saved.get(key, getattr(owner, key)))
        self._must_select = saved["must_select"]
        self._set_pending(pending)


class _Worker:
    """DeepSpeed's native loop for `overlap_step`, on a thread.

    DeepSpeed runs it in a spawned process, which imports the user's script again and keeps Adam's moments
    where no checkpoint can reach them. The loop and its pool of threads never take the GIL.
    """

    def __init__(self, optimizer: Any, host: dict[str, list[torch.Tensor]], cores: list[int]) -> None:
        from deepspeed.runtime.zenflow.zenflow_utils import _split_affinity

        self._kernel = kernel = load_kernel()
        self._identifier = next(_identifiers)
        kernel.create_adam(self._identifier, 1e-3, 0.9, 0.999, 1e-8, 0.0, True, False)
        self._pool = kernel.zenflow_adam_create(
            self._identifier, _split_affinity(cores, optimizer.pt_reserved_cores_perc)[0]
        )
        # It takes turns between two sets of moments, and leaves its result in a copy of the master.
        keys = [*(f"{moment}_{turn}" for moment in MOMENTS for turn in (0, 1)), "next_weights"]
        host |= {key: [torch.zeros_like(master) for master in host["master"]] for key in keys}
        for group, master in enumerate(optimizer.single_partition_of_fp32_groups):
            master.stale_param = host["next_weights"][group]
            if optimizer.cpu_offload_pin_memory:
                # It pins only the first, and a clone is not pinned.
                master.overlap_grad[1] = pin(master.overlap_grad[1])
            held = [host[key][group] for key in keys]
            kernel.zenflow_adam_register_group(self._pool, master.data, *master.overlap_grad, *held)
        self._control = torch.zeros(kernel.zenflow_adam_ctrl_size(), dtype=torch.uint8, device="cpu")
        kernel.zenflow_adam_ctrl_init(self._control.data_ptr(), len(host["master"]))
        self._is_busy = False
        self._thread = threading.Thread(target=self._run, name="lockstep-zenflow", daemon=True)
        self._thread.start()
        # Otherwise the kernel's memory could be freed under a step that is still running.
        atexit.register(self.close)

        optimizer.zf_op, optimizer.zf_ctrl = kernel, self._control
        optimizer.start_optimizer_process = lambda: setattr(optimizer, "process_optimizer_established", True)
        self._submit = optimizer.zenflow_cpu_optimizer_step
        optimizer.zenflow_cpu_optimizer_step = self._start_step
        # Repair: its wait counts finished steps, and stays one behind unless there was a warm-up.
        optimizer._wait_for_optimizer_process = self.wait

    def _run(self) -> None:
        self._kernel.zenflow_adam_run_worker(self._pool, self._control.data_ptr())

    def _start_step(self, *args: Any) -> None:
        self._submit(*args)
        self._is_busy = True

    def wait(self) -> None:
        while self._is_busy and not self._kernel.zenflow_adam_wait(self._control.data_ptr(), 1.0):
            if not self._thread.is_alive():
                raise LockstepError("ZenFlow's step on the host failed. Its traceback is above.")
        self._is_busy = False

    def close(self) -> None:
        atexit.unregister(self.close)
        with contextlib.suppress(LockstepError):
            self.wait()
        self._kernel.zenflow_adam_ctrl_exit(self._control.data_ptr())
        self._thread.join()
        self._kernel.zenflow_adam_destroy(self._pool)
        self._kernel.destroy_adam(self._identifier)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """ZenFlow prints at each selection and automatic full update, and calls a function that warns it is deprecated."""
    from deepspeed.ops.adam import zenflow_torch_adam
    from deepspeed.runtime.zenflow import engine

    with Patches() as patches:
        for module in (zenflow_torch_adam, engine):
            patches.set(module, "print", do_nothing)
        patches.set(torch._utils, "is_compiling", torch.compiler.is_compiling)
        yield
