"""With `max_tokens`, a transformers model's layers compute on no padding, and give the padded batch's update."""

import dataclasses
import itertools

import pytest
import torch
import transformers
from torch.utils.data import default_collate

import lockstep
from lockstep.transforms import varlen
from tests.support import models
from tests.support.less_work import SIZES, counting_positions, family, job, own_loss, ragged
from tests.support.parity import assert_matches, named, train, train_plain
from tests.support.ranks import EVERYTHING, every_way, on_ranks

pytestmark = pytest.mark.filterwarnings("error::lockstep.LockstepWarning")

ROWS = ragged(12)
TOKENS = sum(int(row["attention_mask"].sum()) for row in ROWS)
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def encoder(name, kind, **settings):
    def build():
        with models.seeded(0):
            config = transformers.AutoConfig.for_model(name, **SIZES | {"initializer_range": 0.2} | settings)
            return getattr(transformers, f"AutoModelFor{kind}").from_config(config)

    return build


def decoder(name, **settings):
    return job(build=family(name, initializer_range=0.2, **settings), rows=ROWS, max_tokens=50)


def classifying(build):
    rows = [row | {"labels": number % 2} for number, row in enumerate(ROWS)]
    return job(build=build, rows=rows, weight=None, max_tokens=50)


PACKED = {
    "llama": decoder("llama"),
    "a sliding window": decoder("mistral", sliding_window=3),
    "soft-capping": decoder("gemma2", head_dim=4, sliding_window=3, attn_logit_softcapping=0.5),
    "learned positions": job(build=models.tiny_gpt2, rows=ragged(12, "left"), max_tokens=50),
    "a pooler": classifying(encoder("bert", "SequenceClassification", **NO_DROPOUT)),
}
MORE = {
    **{
        name: decoder(name)
        for name in ("cohere", "gpt_neox", "granite", "olmo2", "phi", "smollm3", "stablelm")
    },
    **{name: decoder(name, head_dim=4, sliding_window=3) for name in ("gemma3_text", "qwen3", "starcoder2")},
    "experts": decoder("mixtral", num_local_experts=2),
    "sinks": decoder("gpt_oss", head_dim=4, num_local_experts=2, num_experts_per_tok=1, sliding_window=3),
    "a window to both sides": job(
        build=encoder("modernbert", "MaskedLM", local_attention=4, cls_token_id=1, sep_token_id=1),
        rows=ROWS,
        weight=lockstep.count_labels,
        max_tokens=50,
    ),
}
# Their positions skip padding, or they mix tokens outside attention.
PADDED = {
    "roberta": classifying(encoder("roberta", "SequenceClassification", **NO_DROPOUT)),
    "lfm2": decoder("lfm2", layer_types=["conv", "full_attention"]),
}


def train_counting(strategy, task):
    counts = []

    def loss(model, batch):
        with counting_positions(model) as own:
            result = task.loss(model, batch)
        counts.extend([] if strategy.is_filler() else own)
        assert len(batch["input_ids"]) == 1 or batch["input_ids"].numel() <= task.max_tokens
        return result

    run = train(strategy, dataclasses.replace(task, loss=loss))
    return run, sum(strategy.allgather_object(sum(counts))) // strategy.config.tensor_parallel_size


def assert_packs(jobs, backend, size=2, *, packs=True, **options):
    def run(strategy):
        return {name: train_counting(strategy, task) for name, task in jobs.items()}

    for name, (trained, positions) in on_ranks(backend, size, run, global_batch_size=12, **options)[
        0
    ].items():
        with named(name):
            assert_matches(trained, jobs[name])
            assert (positions == TOKENS) == packs


@every_way("fsdp-tight")
def test_layers_see_only_tokens(backend):
    assert_packs(PACKED, backend, activation_checkpointing=True)


@pytest.mark.full
@pytest.mark.parametrize("name", MORE)
def test_other_families_do_too(name):
    assert_packs({name: MORE[name]}, "local")


@pytest.mark.full
@pytest.mark.parametrize(
    "options",
    [{"tensor_parallel_size": 2, "fused_loss": True}, {"compile": True, "fused_loss": True, "timeout": 600}],
    ids=["tensor", "compile"],
)
def test_it_combines_with_other_options(options):
    assert_packs({"llama": decoder("llama")}, "fsdp", 1 if "compile" in options else 2, **options)


def test_a_model_that_fails_the_trial_keeps_its_padding():
    assert_packs(PADDED, "local", packs=False)


def test_outputs_keep_their_shapes_and_a_loss_on_padding_raises():
    build, batch = (
        family("mixtral", num_local_experts=2, output_router_logits=True),
        default_collate(ragged(4)),
    )

    def run(strategy):
        model, _ = strategy.prepare(build(), models.sgd)
        for window in strategy.accumulate([batch], lockstep.count_samples, max_tokens=200):
            for own in window:
                found, expected = (each(**own, output_hidden_states=True) for each in (model, build()))
                torch.testing.assert_close((found.loss, found.aux_loss), (expected.loss, expected.aux_loss))
                is_real = own["attention_mask"].bool()
                for ours, right in zip(found.hidden_states, expected.hidden_states, strict=True):
                    torch.testing.assert_close(ours[is_real], right[is_real])
                with pytest.raises(lockstep.ConfigError, match="outputs at padding"):
                    strategy.backward(found.logits.square().mean(), model)
        with counting_positions(model) as counts:
            own_loss(model, batch)
        assert counts == [batch["input_ids"].numel()]

    on_ranks("local", 1, run)


def flash_attention(
    query, key, value, bounds, _, longest, __, dropout, is_causal, *___, scale=None, **window
):
    """The operator's meaning, by PyTorch's documentation, through one mask for all rows."""
    row = torch.arange(len(bounds) - 1).repeat_interleave(bounds.diff())
    assert bounds.dtype == torch.int32
    assert longest >= bounds.diff().max()
    behind = torch.arange(len(row))[:, None] - torch.arange(len(row))
    left, right = (window.get(f"window_size_{side}", -1) for side in ("left", "right"))
    right = 0 if is_causal else right
    mask = (row[:, None] == row) & ((behind <= left) | (left < 0)) & ((-behind <= right) | (right < 0))
    heads = (each.transpose(0, 1).float() for each in (query, key, value))
    output = torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=True)
    return output.transpose(0, 1).to(query.dtype), *(torch.empty(1) for _ in range(4))


def test_pytorchs_kernel_gets_the_arguments_that_mean_the_references_attention():
    def run():
        library = torch.library.Library("aten", "IMPL")
        library.impl("_flash_attention_forward", flash_attention, "CPU")
        lengths = [5, 1, 9]
        bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        tensors = [torch.randn(15, heads, 8) for heads in (4, 2, 2)]
        for window in (varlen.CAUSAL, varlen.BIDIRECTIONAL, (2, 0), (2, 2)):
            found = varlen.flash_kernel(*tensors, bounds, 9, window, 0.3)
            torch.testing.assert_close(found, varlen.reference_kernel(*tensors, lengths, window, 0.3))

    lockstep.launch(run, 1)


@pytest.mark.full
def test_a_model_that_its_user_compiled_serves_new_lengths():
    def run(strategy):
        from torch._dynamo.utils import counters

        compiled = {}

        def loss(model, batch):
            if not compiled:
                compiled[model] = torch.compile(model, backend="aot_eager")
            return own_loss(compiled[model], batch)

        return train(strategy, dataclasses.replace(many, loss=loss)), counters["stats"]["unique_graphs"]

    many = job(max_tokens=30, rows=ragged(96))
    trained, graphs = on_ranks("ddp", 1, run, global_batch_size=12, timeout=900)[0]
    assert_matches(trained, many)
    assert 2 <= graphs <= 30


@pytest.mark.full
@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_a_pretrained_models_rounding_is_not_taken_for_an_effect_of_padding(precision):
    def run(strategy):
        model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        model, _ = strategy.prepare(model.float(), models.sgd)
        with counting_positions(model) as counts:
            for window in strategy.accumulate([default_collate(ROWS)], max_tokens=100):
                for batch in window:
                    own_loss(model, batch)
        return sum(counts)

    assert on_ranks("local", 1, run, mixed_precision=precision) == [TOKENS]


@pytest.mark.full
@pytest.mark.parametrize(
    ("backend", "name", "options"),
    [
        ("zero3-tight", "llama", {"activation_checkpointing": "selective"}),
        ("fsdp-tight", "llama", EVERYTHING),
        ("ddp", "experts", {"expert_parallel_size": 2, "fused_loss": True}),
    ],
)
def test_it_combines_with_recomputation_offload_and_spread_experts(backend, name, options):
    assert_packs({name: (PACKED | MORE)[name]}, backend, **options)


@pytest.mark.full
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp8"])
def test_narrow_types_and_attention_dropout_train_on_packed_rows(precision, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_EMULATE_FP8", "1")
    task = job(build=family("llama", attention_dropout=1e-6), rows=ROWS, max_tokens=50)
    options = {"global_batch_size": 12, "mixed_precision": precision, "fused_loss": True}
    trained, positions = on_ranks("fsdp", 2, train_counting, task, **options)[0]
    assert positions == TOKENS
    assert trained.losses == pytest.approx(train_plain(task).losses, rel=0.01)
