"""Slices from the loader, metrics, and inference under sequence parallelism."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from torch.utils.data import DataLoader, default_collate
from transformers import BatchEncoding

import lockstep
from lockstep import ConfigError, sequence
from tests.support import models
from tests.support import sequence as jobs
from tests.support.parity import distance


def test_a_group_gets_the_same_samples_and_each_rank_its_slice():
    rows = [{"input_ids": torch.arange(5) + n, "labels": torch.arange(5) + n, "id": n} for n in (0, 10)]

    def look(strategy):
        plain = DataLoader(rows, collate_fn=lambda some: BatchEncoding(default_collate(some)))
        (batch,) = strategy.prepare_loader(plain)
        assert isinstance(batch, BatchEncoding)
        assert lockstep.count_tokens(batch) == 4
        whole = sequence.whole(batch)
        assert list(whole) == ["input_ids", "labels", "id"]
        assert torch.equal(whole.input_ids[0], rows[strategy.data_parallel_rank()]["input_ids"])
        groups = [strategy.sequence_parallel_group(), strategy.data_parallel_group()]
        place = (
            strategy.data_parallel_rank(),
            strategy.data_parallel_size(),
            strategy.sequence_parallel_rank(),
        )
        fields = {name: value[0].tolist() for name, value in batch.items()}
        return place, [dist.get_process_group_ranks(group) for group in groups], fields, torch.rand(()).item()

    places, groups, fields, draws = zip(*jobs.on_shared("ddp", 4, look, seed=0), strict=True)
    assert places == ((0, 2, 0), (0, 2, 1), (1, 2, 0), (1, 2, 1))
    assert groups[1] == [[0, 1], [1, 3]]
    assert draws[0] == draws[1] != draws[2] == draws[3]
    assert {name: [fields[2][name], fields[3][name]] for name in fields[2]} == {
        "input_ids": [[10, 11, 12], [13, 14]],
        "labels": [[10, 11, 12], [13, 14]],
        "shift_labels": [[11, 12, 13], [14, -100]],
        "position_ids": [[0, 1, 2], [3, 4]],
        "id": [10, 10],
    }


@pytest.mark.also_freed
@pytest.mark.parametrize("backend", ["fsdp", pytest.param("zero3", marks=pytest.mark.full)])
def test_metrics_count_each_sample_once(backend):
    rows = jobs.padded_rows(5)

    def evaluate(strategy):
        model = strategy.prepare_eval(jobs.llama())
        loss, samples = (strategy.prepare_metric(kind()) for kind in (tm.MeanMetric, tm.SumMetric))
        logits, means = [], []
        for batch in strategy.prepare_loader(DataLoader(rows, batch_size=2)):
            output, tokens = model(**batch), lockstep.count_tokens(batch)
            loss.update(output.loss, tokens)
            samples.update(len(batch["input_ids"]))
            means.append(strategy.mean(output.loss, tokens))
            logits.append(strategy.gather_for_metrics(sequence.gather(output.logits)))
        return loss.compute(), samples.compute(), means[0], torch.cat(logits)

    with torch.no_grad():
        everything, first_round = (jobs.llama()(**default_collate(some)) for some in (rows, rows[:4]))
    for loss, samples, mean, logits in jobs.on_shared(backend, 4, evaluate):
        assert samples == 5
        assert distance(loss, everything.loss) < 1e-5
        assert distance(mean, first_round.loss) < 1e-5
        assert distance(logits, everything.logits) < 1e-5


@pytest.mark.also_freed
@pytest.mark.parametrize("backend", ["ddp", "fsdp", pytest.param("zero3", marks=pytest.mark.full)])
def test_generate_runs_whole_prompts_that_may_differ_between_ranks(backend):
    def continuation(model, rank):
        prompt = models.token_rows(2)[rank]["input_ids"][None, : 3 + rank]
        return model.generate(prompt, max_new_tokens=2 + 2 * rank, do_sample=False, use_cache=True).tolist()

    def generate(strategy):
        model, _ = strategy.prepare(jobs.llama(), models.sgd)
        batch = jobs.sliced(strategy, models.token_rows(2))
        with pytest.raises(ConfigError, match=r"sequence\.whole"):
            model.generate(**batch)
        with strategy.gathered(model), torch.no_grad():
            for _ in range(strategy.rank()):
                model(torch.tensor([[1, 2, 3]]))
        return continuation(model, strategy.rank())

    assert jobs.on_shared(backend, 2, generate) == [continuation(jobs.llama(), rank) for rank in range(2)]


def test_whole_sequences_give_whole_outputs():
    ids = default_collate(models.token_rows(2))["input_ids"]
    prefix = (torch.ones(9, 9).tril().bool() | (torch.arange(9) < 6)).expand(2, 1, 9, 9)

    @torch.no_grad()
    def check(strategy):
        plain, model = jobs.llama(use_cache=True), strategy.prepare_eval(jobs.llama(use_cache=True))
        for options in [{}, {"logits_to_keep": 6}, {"attention_mask": prefix}]:
            found, expected = (one(ids, output_hidden_states=True, **options) for one in (model, plain))
            assert distance(found.logits, expected.logits) < 1e-5
            assert distance(found.hidden_states[1], expected.hidden_states[1]) < 1e-5
            assert list(found) == list(expected)
        with pytest.raises(ConfigError, match="no key-value cache"):
            model(ids[:, :1], **{models.cache_name(): found[models.cache_name()]})
        cache = model(ids[:, :6], use_cache=True)[models.cache_name()]
        assert (
            distance(model(ids[:, 6:], **{models.cache_name(): cache}).logits, plain(ids).logits[:, 6:])
            < 1e-5
        )

    jobs.on_shared("ddp", 2, check)


def test_labels_that_the_loop_changes_are_honoured():
    rows = jobs.padded_rows(2)

    def check(strategy):
        model, whole = strategy.prepare_eval(jobs.llama()), default_collate(rows)
        whole["labels"][whole["labels"] % 2 == 0] = -100
        expected = jobs.llama()(**whole).loss.detach()
        for name, method in itertools.product(["labels", "shift_labels"], ["masked_fill", "masked_fill_"]):
            batch = jobs.sliced(strategy, rows)
            batch[name] = getattr(batch[name], method)(batch[name] % 2 == 0, -100)
            assert distance(model(**batch).loss, expected) < 1e-5
            for needs_the_whole in [lockstep.count_tokens, sequence.whole] + [sequence.shift_labels] * (
                name == "labels"
            ):
                with pytest.raises(ConfigError, match="changed or replaced"):
                    needs_the_whole(batch)

    jobs.on_shared("ddp", 2, check)


def test_copies_exports_and_released_models_are_plain(tmp_path):
    ids = torch.tensor([[1, 2, 3, 4]])

    def copies(strategy):
        model, _ = strategy.prepare(jobs.llama(), models.sgd)
        model(ids)
        strategy.export(model, tmp_path)
        made = [strategy.extract_model_for_serialization(model), copy.deepcopy(model)]
        strategy.release(model)
        return pickle.dumps([*made, model])

    plain = jobs.llama()
    for model in [*pickle.loads(jobs.on_shared("ddp", 2, copies)[0]), type(plain).from_pretrained(tmp_path)]:
        assert model.model.layers[0].self_attn.config is model.config
        assert torch.equal(model(ids).logits, plain(ids).logits)
