"""sentence-transformers' trainers save and load in a layout of their own, and call the model from their losses."""

import datasets
import pytest
import sentence_transformers as st
import torch
import transformers
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer import evaluation, losses, modules

from tests.integrations.jobs import SETTINGS, assert_same, letters, outcome, texts
from tests.integrations.transformers.runs import build, cases, run
from tests.support import models

pytestmark = pytest.mark.filterwarnings("error::lockstep.LockstepWarning")

PAIRS = {"anchor": texts(24), "positive": texts(24, 5)}


@pytest.fixture(autouse=True)
def base(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2, "num_attention_heads": 2}
    rest = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.2}
    with models.seeded(0):
        model = transformers.BertModel(transformers.BertConfig(vocab_size=23, **sizes, **rest))
    model.save_pretrained(tmp_path / "base")
    letters().save_pretrained(tmp_path / "base")


def encoder(folder):
    torch.manual_seed(0)
    layers = [modules.Transformer(str(folder.parent / "base")), modules.Pooling(16), modules.Dense(16, 5)]
    return st.SentenceTransformer(modules=layers, device="cpu")


def train(backend, folder, resume, model, loss, columns, settings=None, **arguments):
    name = type(model).__name__
    trainer = build(
        getattr(st, f"{name}Trainer"),
        backend,
        model=model,
        args=getattr(st, f"{name}TrainingArguments")(folder, **SETTINGS | (settings or {})),
        train_dataset=datasets.Dataset.from_dict(columns),
        loss=loss,
        **arguments,
    )
    return outcome(trainer, backend, folder, resume)


def embeddings(backend, folder, resume=None):
    model = encoder(folder)
    settings = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    settings |= {"metric_for_best_model": "pearson_cosine"}
    evaluator = evaluation.EmbeddingSimilarityEvaluator(
        texts(9), texts(9, 3), [n / 9 for n in range(9)], batch_size=2
    )
    loss = losses.MultipleNegativesRankingLoss(model, scale=2.0)
    found = train(backend, folder, resume, model, loss, PAIRS, settings, evaluator=evaluator)
    return found | {"encoded": model.encode(texts(3))}


def cached_gradients(backend, folder, resume=None):
    """This loss runs the model again, and its backward pass, inside the outer backward pass."""
    model = encoder(folder)
    loss = losses.CachedMultipleNegativesRankingLoss(model, scale=2.0, mini_batch_size=1)
    return train(backend, folder, resume, model, loss, PAIRS)


def reranker(backend, folder, resume=None):
    torch.manual_seed(0)
    model = st.CrossEncoder(str(folder.parent / "base"), num_labels=1, device="cpu")
    # The real class fails when DDP looks for unused parameters in this model.
    settings = {"ddp_find_unused_parameters": False}
    columns = PAIRS | {"label": [float(n % 2) for n in range(24)]}
    return train(backend, folder, resume, model, BinaryCrossEntropyLoss(model), columns, settings)


@cases(
    [embeddings, cached_gradients, reranker],
    "embeddings-fsdp-tight",
    backends=("zero2", "fsdp-tight", "zero3-tight"),
)
def test_a_trainer_matches_and_resumes_its_own_run_and_the_real_one(script, backend, tmp_path):
    expected = run(script, None, tmp_path / "peer")
    assert_same(run(script, backend, tmp_path / "ours"), expected)
    for first in ("ours", "peer"):
        assert_same(
            run(script, backend, tmp_path / f"after {first}", str(tmp_path / first / "checkpoint-2")),
            expected,
        )


def classifier_in_the_loss(backend, folder, resume=None, batch=2):
    model = encoder(folder)
    loss = losses.SoftmaxLoss(model, 5, 3)
    columns = PAIRS | {"label": [n % 3 for n in range(24)]}
    found = train(backend, folder, resume, model, loss, columns, {"per_device_train_batch_size": batch})
    return found | {"classifier": dict(loss.classifier.state_dict())}


@cases([classifier_in_the_loss], backends=("ddp", "fsdp-tight", "zero3-tight"))
def test_a_losss_own_parameters_train_as_in_one_process_and_resume(script, backend, tmp_path):
    expected = run(script, None, tmp_path / "peer", None, 4, ranks=1)
    assert_same(run(script, backend, tmp_path / "ours"), expected)
    assert_same(run(script, backend, tmp_path / "again", str(tmp_path / "ours" / "checkpoint-2")), expected)
