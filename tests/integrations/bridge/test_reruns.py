"""A rerun into the same folder never loses its newest save, and a damaged folder is passed over."""

import pytest
import transformers
from accelerate.utils import ProjectConfiguration

import lockstep
from lockstep.integrations.accelerate import Accelerator
from lockstep.integrations.transformers import with_lockstep
from tests.integrations.jobs import SETTINGS, Steps
from tests.support import models
from tests.support.checkpoints import Box, names_in


def accelerate_script(folder, values, limit=2):
    """Saves each of `values`, or else returns the one that it loads."""
    naming = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, total_limit=limit)
    accelerator, model, box = (
        Accelerator(strategy="fsdp", cpu=True, project_config=naming),
        models.mlp(),
        Box(),
    )
    accelerator.prepare(model, models.sgd(model))
    accelerator.register_for_checkpointing(box)
    for box.value in values:
        assert lockstep.read_state_dict(accelerator.save_state(), "custom_0") == box.value
    accelerator.wait_for_everyone()
    accelerator.load_state()
    return box.value


def test_an_accelerate_script_that_counts_from_zero_again_loads_its_newest_save(tmp_path):
    for values in ("abcde", "fgh", "i", "jk"):
        assert lockstep.launch(accelerate_script, 2, tmp_path, values) == [values[-1]] * 2
        assert len(names_in(tmp_path / "checkpoints")) == 2
    next(tmp_path.glob("checkpoints/checkpoint_1/data-*/*.index")).unlink()
    assert lockstep.launch(accelerate_script, 1, tmp_path, "") == ["j"]
    with pytest.raises(lockstep.CheckpointError, match="checkpoint_0 exists"):
        lockstep.launch(accelerate_script, 1, tmp_path, "l", None)


def trainer_script(folder, resume=None, **changes):
    """The steps that it has trained."""
    arguments, steps = (
        transformers.TrainingArguments(folder, **SETTINGS | {"save_steps": 1} | changes),
        Steps(),
    )
    trainer = with_lockstep(transformers.Trainer)(
        strategy="local",
        model=models.tiny_gpt2(),
        args=arguments,
        train_dataset=models.token_rows(26),
        callbacks=[steps],
    )
    trainer.train(resume_from_checkpoint=resume)
    return steps.seen


def test_a_trainers_rerun_keeps_its_newest_save_and_passes_over_one_without_a_manifest(tmp_path):
    def run(**settings):
        return lockstep.launch(trainer_script, 1, tmp_path, **settings)[0]

    run(max_steps=6, save_total_limit=2)
    run(max_steps=3, save_total_limit=2)
    assert names_in(tmp_path) == ["checkpoint-2", "checkpoint-3"]
    (tmp_path / "checkpoint-3" / "manifest.json").unlink()
    with pytest.raises(lockstep.CheckpointError, match=r"manifest\.json is missing"):
        run(max_steps=4, resume=str(tmp_path / "checkpoint-3"))
    assert run(max_steps=4, resume=True) == [3, 4]
