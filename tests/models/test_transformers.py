"""transformers' architectures train as in plain PyTorch, and export what `save_pretrained` writes."""

import pytest

from lockstep.checkpointing import export_checkpoint
from tests.models.architectures import ARCHITECTURES, architecture_job
from tests.models.sweep import assert_same_files, every_engine, leanest, train_and_export
from tests.support.checkpoints import identical
from tests.support.ranks import FREED, on_ranks

# transformers renames the first one's weights as it loads, and fuses the second one's.
CONVERTED = ["LlavaForConditionalGeneration", "MixtralForCausalLM"]
ONE_OF_EACH_KIND = [
    *CONVERTED,
    "AlbertForMaskedLM",
    "T5ForConditionalGeneration",
    "MambaForCausalLM",
    "ViTForImageClassification",
    "ConvNextForImageClassification",
]


def check(name, backend, options, folder):
    model = train_and_export(architecture_job(name), backend, options, folder / "ours")
    loaded, problems = type(model).from_pretrained(folder / "ours", output_loading_info=True)
    assert not any(problems.values()), problems
    assert identical(loaded.state_dict(), model.state_dict())
    model.save_pretrained(folder / "theirs")
    assert_same_files(folder / "ours", folder / "theirs")


@pytest.mark.parametrize(("name", "backend"), list(zip(CONVERTED, FREED, strict=True)))
def test_converted_weights_are_exported_as_save_pretrained_writes_them(name, backend, tmp_path):
    check(name, backend, {}, tmp_path)


@pytest.mark.full
@every_engine
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_matches_plain_pytorch_and_its_export_loads(name, backend, options, tmp_path):
    check(name, backend, options, tmp_path)


@pytest.mark.full
@leanest
@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_so_it_does_with_offload_and_activation_checkpointing(name, backend, options, tmp_path):
    check(name, backend, options, tmp_path)


@pytest.mark.parametrize("name", CONVERTED)
def test_a_loaded_model_exports_the_files_that_it_came_from_also_without_its_code(name, tmp_path):
    model = architecture_job(name).build()
    model.save_pretrained(tmp_path / "first")
    type(model).from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "theirs")

    def run(strategy):
        with strategy.init_context():
            loaded = type(model).from_pretrained(tmp_path / "first")
        strategy.create_checkpoint_handle(strategy.prepare_eval(loaded)).save(tmp_path / "checkpoint")

    on_ranks("fsdp", 2, run)
    export_checkpoint(tmp_path / "checkpoint", tmp_path / "ours")
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")
