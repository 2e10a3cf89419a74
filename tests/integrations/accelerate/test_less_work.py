"""An Accelerate script keeps its own batches under `max_tokens`, and its model skips their padding."""

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import lockstep
from tests.integrations.accelerate.jobs import on, real
from tests.integrations.jobs import assert_same
from tests.support import models
from tests.support.less_work import counting_positions, ragged
from tests.support.ranks import every_way

pytestmark = pytest.mark.filterwarnings("error::lockstep.LockstepWarning")

ROWS = ragged(16)


def script(build, rows):
    accelerator, model, losses = build(gradient_accumulation_steps=2), models.tiny_llama(), []
    with counting_positions(model) as positions:
        model, optimizer, loader = accelerator.prepare(model, models.sgd(model), DataLoader(rows, 2))
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
    with torch.no_grad():
        logits = model.eval()(**batch).logits
    return {"losses": losses, "weights": dict(accelerator.get_state_dict(model)), "logits": logits}, sum(
        positions
    )


@every_way("zero3-tight", among=["ddp", "zero2", "fsdp-tight", "zero3-tight"])
def test_a_script_gives_its_own_losses_from_tokens_alone(backend):
    ours = lockstep.launch(script, 2, on(backend, max_tokens=48, fused_loss=True), ROWS)
    assert_same(ours[0][0], lockstep.launch(script, 2, real, ROWS)[0][0])
    assert sum(positions for _, positions in ours) == sum(row["attention_mask"].sum() for row in ROWS)


def test_labels_on_padding_keep_it_and_say_so():
    rows = [row | {"labels": row["input_ids"]} for row in ROWS[:8]]

    def run():
        with pytest.warns(lockstep.LockstepWarning, match="labels on padding"):
            return script(on("ddp", max_tokens=48), rows)

    assert_same(lockstep.launch(run, 2)[0][0], lockstep.launch(script, 2, real, rows)[0][0])


def test_a_pass_that_is_repeated_draws_the_same_dropout_and_a_cache_must_be_asked_for():
    def run():
        accelerator, model = on("ddp", max_tokens=100)(), models.tiny_gpt2(resid_pdrop=0.5)
        model, _ = accelerator.prepare(model, models.sgd(model))
        batch, outputs = default_collate(ROWS[:3]), []
        del batch["labels"]
        for has_gradients in (False, True):
            torch.manual_seed(0)
            with torch.set_grad_enabled(has_gradients):
                outputs.append(model(**batch))
        assert torch.equal(outputs[0].logits, outputs[1].logits)
        name = models.cache_name()
        with pytest.raises(lockstep.ConfigError, match="use_cache=True"):
            model(batch["input_ids"][:, :1], **{name: outputs[0][name]})
        assert model(**batch, use_cache=True)[name].get_seq_length() == batch["input_ids"].shape[1]

    lockstep.launch(run, 1)
