"""What can't be split rightly is refused, with the cause and what would work."""

import functools

import peft
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lockstep
from lockstep import ConfigError, LockstepError
from lockstep.parallel.pipeline.stages import balance
from tests.parallel.own_model import PLAN, Block, Net
from tests.support import models
from tests.support.model_parallel import cases, family, sizes, tied_mixtral, with_lora
from tests.support.ranks import on_ranks

X = torch.ones(2, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (sizes("tensor", size=4), "tensor_parallel_size=4 must divide.* which is 6.* size of 1, 2, 3, 6"),
        (
            sizes("pipeline", "expert"),
            "expert_parallel_size=2 .* 3 beside pipeline_parallel_size=2.* multiple of 4",
        ),
    ],
)
def test_a_size_that_does_not_divide_the_ranks_lists_those_that_do(options, message):
    with pytest.raises(ConfigError, match=message):
        lockstep.load_config("ddp", **options).parallel_sizes.check(6)


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("local", sizes("tensor"), "needs several ranks"),
        ("zero3", sizes("expert") | {"offload_parameters": True}, "Use offload_optimizer"),
        (
            "zero2",
            sizes("pipeline")
            | {
                "deepspeed_config": {
                    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "zenflow": {}}
                }
            },
            "ZenFlow",
        ),
    ],
)
def test_options_that_conflict_are_refused(spec, options, message):
    with pytest.raises(ConfigError, match=message):
        lockstep.load_config(spec, **options)


def assert_refused(strategy, model, message, **splitting):
    before = [parameter.clone() for parameter in model.parameters()]
    with pytest.raises(ConfigError, match=message):
        strategy.prepare(model, models.sgd, **splitting)
    assert all(map(torch.equal, before, model.parameters()))


def test_what_tensor_parallelism_cannot_split_is_refused():
    def on_rank(strategy):
        refused = functools.partial(assert_refused, strategy)
        refused(models.tiny_gpt2(), "GPT2LMHeadModel has no tp_plan.*Pass a plan")
        refused(
            family("llama", num_key_value_heads=1),
            r"the 1 heads of model.layers.0.self_attn.k_proj.*size of 1\.",
        )
        refused(models.tiny_lm(), "the 11 features of blocks.0.up", tp_plan=PLAN)
        refused(Net(), r"no layer of the model.*blocks\.\*\.up", tp_plan={"block.*.up": "colwise"})
        refused(Net(), "style 'columns'.*colwise", tp_plan={"first": "columns"})
        refused(Net(), "can't split blocks.0.slope, a PReLU", tp_plan={"blocks.*.slope": "colwise"})
        refused(Net(), "maps the names of layers", tp_plan="auto")
        refused(
            models.tiny_lm(),
            "in two ways",
            tp_plan={"embed": "embedding_colwise", "head": "colwise_gather_output"},
        )
        refused(with_lora(use_dora=True), "DoRA")
        prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        refused(peft.get_peft_model(family("llama"), prefix), "Prefix tuning.*prompt tuning or LoRA")

        model, _ = strategy.prepare(Net(), models.sgd, tp_plan=PLAN)
        weight = model.blocks[0].up.weight
        for use in (weight.norm, lambda: weight.data.float().norm(), lambda: weight.data.clamp_(-1, 1)):
            with pytest.raises(lockstep.RankMismatchError, match="sharded, so do that on all ranks"):
                strategy.barrier() if strategy.rank() else use()
        with pytest.raises(lockstep.RankMismatchError, match="different calls"):
            model(X) if strategy.rank() else model.first(X)
        with pytest.raises(lockstep.RankMismatchError, match="share each batch, but hold different batches"):
            next(strategy.accumulate([X * strategy.rank()]))

    on_ranks("ddp", 2, on_rank, **sizes("tensor"))


def test_slices_that_no_rowwise_layer_joins_are_refused():
    class Leaking(Block):
        def forward(self, x):
            hidden = self.up(x)
            return self.down(hidden) + hidden.mean(-1, keepdim=True)

    def on_rank(strategy):
        model, _ = strategy.prepare(Net(Leaking), models.sgd, tp_plan=PLAN)
        with pytest.raises(LockstepError, match=r"the input of blocks\.1\.up depends.*colwise_gather_output"):
            model(X)
        strategy.release(model)

        model, _ = strategy.prepare(Net(), models.sgd, tp_plan=PLAN)
        hidden = []
        model.blocks[0].slope.register_forward_hook(lambda _, __, output: hidden.append(output))
        with pytest.raises(LockstepError, match=r"the loss depends.*only a slice"):
            strategy.backward(model(X).sum() + hidden[0].abs().mean(), model)

    on_ranks("ddp", 2, on_rank, **sizes("tensor"))


class Penalized(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = tied_mixtral()

    def forward(self, ids):
        return self.inner(ids, labels=ids).loss + sum(each.norm() for each in self.parameters())


@pytest.mark.parametrize(
    ("backend", "size"), cases(("ddp", 2), ("fsdp-tight", 4), ("zero2", 4), ("zero3", 4))
)
@pytest.mark.parametrize("kind", ["tensor", "expert"])
@pytest.mark.parametrize("precision", cases("no", "bf16"))
def test_a_loss_on_parts_of_weights_is_refused(kind, backend, size, precision):
    def on_rank(strategy):
        model, _ = strategy.prepare(Penalized(), models.sgd)
        with pytest.raises(LockstepError, match="directly"):
            strategy.backward(model(torch.arange(1, 5)[None]), model)

    on_ranks(backend, size, on_rank, mixed_precision=precision, **sizes(kind))


def test_what_expert_parallelism_cannot_spread_is_refused():
    def on_rank(strategy):
        assert_refused(strategy, family("llama"), "has no experts")
        assert_refused(strategy, tied_mixtral(num_local_experts=3), r"the 3 experts.*size of 1\.")
        adapted = with_lora("mixtral", target_modules=[], target_parameters=["experts.down_proj"])
        assert_refused(strategy, adapted, "experts that have adapters")
        model, _ = strategy.prepare(tied_mixtral(), models.sgd)
        with pytest.raises(ConfigError, match="all must join every pass"), strategy.gathered(model):
            pass
        with pytest.raises(lockstep.RankMismatchError, match="different layers of experts"):
            model.model.layers[strategy.rank()].mlp(torch.ones(1, 2, 16))

    on_ranks("ddp", 2, on_rank, **sizes("expert"))


def test_what_a_pipeline_cannot_split_is_refused():
    def on_rank(strategy):
        assert_refused(strategy, nn.Linear(2, 2), "no repeated blocks")
        assert_refused(
            strategy, Net(count=3), r"the 3 blocks.*size of 1, or pass blocks_per_stage=\[\d, \d\]"
        )
        assert_refused(strategy, Net(), "add up to this model's 2 blocks", blocks_per_stage=[2, 1])
        model, _ = strategy.prepare(Net(), models.sgd)
        with pytest.raises(ConfigError, match=r"strategy\.forward_backward"):
            strategy.backward(model(X).sum())
        with pytest.raises(ConfigError, match="must call the model"):
            strategy.forward_backward([X], lambda x: x.sum())
        with pytest.raises(ConfigError, match="a window of batches and a function"):
            strategy.forward_backward({"x": X}, model)

    on_ranks("ddp", 2, on_rank, **sizes("pipeline"))


MISUSES = {
    "two calls": (Net, lambda strategy, model, x: (model(x) + model(x)).sum(), "one call of one model"),
    "a collective": (
        Net,
        lambda strategy, model, x: strategy.allreduce(model(x).sum()),
        "can't be called inside forward_backward",
    ),
    "reentrant": (
        functools.partial(Net, call=functools.partial(checkpoint, use_reentrant=True)),
        lambda strategy, model, x: model(x).sum(),
        "activation_checkpointing=True",
    ),
}


@pytest.mark.parametrize("name", MISUSES)
def test_what_cannot_run_in_stages_raises(name):
    build, loss, message = MISUSES[name]

    def on_rank(strategy):
        model, optimizer = strategy.prepare(build(), models.sgd)
        strategy.forward_backward([X], functools.partial(loss, strategy, model))
        strategy.step(optimizer)

    with pytest.raises(LockstepError, match=message):
        on_ranks("ddp", 2, on_rank, **sizes("pipeline"))


def test_the_ends_get_fewer_blocks_where_embeddings_are_costly():
    assert balance([10] * 8, [0, 0], 4) == [2, 2, 2, 2]
    assert balance([10] * 12, [20, 20], 4) == [2, 4, 4, 2]
