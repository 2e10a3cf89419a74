"""diffusers' models train as in plain PyTorch, and export what their own methods write."""

import pytest
import torch
from safetensors import safe_open
from torch.nn import functional as F

from tests.models.sweep import assert_same_files, every_engine, job_for, train_and_export
from tests.support import models
from tests.support.checkpoints import identical

diffusers = pytest.importorskip("diffusers")

UNET = {"block_out_channels": (8, 8), "norm_num_groups": 2, "layers_per_block": 1, "sample_size": 8}
MODELS = {
    "UNet2DConditionModel": (
        UNET
        | {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "attention_head_dim": 2}
        | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"), "cross_attention_dim": 6},
        lambda batch: {"timestep": batch["time"], "encoder_hidden_states": batch["text"]},
    ),
    "AutoencoderKL": (
        UNET
        | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
        | {"in_channels": 4, "out_channels": 4},
        lambda batch: {},
    ),
    "SD3Transformer2DModel": (
        {"sample_size": 8, "in_channels": 4, "out_channels": 4, "num_layers": 3, "attention_head_dim": 4}
        | {"num_attention_heads": 2, "joint_attention_dim": 6, "caption_projection_dim": 8}
        | {"pooled_projection_dim": 6, "pos_embed_max_size": 8},
        lambda batch: {
            "timestep": batch["time"],
            "encoder_hidden_states": batch["text"],
            "pooled_projections": batch["text"][:, 0],
        },
    ),
}


def diffusion_job(name, change=lambda model: None):
    settings, conditions = MODELS[name]

    def build():
        model = getattr(diffusers, name)(**settings)
        change(model)
        return model

    return job_for(
        build,
        lambda: {"image": torch.randn(4, 8, 8), "time": torch.randint(100, ()), "text": torch.randn(3, 6)},
        lambda model, batch: F.mse_loss(model(batch["image"], **conditions(batch)).sample, batch["image"]),
    )


@pytest.mark.full
@every_engine
@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_plain_pytorch_and_its_export_loads(name, backend, options, tmp_path):
    check_model(name, backend, options, tmp_path)


@pytest.mark.full
@every_engine
@pytest.mark.parametrize("name", ["UNet2DConditionModel", "SD3Transformer2DModel"])
def test_a_lora_matches_plain_pytorch_and_its_export_loads(name, backend, options, tmp_path):
    check_lora(name, backend, options, tmp_path)


def test_a_model_and_its_lora_on_one_backend_each(tmp_path):
    check_model("SD3Transformer2DModel", "fsdp-tight", {}, tmp_path / "model")
    check_lora("SD3Transformer2DModel", "zero3-tight", {}, tmp_path / "lora")


def check_model(name, backend, options, folder):
    model = train_and_export(diffusion_job(name), backend, options, folder / "ours")
    assert identical(type(model).from_pretrained(folder / "ours").state_dict(), model.state_dict())
    model.save_pretrained(folder / "theirs")
    assert_same_files(folder / "ours", folder / "theirs")


def add_lora(model):
    import peft

    model.add_adapter(
        peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_q", "to_v"], init_lora_weights=False)
    )


def check_lora(name, backend, options, folder):
    job = diffusion_job(name, add_lora)
    model = train_and_export(job, backend, options, folder / "ours")
    model.save_lora_adapter(folder / "theirs")
    assert_same_files(folder / "ours", folder / "theirs")
    file = "pytorch_lora_weights.safetensors"
    with safe_open(folder / "ours" / file, "pt") as opened:
        assert "lora_adapter_metadata" in opened.metadata()
    loaded = diffusion_job(name).build()
    with models.seeded(0):
        loaded.load_lora_adapter(folder / "ours", weight_name=file, prefix=None, local_files_only=True)
    batch = torch.utils.data.default_collate(job.rows[:2])
    assert torch.equal(job.loss(loaded, batch), job.loss(model, batch))
