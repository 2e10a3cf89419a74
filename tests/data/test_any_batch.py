"""`max_tokens` and `map` take fields of any name, samples of several sequences, and images."""

import dataclasses

import pytest
import torch
import transformers
from torch.utils.data import DataLoader, default_collate

import lockstep
from lockstep.data import images
from tests.support import models
from tests.support.less_work import SIZES, job, plain_log_probs, ragged
from tests.support.parity import TOLERANCE, assert_all_match, distance
from tests.support.ranks import every_way, on_ranks

pytestmark = pytest.mark.filterwarnings("error::lockstep.LockstepWarning")

IMAGE = 5


def rollouts(side):
    with models.seeded(3):
        return [
            {
                "input_ids": row["input_ids"],
                "attention_mask": row["attention_mask"],
                "targets": row["labels"],
                "advantages": torch.randn(24).bfloat16(),
                "shifted": torch.randn(23),
                "teacher": torch.randn(24, 3),
                "reward": torch.randn(1),
            }
            for row in ragged(12, side)
        ]


def rollout_loss(model, batch):
    logits = model(batch["input_ids"], batch["attention_mask"]).logits
    losses = torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch["targets"][:, 1:], reduction="none")
    distilled = (logits[..., :3] * batch["teacher"]).sum(-1) * batch["attention_mask"]
    factors = batch["advantages"][:, 1:] + batch["shifted"] + batch["reward"]
    return ((losses * factors).sum(1) + distilled.sum(1)).mean() / 10


def preference_loss(model, chosen, rejected):
    better, worse = (plain_log_probs(model, side)[0].sum(1) for side in (chosen, rejected))
    return -torch.nn.functional.logsigmoid(0.1 * (better - worse)).mean()


def prefixed(batch, prefix):
    return {name.removeprefix(prefix): value for name, value in batch.items() if name.startswith(prefix)}


PAIRS = [{"chosen": one, "rejected": other} for one, other in zip(ragged(12), ragged(24)[12:], strict=True)]
task = job(weight=lockstep.count_samples, max_tokens=50)
JOBS = {
    **{side: dataclasses.replace(task, rows=rollouts(side), loss=rollout_loss) for side in ("left", "right")},
    "nested pairs": dataclasses.replace(
        task, rows=PAIRS, loss=lambda model, batch: preference_loss(model, **batch)
    ),
    "prefixed pairs": dataclasses.replace(
        task,
        rows=[
            {f"{side}_{name}": each for side in pair for name, each in pair[side].items()} for pair in PAIRS
        ],
        loss=lambda model, batch: preference_loss(
            model, prefixed(batch, "chosen_"), prefixed(batch, "rejected_")
        ),
    ),
    "stacked pairs": dataclasses.replace(
        task,
        rows=[default_collate(list(pair.values())) for pair in PAIRS],
        loss=lambda model, batch: preference_loss(
            model, *({k: v[:, n] for k, v in batch.items()} for n in (0, 1))
        ),
    ),
}


@every_way("ddp")
def test_other_fields_and_pairs_give_the_padded_update(backend):
    assert_all_match(JOBS, backend)


def llava():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=4, patch_size=4, **vision),
        text_config=transformers.LlamaConfig(**SIZES),
        image_token_index=IMAGE,
        vision_feature_layer=-1,
    )
    with models.seeded(0):
        return transformers.LlavaForConditionalGeneration(config)


def gemma():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=SIZES | {"head_dim": 4, "sliding_window": 3},
        vision_config=vision | {"image_size": 4, "patch_size": 4},
        image_token_index=IMAGE,
        mm_tokens_per_image=1,
    )
    with models.seeded(0):
        model = transformers.Gemma3ForConditionalGeneration(config)
        # It starts at zero, and a norm of zeros has a huge gradient.
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    return model


def qwen_vl():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 0]}
    config = transformers.Qwen2VLConfig(
        text_config=SIZES | {"rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 8, "hidden_size": 16, "num_heads": 2, "patch_size": 1},
        image_token_id=IMAGE,
    )
    with models.seeded(0):
        return transformers.Qwen2VLForConditionalGeneration(config)


def batch_with_images(build, first):
    """Rows have 0, 1 or 2 images. Qwen's are of two sizes."""
    counts, rows, grids = [(first + number) % 3 for number in range(3)], [], []
    with models.seeded(first):
        for count in counts:
            sizes = [1 + (build is qwen_vl) * (first + each) % 2 for each in range(count)]
            grids += [[1, 2, 2 * size] for size in sizes]
            text = torch.randint(IMAGE + 1, models.VOCABULARY, (int(torch.randint(2, 9, ())),))
            rows.append(
                torch.tensor([token for size in sizes for token in [IMAGE] * size + [2]] + text.tolist())
            )
        ids, grid = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.tensor(grids)
        batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.where(ids > IMAGE, -100)}
        if build is gemma:
            batch["token_type_ids"] = (ids == IMAGE).long()
        if build is not qwen_vl:
            return batch | {"pixel_values": torch.randn(len(grid), 3, 4, 4)}
        pixels = torch.randn(int(grid.prod(1).sum()), 6)
    return batch | {"pixel_values": pixels, "image_grid_thw": grid, "mm_token_type_ids": (ids == IMAGE).int()}


@pytest.mark.default_cases("qwen_vl-fsdp-tight")
@pytest.mark.parametrize("backend", ["ddp", "fsdp-tight", "zero3-tight"])
@pytest.mark.parametrize("build", [llava, gemma, qwen_vl])
def test_images_go_with_their_rows(build, backend):
    batches, plain = [batch_with_images(build, first) for first in range(4)], build()
    total = sum(map(lockstep.count_tokens, batches))
    sum(plain(**batch).loss * lockstep.count_tokens(batch) / total for batch in batches).backward()
    models.sgd(plain).step()

    def run(strategy):
        model, optimizer = strategy.prepare(build(), models.sgd)
        own = batches[strategy.rank() :: 2]
        for window in strategy.accumulate(own, lockstep.count_tokens, steps=2, max_tokens=24):
            strategy.forward_backward(window, lambda batch: model(**batch).loss)
            strategy.step(optimizer)
        return strategy.full_state_dict(model)

    assert distance(on_ranks(backend, 2, run)[0], plain.state_dict()) <= TOLERANCE


def test_images_are_found_by_their_runs_of_tokens_or_refused():
    ids = torch.tensor([[IMAGE, IMAGE, IMAGE, 2, IMAGE], [2, 2, 2, 2, 2], [IMAGE, IMAGE, 2, 2, 2]])
    batch = {"input_ids": ids, "pixel_values": torch.arange(3.0).view(3, 1, 1)}
    parts = images.split(batch | {"image_sizes": torch.ones(3, 2)}, {"image_token_id": IMAGE})
    assert [part["pixel_values"].flatten().tolist() for part in parts if part] == [[0, 1], [2]]
    wider = {"pixel_values": torch.ones(1, 2, 1), "image_sizes": torch.ones(1, 2)}
    assert images.join([parts[2], wider])["pixel_values"].flatten().tolist() == [2, 0, 1, 1]
    with pytest.raises(lockstep.ConfigError, match="which rows"):
        images.split(batch | {"pixel_values": torch.ones(4, 1)}, {"image_token_id": IMAGE})


def scores(model, batch):
    log_probs, _ = plain_log_probs(model, batch)
    return {
        "positions": log_probs,
        "rows": (
            log_probs.sum(1).double(),
            [f"{int(count)} tokens" for count in batch["attention_mask"].sum(1)],
        ),
        "vectors": log_probs.sum(1, keepdim=True).expand(-1, 24).bfloat16(),
    }


@pytest.mark.default_cases("fsdp-tight-2-options0")
@pytest.mark.parametrize(
    ("backend", "size", "options"),
    [
        ("fsdp-tight", 2, {}),
        ("local", 1, {}),
        ("zero3-tight", 3, {}),
        ("ddp", 9, {}),
        *(("fsdp", 4, {f"{kind}_parallel_size": 2}) for kind in ("tensor", "sequence", "pipeline")),
    ],
)
def test_map_gives_each_rank_the_results_of_its_own_batches(backend, size, options):
    def run(strategy):
        model, rank = strategy.prepare_eval(models.tiny_llama()), strategy.data_parallel_rank()
        plain, calls = models.tiny_llama().requires_grad_(False), []

        def score(batch):
            calls.append(len(batch["input_ids"]) == 1 or batch["input_ids"].numel() <= 30)
            assert not torch.is_grad_enabled()
            return scores(model, batch)

        uneven = list(DataLoader(ragged(17 - 11 * (rank % 2), "left")[rank:], 4)) * (rank != 2)
        # Every micro-batch is as wide as the vectors are long.
        one_width = [default_collate(ragged(5)[4:])]
        for batches, limit in [(uneven, 30), (one_width, 30), ([], 30), (uneven, None)]:
            found = strategy.map(score, batches, max_tokens=limit)
            assert all(calls) or limit is None
            for ours, batch in zip(found, batches, strict=True):
                right = scores(plain, batch)
                assert ours["rows"][1] == right["rows"][1]
                ours["rows"], right["rows"] = ours["rows"][0], right["rows"][0]
                torch.testing.assert_close(ours, right, atol=1e-4, rtol=0.01 if limit else 1e-4)
        loader = strategy.prepare_loader(DataLoader(ragged(5), 2))
        return sum(map(len, strategy.map(lambda batch: batch["input_ids"], loader, max_tokens=30)))

    assert sum(on_ranks(backend, size, run, **options)) == 5 * (1 + bool(options))


def test_map_tells_positions_from_vectors_and_refuses_other_results():
    def run(strategy):
        strategy.prepare_eval(models.tiny_llama())
        batch = default_collate(ragged(4, "left"))
        width = int(batch["attention_mask"].sum(1).max())
        (found,) = strategy.map(lambda own: torch.ones(len(own["labels"]), width), [batch], max_tokens=200)
        assert torch.equal(found, torch.ones(4, width))
        pairs = default_collate(PAIRS[:4])
        (found,) = strategy.map(
            lambda own: {k: v["labels"] + 100 for k, v in own.items()}, [pairs], max_tokens=40
        )
        torch.testing.assert_close(found, {side: each["labels"] + 100 for side, each in pairs.items()})
        for fn in (lambda own: own["labels"].sum(), lambda own: own["labels"][:, 1:]):
            with pytest.raises(lockstep.ConfigError, match="can't put back"):
                strategy.map(fn, [batch], max_tokens=200)
        with pytest.raises(lockstep.ConfigError, match="'completion' has neither"):
            strategy.map(len, [batch | {"completion": torch.ones(4, 7)}], max_tokens=200)

    on_ranks("local", 1, run)


def test_a_reference_model_scores_a_tokenizers_batch_while_the_policy_is_offloaded():
    batch = transformers.BatchEncoding(default_collate(ragged(4, "left")))

    def run(strategy):
        policy, _ = strategy.prepare(models.tiny_llama(1), models.sgd)
        reference = strategy.prepare_eval(models.tiny_llama())
        with strategy.offloaded(policy), torch.inference_mode():
            return strategy.map(lambda own: strategy.log_probs(reference, own), [batch], max_tokens=30)

    ((found,),) = on_ranks("fsdp", 1, run)
    assert distance(found, plain_log_probs(models.tiny_llama(), batch)[0].detach()) <= TOLERANCE
