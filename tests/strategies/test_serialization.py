"""A trained model travels from its ranks to a driver as an ordinary one."""

import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import default_collate

import lockstep
from tests.support import models
from tests.support.parity import TOLERANCE, distance
from tests.support.ranks import BACKENDS, on_ranks

BATCH = default_collate(models.token_rows(4))


def lora_gpt2():
    from peft import LoraConfig, get_peft_model

    with models.seeded(0):
        return get_peft_model(models.tiny_gpt2(), LoraConfig(r=2, fan_in_fan_out=True))


def double(module, args, output):
    return output * 2


class Recurrent(nn.Module):
    """An RNN keeps a second list of its weights. The user's own hook must survive."""

    def __init__(self):
        super().__init__()
        with models.seeded(0):
            self.embed, self.rnn = nn.Embedding(models.VOCABULARY, 5), nn.GRU(5, 3, batch_first=True)
        self.embed.register_forward_hook(double)

    def forward(self, input_ids, labels):
        # As frameworks do with auxiliary losses: a tensor that `deepcopy` refuses.
        self.last_loss = self.rnn(self.embed(input_ids))[0].square().mean()
        return self.last_loss


BUILDERS = [models.tiny_lm, models.tiny_gpt2, lora_gpt2, Recurrent]


def plain_updates(model, count):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(count):
        models.lm_loss(model, BATCH).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def extract_after_each_update(strategy, build):
    with strategy.init_context():
        model = build()
    model, optimizer = strategy.prepare(model, lambda m: torch.optim.SGD(m.parameters(), lr=0.1))
    copies = []
    for _ in range(2):
        strategy.backward(models.lm_loss(model, BATCH), model)
        strategy.step(optimizer)
        strategy.zero_grad(optimizer)
        copies.append(lockstep.DistributedStrategy.extract_model_for_serialization(model))
    return [pickle.dumps(copy) for copy in copies]


@pytest.mark.also_freed
@pytest.mark.parametrize(
    "backend",
    [
        name if name in ("ddp", "fsdp", "zero3") else pytest.param(name, marks=pytest.mark.full)
        for name in [*BACKENDS, "fsdp-tight", "zero3-tight"]
    ],
)
def test_the_driver_gets_a_plain_snapshot_that_trains_on(backend):
    first, *others = on_ranks(
        backend,
        2,
        lambda strategy: [extract_after_each_update(strategy, build) for build in BUILDERS],
    )
    assert all(pickle.loads(sent) is None for rank in others for copies in rank for sent in copies)
    for build, copies in zip(BUILDERS, first, strict=True):
        for count, sent in enumerate(copies, start=1):
            assert not any(name in sent for name in (b"lockstep", b"deepspeed", b"torch.distributed"))
            model = lockstep.DistributedStrategy.replace_model_from_serialization(pickle.loads(sent))
            assert type(model) is type(build())
            expected = plain_updates(build(), count + 1).state_dict()
            assert distance(plain_updates(model, 1).state_dict(), expected) <= TOLERANCE


@pytest.mark.also_freed
@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero3"])
def test_a_copy_from_a_bf16_run_with_recomputation_holds_fp32_masters_and_no_trace_of_either(backend):
    def rank_main(strategy):
        sent = extract_after_each_update(strategy, models.tiny_lm)[-1]
        frozen = strategy.prepare_eval(models.tiny_lm())
        return sent, pickle.dumps(strategy.extract_model_for_serialization(frozen))

    trained, frozen = on_ranks(backend, 2, rank_main, mixed_precision="bf16", activation_checkpointing=True)[
        0
    ]
    assert b"lockstep" not in trained + frozen
    model, twin = pickle.loads(trained), models.tiny_lm()
    assert not torch.equal(model.head.weight, model.head.weight.bfloat16().float())
    twin.load_state_dict(model.state_dict())
    assert torch.equal(model(**BATCH), twin(**BATCH))
    assert distance(pickle.loads(frozen).state_dict(), models.tiny_lm().state_dict()) == 0


def test_another_ranks_result_is_refused_with_the_reason():
    with pytest.raises(lockstep.ConfigError, match="None, which the other ranks get"):
        lockstep.DistributedStrategy.replace_model_from_serialization(None)
