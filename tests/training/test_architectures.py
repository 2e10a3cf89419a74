"""Model families other than decoders train the same, on the leanest set-up of each sharded backend too."""

import pytest
import torch
import transformers

from tests.memory.test_options import EVERYTHING
from tests.support import models
from tests.support.parity import Job, assert_matches, train
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.full

LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 20}
WORDS = {"vocab_size": models.VOCABULARY, "pad_token_id": 0}
ENCODER = LAYERS | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
T5_LAYERS = {"d_model": 16, "d_kv": 8, "d_ff": 20, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
FAMILIES = {
    "BertForMaskedLM": ENCODER | WORDS,
    "AlbertForMaskedLM": ENCODER | WORDS | {"embedding_size": 8},
    "T5ForConditionalGeneration": T5_LAYERS | WORDS | {"decoder_start_token_id": 0},
    "MixtralForCausalLM": LAYERS | WORDS | {"num_key_value_heads": 2, "num_local_experts": 4},
    "MambaForCausalLM": WORDS | {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    "ViTForImageClassification": ENCODER | {"image_size": 16, "patch_size": 8},
    "ConvNextForImageClassification": {"num_stages": 2, "hidden_sizes": [8, 8], "depths": [2, 2]},
}


def job_for(family):
    kind = getattr(transformers, family)

    def build():
        with models.seeded(0):
            return kind(kind.config_class(**FAMILIES[family])).train()

    with models.seeded(1):
        images = [{"pixel_values": torch.randn(3, 16, 16), "labels": index % 2} for index in range(8)]
    return Job(
        build=build,
        rows=images if "Image" in family else models.token_rows(8),
        loss=lambda model, batch: model(**batch).loss,
        weight=None,
        global_batch_size=8,
        max_grad_norm=1.0,
    )


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("ddp", {}),
        ("zero2", {}),
        ("fsdp", {}),
        ("zero3", {}),
        ("fsdp-tight", EVERYTHING),
        ("zero3-tight", EVERYTHING),
    ],
    ids=str,
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_plain_pytorch(family, backend, options):
    job = job_for(family)
    run = on_ranks(backend, 2, train, job, global_batch_size=8, **options)[0]
    # The mean over a batch's labelled tokens depends on where the batch is split.
    assert_matches(run, job, resplit=False)
