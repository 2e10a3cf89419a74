"""Reading DeepSpeed's JSON."""

import copy
import math

import pytest

from lockstep import ConfigError, load_config
from lockstep.config import LossScaling, deepspeed_keys

OPEN = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "fp16": {"enabled": "auto"},
    "bf16": {"enabled": "auto"},
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
        "overlap_comm": "auto",
    },
}


def zero(stage=2, **keys):
    return {"zero_optimization": {"stage": stage, **keys}}


def test_auto_values_have_the_defaults_where_nothing_says():
    config = load_config(OPEN)
    assert (config.mixed_precision, config.max_grad_norm, config.global_batch_size) == ("no", None, None)
    assert (config.micro_batches_per_update(4, 2), config.notes) == (2, ())


def test_auto_values_come_from_the_options_the_loader_and_the_models_width():
    config = load_config(OPEN, mixed_precision="bf16", max_grad_norm=0.3, global_batch_size=48)
    assert (config.mixed_precision, config.max_grad_norm) == ("bf16", 0.3)
    assert config.micro_batches_per_update(4, 2) == 12
    assert config.deepspeed.engine_config(width=100)["zero_optimization"] == {
        "stage": 3,
        "reduce_bucket_size": 10_000,
        "stage3_prefetch_bucket_size": 9_000,
        "stage3_param_persistence_threshold": 1_000,
    }


def test_concrete_values_are_honoured():
    sizes = {"train_batch_size": 24, "train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 3}
    config = load_config(sizes | {"gradient_clipping": 0.5, "bf16": {"enabled": True}} | zero(1))
    assert (config.global_batch_size, config.micro_batch_size, config.gradient_accumulation_steps) == (
        24,
        4,
        3,
    )
    assert (config.max_grad_norm, config.mixed_precision, config.zero_stage) == (0.5, "bf16", 1)
    assert config.micro_batches_per_update(4, 2) == 6
    with pytest.raises(ConfigError, match=r"is 24, but.*=3 on 4 data-parallel ranks.*make 48"):
        config.micro_batches_per_update(4, 4)
    with pytest.raises(ConfigError, match="train_micro_batch_size_per_gpu is 4, but the batch size is 8"):
        config.micro_batches_per_update(8, 2)


@pytest.mark.parametrize(
    ("written", "options", "message"),
    [
        ({"train_batch_size": 16}, {"global_batch_size": 32}, "32.*train_batch_size.*16"),
        ({"gradient_accumulation_steps": 2}, {"gradient_accumulation_steps": 4}, "4.*2"),
        ({"train_micro_batch_size_per_gpu": 2}, {"micro_batch_size": 4}, "4.*2"),
        ({"gradient_clipping": 1.0}, {"max_grad_norm": 0.5}, r"0\.5.*gradient_clipping.*1\.0"),
        ({"gradient_clipping": 0}, {"max_grad_norm": 0.5}, r"0\.5.*gradient_clipping \(0\)"),
        ({"fp16": {"enabled": True}}, {"mixed_precision": "bf16"}, "'bf16'.*fp16.enabled.*'fp16'"),
        ({"bf16": {"enabled": True}}, {"mixed_precision": "no"}, "'no'.*'bf16'"),
        ({"bf16": {"enabled": False}}, {"mixed_precision": "bf16"}, "'bf16'.*bf16.enabled, which is false"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, {}, "fp16.enabled.*bf16.enabled"),
        (zero(3), {"zero_stage": 2}, "2.*zero_optimization.stage.*3"),
        (zero(cpu_offload=True), {"offload_optimizer": False}, "False.*cpu_offload.*True"),
        (zero(3, max_live_parameters=1, stage3_max_live_parameters=2), {}, "is 1.*same setting, is 2"),
    ],
)
def test_a_conflict_names_both_values(written, options, message):
    with pytest.raises(ConfigError, match=message):
        load_config(deepspeed_config=written, **options)


def test_an_infinite_norm_turns_off_the_files_clipping_for_good():
    config = load_config({"gradient_clipping": 1.0, **zero()}, max_grad_norm=math.inf)
    assert config.max_grad_norm is None
    assert load_config(config, seed=1).max_grad_norm is None


@pytest.mark.parametrize(
    ("written", "precision"),
    [
        ({"fp16": {"enabled": True}}, "fp16"),
        ({"bfloat16": {"enabled": "true"}}, "bf16"),
        ({"fp16": {"enabled": "auto"}, "bf16": {"enabled": True}}, "bf16"),
        ({"fp16": {"loss_scale": 0}}, "no"),
        ({"bf16": {"enabled": False}, "torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, "bf16"),
    ],
)
def test_the_precision_is_inferred_from_the_file(written, precision):
    config = load_config(written)
    assert (config.backend, config.zero_stage, config.mixed_precision) == ("deepspeed", 0, precision)


def test_the_fp16_block_sets_the_loss_scale():
    dynamic = {"enabled": True, "initial_scale_power": 10, "loss_scale_window": 5e2, "min_loss_scale": 4}
    assert load_config({"fp16": dynamic}).loss_scaling == LossScaling(
        initial=1024, growth_interval=500, hysteresis=2, minimum=4
    )
    fixed = load_config({"fp16": {"enabled": True, "loss_scale": 128}}).loss_scaling
    assert (fixed.initial, fixed.dynamic) == (128, False)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (zero(cpu_offload=True), zero(offload_optimizer={"device": "cpu"})),
        (
            zero(3, cpu_offload_params=True, cpu_offload_use_pin_memory=True),
            zero(3, offload_param={"device": "cpu", "pin_memory": True}),
        ),
        (zero(3, max_live_parameters=5e8), zero(3, stage3_max_live_parameters=500_000_000)),
        (zero(3, stage3_gather_fp16_weights_on_model_save=True), zero(3)),
        (zero(3, gather_16bit_weights_on_model_save=True), zero(3)),
        ({"zero_optimization": True}, zero(1)),
        ({"_comment": "a", "// why": "b", **zero(_note=1, comment_2="c")}, zero()),
        ({"zero_stage": 3, "offload_param_device": "cpu"}, zero(3, offload_param={"device": "cpu"})),
        ({"hf_ds_config": zero(1), "gradient_clipping": 2}, {"gradient_clipping": 2.0, **zero(1)}),
    ],
)
def test_other_spellings_mean_the_same(old, new):
    untouched = copy.deepcopy(old)
    assert load_config(deepspeed_config=old) == load_config(deepspeed_config=new)
    assert old == untouched


def test_floats_reach_the_engine_as_integers():
    size = load_config(zero(reduce_bucket_size=5e8)).deepspeed.engine["zero_optimization"][
        "reduce_bucket_size"
    ]
    assert (type(size), size) == (int, 500_000_000)


@pytest.mark.parametrize(
    ("written", "key"),
    [
        ({"steps_per_print": 10}, "steps_per_print"),
        ({"wall_clock_breakdown": True}, "wall_clock_breakdown"),
        ({"tensorboard": {"enabled": True, "output_path": "logs"}}, "tensorboard"),
        ({"flops_profiler": {"enabled": True}}, "flops_profiler"),
        ({"activation_checkpointing": {"partition_activations": True}}, "activation_checkpointing"),
        ({"communication_data_type": "bf16"}, "communication_data_type"),
        ({"data_types": {"grad_accum_dtype": "bf16"}}, "data_types.grad_accum_dtype"),
        ({"zero_force_ds_cpu_optimizer": True}, "zero_force_ds_cpu_optimizer"),
        ({"pipeline": {"activation_checkpoint_interval": 1}}, "pipeline.activation_checkpoint_interval"),
        ({"tensor_parallel": {"autotp_size": 2, "preset_model": "llama"}}, "tensor_parallel.preset_model"),
        ({"compile": {"backend": "inductor"}}, "compile"),
        ({"my_own_setting": 1}, "my_own_setting"),
        ({"seed": 42}, "seed"),
        (zero(0, overlap_comm=True), "zero_optimization.overlap_comm"),
        (zero(3, round_robin_gradients=True), "zero_optimization.round_robin_gradients"),
        (zero(2, max_live_parameters=0), "zero_optimization.max_live_parameters"),
        (zero(2, offload_param={"device": "cpu"}), "zero_optimization.offload_param.device"),
        (zero(3, compute_grad_norm=False), "zero_optimization.compute_grad_norm"),
        (zero(3, leaf_module={"classes": ["Experts"]}), "zero_optimization.leaf_module"),
    ],
)
def test_a_key_that_cannot_act_is_reported(written, key):
    (note,) = load_config(zero() | written).notes
    assert note.startswith(f"{key} has no effect: ")


@pytest.mark.parametrize(
    ("written", "sizes"),
    [
        ({"tensor_parallel": {"autotp_size": 2, "tp": {"tp_size": 1}}}, {"tensor_parallel_size": 2}),
        ({"tensor_parallel": {"tp": {"tp_size": "4"}}}, {"tensor_parallel_size": 4}),
        ({"tensor_parallel": {"autotp_size": 0}, "pipeline": {"stages": "auto"}}, {}),
        (
            {"expert_parallel": {"enabled": True, "autoep_size": 8, "route_scale": 1.0}},
            {"expert_parallel_size": 8},
        ),
        ({"expert_parallel": {"enabled": False, "autoep_size": 8}}, {}),
        ({"pipeline": {"stages": 2}}, {"pipeline_parallel_size": 2}),
    ],
)
def test_the_sizes_of_model_parallelism_become_options(written, sizes):
    config = load_config(zero() | written)
    assert (config.parallel_sizes.in_use(), config.notes) == (sizes, ())


def test_what_is_switched_off_or_holds_anyway_is_not_reported():
    written = {
        "wall_clock_breakdown": False,
        "amp": {"enabled": False, "opt_level": "O1"},
        "wandb": {"enabled": False, "project": "mine"},
        "zero_allow_untested_optimizer": True,
        **zero(allgather_partitions=True, zero_hpz_partition_size=1, offload_param={"device": "none"}),
    }
    assert load_config(written).notes == ()


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"tensor_parallel": {"autotp_size": 2, "tp": {"tp_size": 4}}}, "conflicts with .*tp.tp_size"),
        ({"tensor_parallel": {"auto_tp_size": 2}}, "Did you mean 'autotp_size'"),
        ({"tensor_parallel": True}, "tensor_parallel must be a whole number"),
        ({"expert_parallel": {"autoep_size": 2, "top_k": 1}}, "routing other than the model's own"),
        ({"expert_parallel": {"expert_tensor_parallel_size": 2}}, "a larger expert_parallel_size"),
        ({"amp": {"enabled": True}}, "amp asks for Apex"),
        ({"gradient_allreduce_op": "sum"}, "gradient_allreduce_op"),
        ({"compile": {"deepcompile": True}}, "DeepCompile"),
        ({"bf16": {"enabled": True, "bf16_optimizer_states": True}}, "below fp32"),
        ({"optimizer": {"type": "OneBitAdam"}}, "OneBitAdam"),
        (zero(3, offload_param={"device": "nvme"}), "offload_param.device asks for offload to NVMe"),
        (zero(offload_optimizer={"device": "nvme"}), "NVMe"),
        (zero(3, offload_optimizer={"device": "cpu", "ratio": 0.3}), "partial offload"),
        (zero(3, zero_quantized_weights=True), "zero_quantized_weights"),
        ({"gradient_cliping": 1}, "Did you mean 'gradient_clipping'"),
        (zero(overlap_com=True), "Did you mean 'overlap_comm'"),
        (zero(offload_optimizer={"devcie": "cpu"}), "Did you mean 'device'"),
        ({"bf16": {"enable": True}}, "Did you mean 'enabled'"),
        ({"optimizer": {"type": "AdamW", "params": {"beta": 1}}}, "Did you mean 'betas'"),
        ({"scheduler": {"type": "WarmUpDecay"}}, "Did you mean 'warmupdecaylr'"),
        ({"overlap_comm": True}, "belongs inside"),
        (zero(gradient_clipping=1), "belongs outside"),
        ({"bf16": True}, "a block such as"),
        ({"train_batch_size": 1.5}, "whole number"),
        ({"gradient_clipping": -1}, "or more"),
        (zero(4), "from 0 to 3"),
        (zero(allgather_bucket_size=7), "must be even"),
        ({"prescale_gradients": True}, "prescale_gradients is not available in ZeRO stage 2"),
    ],
)
def test_what_is_unsupported_misspelled_or_invalid_is_refused_by_name(written, message):
    with pytest.raises(ConfigError, match=message):
        load_config(zero() | written)


def test_every_key_of_the_installed_deepspeeds_zero_block_is_known():
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    fields = DeepSpeedZeroConfig.model_fields
    spellings = {*fields, *(field.alias for field in fields.values() if field.alias)}
    assert spellings - set(deepspeed_keys.ZERO_LEVEL) == set()
