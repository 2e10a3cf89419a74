"""timm's models and optimizers train as in plain PyTorch."""

import importlib
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

import lockstep
from tests.models.sweep import every_engine, job_for, train_and_export
from tests.support.checkpoints import identical
from tests.support.parity import assert_all_match, regression_job
from tests.support.ranks import every_way

pytestmark = pytest.mark.timm

VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
SWIN = {"drop_path_rate": 0.0} | {
    "img_size": 32,
    "embed_dim": 8,
    "depths": (2, 2),
    "num_heads": (2, 2),
    "window_size": 4,
}
MODELS = {
    "vit_tiny_patch16_224": VIT,
    "deit3_small_patch16_224": VIT,
    "deit_tiny_distilled_patch16_224": VIT,
    "beit_base_patch16_224": VIT,
    "eva02_tiny_patch14_224": VIT,
    "cait_xxs24_224": VIT,
    "xcit_nano_12_p8_224": VIT,
    "swin_tiny_patch4_window7_224": SWIN,
    "swinv2_tiny_window8_256": SWIN,
    "pit_ti_224": {"img_size": 32, "base_dims": (4, 4, 4), "depth": (2, 2, 2)},
    "pvt_v2_b0": {"embed_dims": (8, 8, 10, 16)},
    "convnext_atto": {"depths": (2, 2, 2, 2), "dims": (8, 8, 16, 16)},
    "convnextv2_atto": {"depths": (2, 2, 2, 2), "dims": (8, 8, 16, 16)},
    "test_resnet": {},
    "test_efficientnet_gn": {},
    "test_byobnet": {},
    "test_nfnet": {},
    "test_mambaout": {},
}


def image_job(name, classify=lambda model, images: model(images)):
    timm = importlib.import_module("timm")
    return job_for(
        lambda: timm.create_model(name, num_classes=3, **MODELS[name]),
        lambda: (torch.randn(3, 32, 32) if MODELS[name] else torch.randn(3, 96, 96), torch.randint(3, ())),
        lambda model, batch: F.cross_entropy(classify(model, batch[0]), batch[1]),
    )


@every_engine
@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_plain_pytorch_and_its_export_loads(name, backend, options, tmp_path):
    job = image_job(name)
    model, loaded = train_and_export(job, backend, options, tmp_path), job.build()
    loaded.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert identical(loaded.state_dict(), model.state_dict())


@every_engine
def test_a_model_may_be_called_in_halves(backend, options, tmp_path):
    job = image_job("vit_tiny_patch16_224", lambda model, x: model.forward_head(model.forward_features(x)))
    train_and_export(job, backend, options, tmp_path)


ELEMENTWISE = [
    "lookahead_adam",
    "lookahead_momentum",
    "lion",
    "adabelief",
    "adan",
    "madgrad",
    "rmsproptf",
    "nadamw",
]
WHOLE_TENSOR = [
    "lars",
    "larc",
    "lamb",
    "lookahead_lamb",
    "novograd",
    "adafactor",
    "adafactorbv",
    "cadamw",
    "sgdp",
]


@every_way()
def test_an_optimizer_matches(backend):
    create = importlib.import_module("timm.optim").create_optimizer_v2
    jobs = {
        name: regression_job(
            optimizer=lambda m, name=name: create(m, name, lr=0.01, weight_decay=0.1), epochs=3
        )
        for name in [*ELEMENTWISE, *WHOLE_TENSOR]
    }
    with warnings.catch_warnings():
        # None needs to be stepped by one rank alone.
        warnings.simplefilter("error", lockstep.LockstepWarning)
        assert_all_match(jobs, backend)
