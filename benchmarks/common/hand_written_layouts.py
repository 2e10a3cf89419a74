"""Tensor, expert and pipeline parallelism as an experienced user would write each on PyTorch's own APIs.

The ranks that `size` leaves over are data parallel, under DDP or `fully_shard`. Without any, the model
has neither.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)
from torch.nn import functional as F

from benchmarks.common import peers
from benchmarks.common.workloads import MAX_GRAD_NORM, LanguageModel, Window


class ByHand:
    model: Any

    def __init__(self, workload: LanguageModel) -> None:
        self.workload, self.device = workload, peers.join_ranks(workload)

    def update(self, window: Window) -> tuple[float, float]:
        """The update's loss and gradient norm."""
        return self.step(self.forward_backward(window) / dist.get_world_size())

    def forward_backward(self, window: Window) -> torch.Tensor:
        """Returns a loss whose mean over the ranks is the update's."""
        return peers.accumulate(self.workload, self.model, window)

    def build_optimizer(self, *groups: dict[str, Any]) -> None:
        """Each group says how many ranks hold `copies` of a gradient, and may have a `factor` that they still lack."""
        self.optimizer = torch.optim.AdamW(groups, lr=self.workload.learning_rate, fused=True)

    @torch.no_grad()
    def step(self, loss: torch.Tensor) -> tuple[float, float]:
        """`clip_grad_norm_` can't span meshes or stages. One all-reduce carries the norm and the loss."""
        groups = [
            ([local(p.grad) for p in group["params"]], group["copies"], group.get("factor", 1.0))
            for group in self.optimizer.param_groups
        ]
        square = sum((nn.utils.get_total_norm(own) * factor) ** 2 / copies for own, copies, factor in groups)
        totals = torch.stack([loss, square])
        dist.all_reduce(totals)
        norm = totals[1].sqrt()
        for own, _, factor in groups:
            torch._foreach_mul_(own, factor * (MAX_GRAD_NORM / (norm + 1e-6)).clamp(max=1.0))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(totals[0]), float(norm)


def local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def data_parallel(
    model: nn.Module, blocks: Iterable[nn.Module], backend: str, mesh: DeviceMesh, **options: Any
) -> nn.Module:
    return model if mesh.size() == 1 else peers.data_parallel(model, blocks, backend, mesh, **options)


def named(model: nn.Module, *parts: str) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The parameters with one of `parts` in their names, and the others."""
    found = {p: any(part in name for part in parts) for name, p in model.named_parameters()}
    return [p for p in found if found[p]], [p for p in found if not found[p]]


class TensorByHand(ByHand):
    """A Llama's own `tp_plan`. DDP takes no DTensors, so data parallelism is by `fully_shard` alone."""

    def __init__(self, workload: LanguageModel, backend: str, size: int) -> None:
        super().__init__(workload)
        mesh = init_device_mesh("cpu", (dist.get_world_size() // size, size), mesh_dim_names=("dp", "tp"))
        model = workload.build_model()
        whole = {"hidden_states": Replicate()}
        plan = {
            # With one DTensor as the input of several projections, its gradient takes one all-reduce.
            "self_attn": PrepareModuleInput(input_kwarg_layouts=whole, desired_input_kwarg_layouts=whole),
            "mlp": PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate()),
            "self_attn.[qkv]_proj": ColwiseParallel(),
            "self_attn.o_proj": RowwiseParallel(),
            "mlp.gate_proj": ColwiseParallel(),
            "mlp.up_proj": ColwiseParallel(),
            "mlp.down_proj": RowwiseParallel(),
        }
        for block in model.model.layers:
            parallelize_module(block, mesh["tp"], plan)
        parallelize_module(model.model.embed_tokens, mesh["tp"], RowwiseParallel(input_layouts=Replicate()))
        parallelize_module(model.lm_head, mesh["tp"], ColwiseParallel(output_layouts=Replicate()))
        self.model = data_parallel(model, model.model.layers, "fsdp", mesh["dp"])
        split, others = named(model, "_proj", "embed_tokens", "lm_head")
        self.build_optimizer({"params": split, "copies": 1}, {"params": others, "copies": size})
        if mesh["dp"].size() == 1:
            # A split embedding's gradient comes back whole on each rank, and would count twice in the norm.
            table: Any = model.model.embed_tokens.weight
            table.register_hook(lambda gradient: gradient.redistribute(placements=table.placements))


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, sent: list[int], received: list[int], group: Any
    ) -> torch.Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return AllToAll.apply(gradient, *ctx.way_back), None, None, None


class SpreadExperts(nn.Module):
    """In place of a Mixtral layer's experts. It has the grouped matrix kernel that transformers uses."""

    def __init__(self, experts: Any, mesh: DeviceMesh) -> None:
        super().__init__()
        self.group, self.count = mesh.get_group(), experts.num_experts
        self.gate_up, self.down = (
            nn.Parameter(stack.detach().chunk(mesh.size())[mesh.get_local_rank()].clone())
            for stack in (experts.gate_up_proj, experts.down_proj)
        )

    def forward(self, tokens: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        size, top_k = self.group.size(), chosen.shape[1]
        order = chosen.flatten().argsort(stable=True)
        mine = chosen.flatten().bincount(minlength=self.count).view(size, -1)
        theirs = torch.empty_like(mine)
        dist.all_to_all_single(theirs, mine, group=self.group)
        sent, received = mine.sum(1).tolist(), theirs.sum(1).tolist()
        rows = AllToAll.apply(tokens[order // top_k], sent, received, self.group)
        # They arrive in the order of their senders, and the kernel needs each expert's together.
        ids = torch.arange(theirs.shape[1]).repeat(size).repeat_interleave(theirs.flatten())
        by_expert, ends = ids.argsort(stable=True), theirs.sum(0).cumsum(0, dtype=torch.int32)
        gate, up = F.grouped_mm(rows[by_expert], self.gate_up.mT, offs=ends).chunk(2, -1)
        results = F.grouped_mm(F.silu(gate) * up, self.down.mT, offs=ends)
        returned = AllToAll.apply(results[by_expert.argsort()], received, sent, self.group)
        return (returned[order.argsort()].view(len(tokens), top_k, -1) * weights.unsqueeze(-1)).sum(1)


class ExpertsByHand(ByHand):
    def __init__(self, workload: LanguageModel, backend: str, size: int) -> None:
        super().__init__(workload)
        ranks = dist.get_world_size()
        mesh = init_device_mesh("cpu", (ranks // size, size), mesh_dim_names=("replicas", "ep"))
        self.replicas = replicas = mesh["replicas"]
        self.shards_experts = backend == "fsdp" and replicas.size() > 1
        model = workload.build_model()
        for block in model.model.layers:
            block.mlp.experts = experts = SpreadExperts(block.mlp.experts, mesh["ep"])
            if self.shards_experts:
                # A rank has too few experts to shard along their number.
                fully_shard(
                    experts, mesh=replicas, reshard_after_forward=False, shard_placement_fn=lambda _: Shard(1)
                )
        self.experts, _ = named(model, ".experts.")
        ignored = [] if self.shards_experts else self.experts
        everyone = init_device_mesh("cpu", (ranks,))
        self.model = data_parallel(model, model.model.layers, backend, everyone, ignored=ignored)
        # An expert's gradient is a sum over the ranks that sent it tokens.
        copies, factor = (1, 1 / size) if self.shards_experts else (replicas.size(), 1 / ranks)
        self.build_optimizer(
            {"params": self.experts, "copies": copies, "factor": factor},
            {"params": named(model, ".experts.")[1], "copies": ranks if backend == "ddp" else 1},
        )

    def forward_backward(self, window: Window) -> torch.Tensor:
        loss = super().forward_backward(window)
        if self.replicas.size() > 1 and not self.shards_experts:
            flat = torch.cat([expert.grad.flatten() for expert in self.experts])
            dist.all_reduce(flat, group=self.replicas.get_group())
            for expert, total in zip(
                self.experts, flat.split([e.numel() for e in self.experts]), strict=True
            ):
                expert.grad = total.view_as(expert)
        return loss


class LlamaStage(nn.Module):
    def __init__(self, llama: Any, stage: int, stages: int) -> None:
        super().__init__()
        body, length = llama.model, len(llama.model.layers) // stages
        self.embed = body.embed_tokens if stage == 0 else nn.Identity()
        self.rotary, self.blocks = body.rotary_emb, body.layers[stage * length : (stage + 1) * length]
        self.head = nn.Sequential(body.norm, llama.lm_head) if stage == stages - 1 else nn.Identity()

    def forward(self, given: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(given)
        positions = self.rotary(hidden, torch.arange(hidden.shape[1]).unsqueeze(0))
        for block in self.blocks:
            hidden = block(hidden, position_embeddings=positions)
        return self.head(hidden)


class PipelineByHand(ByHand):
    def __init__(self, workload: LanguageModel, backend: str, size: int) -> None:
        super().__init__(workload)
        mesh = init_device_mesh("cpu", (size, dist.get_world_size() // size), mesh_dim_names=("pp", "dp"))
        llama, number = workload.build_model(), mesh["pp"].get_local_rank()
        part = LlamaStage(llama, number, size)
        self.model = data_parallel(part, part.blocks, backend, mesh["dp"])
        # Given the shapes, the stages need no trial pass to find them.
        ids = torch.zeros(workload.batch_size, workload.length, dtype=torch.long)
        hidden, logits = (
            torch.empty(*ids.shape, width, requires_grad=True)
            for width in (workload.width, workload.vocabulary)
        )
        shapes = {
            "input_args": hidden if number else ids,
            "output_args": hidden if number < size - 1 else logits,
        }
        self.stage = PipelineStage(
            self.model, number, size, self.device, group=mesh["pp"].get_group(), **shapes
        )
        loss = functools.partial(llama.loss_function, vocab_size=workload.vocabulary)
        self.schedule = Schedule1F1B(self.stage, workload.accumulation, loss, scale_grads=False)
        copies = mesh["dp"].size() if backend == "ddp" else 1
        self.build_optimizer(
            {"params": part.parameters(), "copies": copies, "factor": 1 / workload.accumulation}
        )

    def forward_backward(self, window: Window) -> torch.Tensor:
        ids, labels = (torch.cat([batch[key] for batch in window]) for key in ("input_ids", "labels"))
        losses: list[torch.Tensor] = []
        inputs = [ids] if self.stage.is_first else []
        self.schedule.step(*inputs, target=labels, losses=losses, return_outputs=False)
        return torch.stack(losses).detach().mean() * self.stage.num_stages if losses else torch.zeros(())


BY_HAND = {"tensor": TensorByHand, "expert": ExpertsByHand, "pipeline": PipelineByHand}
