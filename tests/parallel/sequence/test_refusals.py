"""What can't be right on slices is refused."""

import pytest
import torch
import torchmetrics as tm
import transformers
from peft import PromptTuningConfig, get_peft_model
from torch.utils.data import DataLoader, default_collate

from lockstep import ConfigError, RankMismatchError, sequence
from tests.parallel.sequence.families import build, compare
from tests.support import models
from tests.support import sequence as jobs


def test_the_size_must_divide_the_number_of_ranks():
    with pytest.raises(ConfigError, match="must divide the number of ranks, which is 1"):
        jobs.on_shared("ddp", 1, print)


class OwnForward(transformers.LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


def test_a_model_that_it_can_t_serve_is_refused_with_the_cause():
    balanced = build("mixtral", "sdpa")
    balanced.config.output_router_logits = True
    tuned = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    causes = [
        (models.tiny_lm(), "lockstep.sequence.attention"),
        (jobs.llama(hidden_size=12, num_attention_heads=3, num_key_value_heads=3), "3 attention heads"),
        (transformers.LlamaForSequenceClassification(jobs.llama().config), "not a causal language model"),
        (build("bloom", "eager"), "AttentionInterface"),
        (build("lfm2", "sdpa"), "'lfm2' family"),
        (balanced, "output_router_logits"),
        (get_peft_model(jobs.llama(), tuned), "adds tokens"),
        (OwnForward(jobs.llama().config), "forward pass or a loss function of its own"),
        (torch.nn.Sequential(jobs.llama()), "one slice of each sequence"),
    ]

    drops_keywords = jobs.llama()
    layer = drops_keywords.model.layers[1].self_attn
    layer.register_forward_pre_hook(lambda _, args, kwargs: (args, without_keyword(kwargs)), with_kwargs=True)

    def without_keyword(kwargs):
        return {name: value for name, value in kwargs.items() if not name.startswith("lockstep")}

    def vouched():
        with models.seeded(0):
            model = OwnForward(jobs.llama().config)
        model.supports_sequence_parallel = True
        return model

    def check(strategy):
        for model, cause in causes:
            with pytest.raises(ConfigError, match=cause):
                strategy.prepare(model, models.sgd)
        compare(strategy, vouched)
        drops_keywords.supports_sequence_parallel = True
        with pytest.raises(ConfigError, match="keyword arguments"):
            strategy.prepare_eval(drops_keywords)(torch.ones(1, 4, dtype=torch.long))

    jobs.on_shared("ddp", 2, check)


def test_a_loss_or_a_metric_of_one_slice_is_refused():
    def check(strategy):
        model, _ = strategy.prepare(jobs.llama(), models.sgd)
        batch = jobs.sliced(strategy, jobs.padded_rows(2))
        logits = model(**batch).logits
        loss = torch.nn.functional.cross_entropy(
            logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()
        )
        with pytest.raises(RankMismatchError, match="their losses differ"):
            strategy.backward(loss, model)
        metric = strategy.prepare_metric(tm.MeanMetric())
        metric.update(loss.detach())
        for call in [
            lambda: strategy.mean(loss),
            lambda: strategy.gather_for_metrics(logits.argmax(-1)),
            lambda: strategy.gather_all_tensors_fn()(loss),
            metric.compute,
        ]:
            with pytest.raises(RankMismatchError, match=r"sequence\.gather"):
                call()

    jobs.on_shared("ddp", 2, check)


def test_ranks_that_hold_different_data_are_told_so():
    rows = models.token_rows(4)

    def check(strategy):
        model, _ = strategy.prepare(jobs.llama(), models.sgd)
        mine = rows[strategy.rank() :: 2]
        loader = strategy.prepare_loader(DataLoader(mine, batch_size=2), sharded=True)
        for batches in [loader, strategy.accumulate(loader), strategy.accumulate([default_collate(mine)])]:
            with pytest.raises(RankMismatchError, match="data_parallel_rank"):
                list(batches)
        copied = jobs.sliced(strategy, rows)["input_ids"].clone()
        for batch in [default_collate(mine), sequence.split(default_collate(mine)), {"input_ids": copied}]:
            with pytest.raises(RankMismatchError, match="different tokens"):
                model(**batch)

    jobs.on_shared("ddp", 2, check)


def test_arguments_that_make_no_sense_on_slices_are_refused():
    def check(strategy):
        model, _ = strategy.prepare(jobs.llama(), models.sgd)
        batch = jobs.sliced(strategy, jobs.padded_rows(2))
        for options, cause in [
            ({"output_attentions": True}, "output_attentions"),
            ({"logits_to_keep": 1}, "logits_to_keep"),
            ({models.cache_name(): transformers.DynamicCache()}, "no key-value cache"),
            ({"labels": sequence.whole(batch["labels"])}, "only slices"),
        ]:
            with pytest.raises(ConfigError, match=cause):
                model(**batch | options)

    jobs.on_shared("ddp", 2, check)


def test_whole_outputs_are_not_counted_once_for_each_rank():
    batch = default_collate(models.token_rows(2))

    def check(strategy):
        output = strategy.prepare_eval(jobs.llama())(**batch)
        for combine in (sequence.total, sequence.gather):
            with pytest.raises(ConfigError, match="would count this tensor 2 times"):
                combine(output.logits)
        assert abs(sequence.cross_entropy(output.logits, sequence.shift_labels(batch)) - output.loss) < 1e-5

    jobs.on_shared("ddp", 2, check)
