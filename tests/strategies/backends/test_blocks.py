"""However a model calls its blocks, and whatever leaves them, it trains as in plain PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support import models
from tests.support.parity import assert_all_match, assert_matches, distance, regression_job, train
from tests.support.ranks import FREED, every_way, on_ranks
from tests.support.stacks import CALLS, EXITS, LAYERS, Level, in_the_middle, on_two_views, once, stack_job
from tests.support.unusual_models import build

ALWAYS = (0, 1, 2, 3)


def with_stored_terms(model, batch):
    return once(model, batch) + sum(block.aux_loss for block in model.blocks)


def only_a_stored_term(model, batch):
    once(model, batch)
    return model.blocks[1].aux_loss


@every_way("fsdp-tight")
def test_a_value_may_leave_a_block_in_any_way(backend):
    jobs = {name: stack_job(in_the_middle(exit=name)) for name in EXITS}
    storing = [Level(exit="stored on the block")] * 3
    jobs |= {loss.__name__: stack_job(storing, loss) for loss in (with_stored_terms, only_a_stored_term)}
    assert_all_match(jobs, backend, resplit=False)


@every_way("zero3-tight")
def test_weights_may_be_used_without_a_call_of_their_block(backend):
    assert_all_match({name: stack_job(in_the_middle(call=name)) for name in CALLS}, backend, resplit=False)


@every_way(*FREED)
def test_a_block_may_hold_unusual_layers(backend):
    assert_all_match({name: stack_job(in_the_middle(layer=name)) for name in LAYERS}, backend, resplit=False)


def large_normed_layers():
    """Each bare layer is large enough to be a block, and its hook reads the weights before `forward`."""
    with models.seeded(0):
        layers = [nn.utils.weight_norm(nn.Linear(1024, 1024)) for _ in range(2)]
        return nn.Sequential(nn.Linear(5, 1024), *layers, nn.Linear(1024, 3))


@every_way("zero3-tight")
def test_weight_norm_on_large_layers(backend):
    def small_loss(model, batch):
        # PyTorch's own norm of a million elements has a relative error of 1e-5.
        return models.regression_loss(model, batch) / 20

    job = regression_job(
        build=large_normed_layers, rows=models.regression_rows(16), loss=small_loss, epochs=1
    )
    assert_all_match({"large": job}, backend)


@every_way(*FREED)
@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.full)])
def test_ranks_may_skip_different_blocks(backend, size):
    jobs = {
        "from the start": stack_job([Level(skipped_in=ALWAYS)] * 4),
        "once the order is known": stack_job([Level(skipped_in=(2, 3))] * 4),
        "in the first update only": stack_job([Level(skipped_in=(0,))] * 4),
        "under checkpointing": stack_job([Level(call="checkpointed", skipped_in=(1, 3))] * 3),
        "under reentrant checkpointing": stack_job(
            [Level(call="checkpointed reentrantly", skipped_in=(1, 3))] * 3
        ),
        "in two passes": stack_job([Level(skipped_in=(1, 2, 3))] * 3, on_two_views),
    }
    assert_all_match(jobs, backend, size, resplit=False)


@every_way("zero3-tight")
def test_a_block_may_be_reduced_while_only_some_ranks_wait_for_its_prefetch(backend):
    levels = [
        Level(skipped_in=(1, 3)),
        Level(call="its weights afterwards"),
        Level(call="with functional_call", skipped_in=(1, 3)),
    ]
    assert_all_match({"prefetched": stack_job(levels, seed=207)}, backend, 3, resplit=False, timeout=30)


@every_way("zero3-tight")
def test_ranks_may_skip_different_blocks_without_gradients(backend):
    job = stack_job([Level(skipped_in=(1,))] * 4)
    x = torch.ones(2, 5)
    calls = [[(0, None), (0, None), (1, coins), (1, [1] * 4)] for coins in ([0, 1, 0, 1], [1, 1, 0, 0])]

    def run(strategy):
        prepared = [strategy.prepare(job.build(), job.optimizer)[0], strategy.prepare_eval(job.build())]
        with torch.no_grad():
            return [[model(x, *call) for call in calls[strategy.rank()]] for model in prepared]

    for rank, by_model in enumerate(on_ranks(backend, 2, run)):
        expected = torch.stack([job.build()(x, *call) for call in calls[rank]]).detach()
        assert all(distance(torch.stack(outputs), expected) < 1e-6 for outputs in by_model)


def tiny_llava():
    import transformers

    layers = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 20}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(vocab_size=models.VOCABULARY + 1, **layers),
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **layers),
        image_token_id=models.VOCABULARY,
    )
    with models.seeded(0):
        return transformers.LlavaForConditionalGeneration(config)


def with_an_image_or_not(model, batch):
    ids, image = batch["input_ids"], {}
    if batch["has_image"][0]:
        ids = F.pad(ids[:, 4:], (4, 0), value=models.VOCABULARY)
        pixels = torch.linspace(-1, 1, 192, device=ids.device).view(3, 8, 8)
        image = {"pixel_values": pixels.expand(len(ids), -1, -1, -1)}
    return model(input_ids=ids, labels=batch["input_ids"], **image).loss


@every_way("zero3-tight")
def test_a_vision_language_model_may_get_a_text_only_batch_on_one_rank(backend):
    def job(has_image):
        rows = [row | {"has_image": has_image[i // 2]} for i, row in enumerate(models.token_rows(16))]
        return regression_job(
            build=tiny_llava, rows=rows, loss=with_an_image_or_not, global_batch_size=4, epochs=1
        )

    jobs = {"at once": job([0, 1, 1, 0, 0, 0, 1, 1]), "later": job([1, 1, 1, 1, 1, 0, 0, 0])}
    assert_all_match(jobs, backend, resplit=False)


class Routed(nn.Module):
    """Each batch goes through its own choice of blocks, in its own order, from the update `first` on."""

    def __init__(self, first):
        super().__init__()
        self.first = first
        self.experts, self.head = nn.ModuleList(models.Block(5, 0.0) for _ in range(3)), nn.Linear(5, 3)

    def forward(self, x, update, coins):
        for index in [int(3 * coin) for coin in coins] if update >= self.first else range(3):
            x = self.experts[index](x)
        return self.head(x)


def routed_job(first):
    job = stack_job([Level()] * 4)
    job.build = build(Routed, first)
    return job


@every_way("fsdp-tight")
def test_ranks_may_call_blocks_in_any_order_from_the_start_or_with_dynamic_graph(backend):
    assert_all_match({"from the start": routed_job(0)}, backend, resplit=False)
    options = {"dynamic_graph": True} if backend.startswith(("fsdp", "zero3")) else {}
    assert_all_match({"later": routed_job(2)}, backend, resplit=False, **options)


@every_way("ddp", "zero2", "fsdp-tight")
def test_a_block_may_run_several_times_before_one_backward(backend):
    names = [
        "as usual",
        "twice",
        "checkpointed",
        "checkpointed reentrantly",
        "a part, checkpointed reentrantly",
    ]
    jobs = {name: stack_job([Level(call=name)] * 3, on_two_views) for name in names}

    def only_later(model, batch):
        return (on_two_views if batch[2][0] >= 2 else once)(model, batch)

    jobs["only later"] = stack_job([Level(call="checkpointed reentrantly")] * 3, only_later)
    assert_all_match(jobs, backend, resplit=False)


@every_way(*FREED)
def test_one_rank_may_work_alone_inside_gathered(backend):
    levels = [Level(skipped_in=(9,))] * 4
    job = stack_job(levels)

    def run(strategy):
        samples = []

        def after_sampling(model, batch):
            with strategy.gathered(model), torch.no_grad():
                for _ in range(3 * strategy.is_coordinator()):
                    samples.append(model(torch.ones(1, 5), 9, [1, 0, 1, 0]))
                    model.blocks[2].mix(torch.ones(1, 7))
            return once(model, batch)

        return train(strategy, stack_job(levels, after_sampling)), samples

    trained, samples = on_ranks(backend, 2, run, global_batch_size=8)[0]
    assert_matches(trained, job, resplit=False)
    assert distance(samples[0], job.build()(torch.ones(1, 5), 9, [1, 0, 1, 0]).detach()) < 1e-6
