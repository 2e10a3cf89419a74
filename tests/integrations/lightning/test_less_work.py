"""Under Lightning, `max_tokens` skips padding and changes no update."""

import lightning
import pytest
from torch.utils.data import DataLoader

import lockstep
from lockstep.integrations.lightning import LockstepStrategy
from tests.integrations.jobs import QUIET, assert_same
from tests.support import models
from tests.support.less_work import counting_positions, ragged

ROWS = ragged(16)


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = models.tiny_llama()

    def training_step(self, batch):
        return self.net(**batch).loss

    def configure_optimizers(self):
        return models.sgd(self)


@pytest.mark.full
@pytest.mark.filterwarnings("error::lockstep.LockstepWarning")
@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero3"])
def test_a_language_model_trains_on_its_tokens_alone(backend):
    def fit(is_ours):
        strategy = LockstepStrategy(backend, max_tokens=48, fused_loss=True) if is_ours else "ddp"
        model, settings = LanguageModel(), {"devices": 2, "max_epochs": 1, "enable_checkpointing": False}
        with counting_positions(model) as positions:
            lightning.Trainer(strategy=strategy, **settings, **QUIET).fit(model, DataLoader(ROWS, 2))
        return {name: each.clone() for name, each in model.state_dict().items()}, sum(positions)

    ours = lockstep.launch(fit, 2, True)
    assert_same(ours[0][0], lockstep.launch(fit, 2, False)[0][0])
    assert sum(positions for _, positions in ours) == sum(row["attention_mask"].sum() for row in ROWS)
