"""`max_tokens` and `fused_loss` give the update of plain PyTorch on the padded batches."""

import contextlib

import pytest
import torch
import transformers
from torch.utils.data import DataLoader, default_collate

import lockstep
from lockstep.patches import patched
from lockstep.transforms import output_layer
from tests.support import models
from tests.support.less_work import BOTH, family, job, lora_on_the_head, own_loss, ragged
from tests.support.parity import (
    TOLERANCE,
    assert_all_match,
    assert_matches,
    clip,
    distance,
    train,
    train_plain,
)
from tests.support.ranks import EVERY_WAY, on_ranks

pytestmark = pytest.mark.filterwarnings("error::lockstep.LockstepWarning")


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(output_layer, "rows_in_chunk", lambda *_: 5)


@pytest.mark.default_cases("zero3-2", "fsdp-tight-2")
@pytest.mark.parametrize(
    ("backend", "size"),
    [(backend, size) for backend in EVERY_WAY for size in ((1,) if backend == "local" else (1, 2, 3))],
)
def test_both_options_match_plain_pytorch(backend, size):
    assert_all_match(BOTH, backend, size, fused_loss=True)


def tiny_t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    with models.seeded(0):
        config = transformers.T5Config(vocab_size=models.VOCABULARY, decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config)


def test_other_output_layers_and_losses_match():
    experts = {"num_local_experts": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    jobs = {
        "a scale": job(build=family("cohere", logit_scale=3.0)),
        "a divisor": job(build=family("granite", logits_scaling=0.3)),
        "a bias": job(build=family("phi")),
        "an auxiliary loss": job(build=family("mixtral", **experts)),
        "a loss of its own": job(build=tiny_t5, weight=lockstep.count_labels),
    }
    assert_all_match(jobs, "local", resplit=False, fused_loss=True)


def test_rows_keep_what_their_loss_depends_on():
    def classifier():
        with models.seeded(0):
            return transformers.LlamaForSequenceClassification(models.tiny_llama(pad_token_id=0).config)

    classes = [row | {"labels": number % 2} for number, row in enumerate(ragged())]
    jobs = {
        "a label predicted from padding": job(max_tokens=20, rows=ragged(side="left", prompt=0)),
        "one label for each row": job(max_tokens=20, build=classifier, rows=classes, weight=None),
        "absolute positions": job(max_tokens=20, build=models.tiny_gpt2),
    }
    assert_all_match(jobs, "ddp")


@pytest.mark.parametrize(("backend", "size"), [("fsdp", 2), pytest.param("ddp", 4, marks=pytest.mark.full)])
def test_they_match_under_sequence_parallelism(backend, size):
    jobs = {name: BOTH[name] for name in ("right padding", "left padding")}
    assert_all_match(jobs, backend, size, fused_loss=True, sequence_parallel_size=2)


@pytest.mark.parametrize(
    ("backend", "precision"),
    [
        ("ddp", "bf16"),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in [("fsdp-tight", "bf16"), ("zero3", "fp16")]
        ),
    ],
)
def test_half_precision_is_as_near_to_fp32_as_without_them(backend, precision):
    options = {"global_batch_size": 12, "mixed_precision": precision, "activation_checkpointing": True}
    usual = on_ranks(backend, 2, train, job(epochs=2), **options)[0]
    lean = on_ranks(backend, 2, train, job(epochs=2, max_tokens=20), fused_loss=True, **options)[0]
    exact = train_plain(job(epochs=2))
    assert distance(lean.weights, exact.weights) <= 2 * distance(usual.weights, exact.weights)


@pytest.mark.full
def test_compiled_code_serves_new_lengths():
    def run(strategy):
        from torch._dynamo.utils import counters

        return train(strategy, many), counters["stats"]["unique_graphs"]

    many = job(max_tokens=30, rows=ragged(96), build=family("granite", logits_scaling=0.3))
    trained, graphs = on_ranks(
        "ddp", 1, run, global_batch_size=12, compile=True, fused_loss=True, timeout=900
    )[0]
    assert_matches(trained, many)
    assert 2 <= graphs <= 8


def test_a_run_resumes_at_another_world_size(tmp_path):
    def run(strategy, resumes):
        model, optimizer = strategy.prepare(models.tiny_llama(), models.sgd)
        loader = strategy.prepare_loader(DataLoader(ragged(), 2))
        handle = strategy.create_checkpoint_handle(model, optimizer=optimizer, loader=loader)
        if resumes:
            handle.load(tmp_path)
        for batch in next(strategy.accumulate(loader, lockstep.count_tokens, max_tokens=20)):
            strategy.backward(own_loss(model, batch), model)
        strategy.step(optimizer, max_grad_norm=1.0)
        strategy.zero_grad(optimizer)
        handle.save(tmp_path)

    on_ranks("fsdp", 2, run, False, global_batch_size=12)
    on_ranks("ddp", 3, run, True, global_batch_size=12, fused_loss=True)
    assert distance(lockstep.read_state_dict(tmp_path), train_plain(job()).weights) <= TOLERANCE


def test_only_a_training_pass_with_labels_has_no_logits():
    batch = default_collate(ragged(2))

    def run(strategy):
        plain, (model, _) = models.tiny_llama(), strategy.prepare(models.tiny_llama(), models.sgd)
        logits = model(**batch).logits
        assert logits.shape == (2, 24, models.VOCABULARY)
        for use in (lambda: logits.argmax(-1), lambda: torch.softmax(logits, -1), lambda: logits[..., 0]):
            with pytest.raises(lockstep.ConfigError, match="without labels or in eval mode"):
                use()
        with torch.no_grad():
            assert distance(model(**batch).loss, plain(**batch).loss) <= TOLERANCE
        assert torch.equal(model(batch["input_ids"]).logits, plain(batch["input_ids"]).logits)
        assert torch.equal(model.eval()(**batch).logits, plain(**batch).logits)
        with pytest.warns(lockstep.LockstepWarning, match="no effect on Sequential"):
            strategy.prepare(models.mlp(), models.sgd)

    on_ranks("local", 1, run, fused_loss=True)
    with pytest.raises(lockstep.ConfigError, match="shards it by itself"):
        on_ranks("fsdp", 1, train, job(), fused_loss=True, fsdp_config={"min_num_params": 10})


def test_a_fused_loss_may_be_checkpointed_and_differentiated_twice():
    batch = default_collate(ragged(2))

    def run(strategy):
        found = []
        for build in (models.tiny_llama, lora_on_the_head):
            plain, (model, optimizer) = build(), strategy.prepare(build(), models.sgd)
            (3 * own_loss(plain, batch)).backward()
            loss = torch.utils.checkpoint.checkpoint(own_loss, model, batch, use_reentrant=False)
            strategy.backward(loss, model, retain_graph=True)
            strategy.backward(2 * loss, model)
            found.append(strategy.step(optimizer).grad_norm / clip(plain, 1.0))
        return found

    assert on_ranks("local", 1, run, fused_loss=True)[0] == pytest.approx([1, 1], abs=TOLERANCE)


def test_in_fp16_a_fused_loss_skips_the_updates_that_a_plain_one_does():
    ids = torch.full((40, 51), 3)

    def skips(strategy):
        model = models.tiny_llama()
        model.model.norm.weight.data[0] = 200
        model, optimizer = strategy.prepare(model, lambda m: torch.optim.SGD(m.parameters(), lr=0))
        found = []
        for (batch,) in strategy.accumulate([{"input_ids": ids, "labels": ids + 1}] * 12):
            strategy.backward(own_loss(model, batch), model)
            found.append(strategy.step(optimizer).skipped)
            strategy.zero_grad(optimizer)
        return found

    with patched(output_layer, "rows_in_chunk", lambda *_: 2000):
        plain, fused = (
            on_ranks("local", 1, skips, mixed_precision="fp16", fused_loss=on)[0] for on in (False, True)
        )
    assert fused == plain
    assert 0 < sum(plain) < 12


def conv_bert():
    sizes = {"hidden_size": 16, "embedding_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    rest = {"intermediate_size": 16, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    with models.seeded(0):
        config = transformers.ConvBertConfig(vocab_size=models.VOCABULARY, **sizes | rest)
        return transformers.ConvBertForMaskedLM(config)


LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0, 1.0],
    "long_factor": [4.0, 9.0],
}
PADDING_MATTERS = {
    "convolutions": conv_bert,
    "LongRoPE": family(
        "phi3",
        rope_parameters=LONG_ROPE,
        original_max_position_embeddings=20,
        max_position_embeddings=40,
        initializer_range=0.3,
    ),
}


@pytest.mark.parametrize("backend", ["fsdp", pytest.param("zero2", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", PADDING_MATTERS)
def test_a_model_whose_results_depend_on_its_padding_keeps_it(name, backend):
    weight = lockstep.count_labels if name == "convolutions" else lockstep.count_tokens
    task = job(build=PADDING_MATTERS[name], max_tokens=50, weight=weight)

    def run(strategy):
        expected = pytest.warns(lockstep.LockstepWarning, match="leaves it in place")
        with expected if strategy.is_coordinator() else contextlib.nullcontext():
            return train(strategy, task)

    assert_matches(on_ranks(backend, 2, run, global_batch_size=12)[0], task)


@pytest.mark.parametrize("options", [{}, {"activation_checkpointing": True}, {"sequence_parallel_size": 2}])
def test_packed_documents_never_see_each_other(options):
    ids = torch.randint(1, models.VOCABULARY, (1, 8), generator=torch.Generator().manual_seed(0))
    plain = models.tiny_llama()
    apart = torch.cat([plain(part).logits for part in ids.split([3, 5], 1)], 1).detach()
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])

    def run(strategy):
        model, _ = strategy.prepare(models.tiny_llama(), models.sgd)
        calls = [(training, more) for training in (True, False) for more in ({}, {"use_cache": True})]
        found = [
            model.train(training)(ids, position_ids=positions, **more).logits.detach()
            for training, more in calls
        ]
        whole = model(ids, position_ids=torch.arange(8)[None], use_cache=True)
        assert whole[models.cache_name()] is not None
        return found

    for logits in on_ranks("ddp", 2, run, **options)[0]:
        assert distance(logits, apart) <= TOLERANCE


@pytest.mark.parametrize("option", [{"max_tokens": 30}, {"fused_loss": True}])
def test_an_option_that_the_loop_makes_no_use_of_says_so(option):
    def run(strategy):
        model, optimizer = strategy.prepare(models.tiny_llama(), models.sgd)
        strategy.backward(model(torch.ones(2, 3, dtype=torch.int64)).logits.mean(), model)
        with pytest.warns(lockstep.LockstepWarning, match=f"{next(iter(option))} has had no effect"):
            strategy.step(optimizer)

    on_ranks("local", 1, run, **option)


def test_a_gpu_takes_larger_chunks_as_its_memory_and_the_batch_allow(monkeypatch):
    monkeypatch.undo()
    on_cpu, gigabyte = output_layer.rows_in_chunk(32000, 256, 8192), 2**30
    sizes = [output_layer.rows_in_chunk(32000, 256, 8192, memory * gigabyte) for memory in (1, 16, 79, 80)]
    assert (on_cpu, sizes) == (2**23 // 32000, [on_cpu, 1152, 8192 // 4, 8192 // 4])
