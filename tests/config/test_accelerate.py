"""Reading Accelerate's YAML and `fsdp_config`."""

import dataclasses
import json
import warnings

import pytest
from torch.distributed.fsdp import ShardingStrategy

import lockstep
from lockstep import ConfigError, load_config
from lockstep.config import FsdpSettings


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "accelerate.yaml").write_text(text)
        return load_config(tmp_path / "accelerate.yaml", **options)

    return read


@pytest.mark.parametrize(
    ("kind", "backend", "device"),
    [
        ("NO", "local", "auto"),
        ("'NO'", "local", "auto"),
        ("MULTI_GPU", "ddp", "auto"),
        ("multi_cpu", "ddp", "cpu"),
        ("FSDP", "fsdp", "auto"),
        ("DeepSpeed", "deepspeed", "auto"),
    ],
)
def test_distributed_type_chooses_the_backend(read, kind, backend, device):
    config = read(f"distributed_type: {kind}")
    assert (config.backend, config.device) == (backend, device)


@pytest.mark.parametrize("off", ["no", "'no'", "none", "None", "null", "false", "'NO'"])
def test_every_spelling_of_no_is_read(read, off):
    config = read(
        f"distributed_type: DEEPSPEED\nmixed_precision: {off}\ndowncast_bf16: {off}\ndynamo_backend: {off}\n"
        f"deepspeed_config:\n  zero_stage: 3\n  offload_optimizer_device: {off}\n  gradient_clipping: {off}\n"
    )
    assert (config, config.notes) == (load_config("zero3"), ())


def test_an_option_may_turn_on_what_the_file_has_off_but_not_contradict_it(read):
    assert (
        read("distributed_type: FSDP\nmixed_precision: 'no'", mixed_precision="bf16").mixed_precision
        == "bf16"
    )
    with pytest.raises(ConfigError, match=r"accelerate\.yaml: mixed_precision='bf16'.*'fp16'"):
        read("distributed_type: FSDP\nmixed_precision: fp16", mixed_precision="bf16")


def test_the_launchers_keys_change_nothing(read):
    config = read(
        "distributed_type: MULTI_GPU\nnum_processes: 64\nnum_machines: 8\nmachine_rank: 3\ngpu_ids: 0,1\n"
        "main_process_ip: head.invalid\nmain_process_port: 1\nrdzv_backend: c10d\nsame_network: false\n"
    )
    assert (config, config.notes) == (load_config("ddp"), ())


def test_inline_deepspeed_keys_are_read(read):
    config = read(
        "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 3\n  gradient_accumulation_steps: 4\n"
        "  gradient_clipping: 0.5\n  offload_optimizer_device: cpu\n  offload_param_device: CPU\n"
        "  deepspeed_hostfile: absent\n"
    )
    assert (config.zero_stage, config.gradient_accumulation_steps, config.max_grad_norm) == (3, 4, 0.5)
    assert (config.offload_optimizer, config.offload_parameters) == (True, True)


def test_a_deepspeed_file_is_sought_in_the_working_directory_then_beside_the_yaml(
    read, tmp_path, monkeypatch
):
    text = "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: zero.json}"
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    with pytest.raises(ConfigError, match=f"no config file at {work}/zero.json or {tmp_path}/zero.json"):
        read(text)
    for folder, stage in [(tmp_path, 1), (work, 3)]:
        (folder / "zero.json").write_text(json.dumps({"zero_optimization": {"stage": stage}}))
        assert read(text).zero_stage == stage


def test_compilation_and_parallelism_become_options(read):
    config = read(
        "distributed_type: FSDP\ndynamo_config: {dynamo_backend: INDUCTOR}\nparallelism_config:\n"
        "  parallelism_config_dp_replicate_size: 2\n  parallelism_config_dp_shard_size: 4\n"
        "  parallelism_config_sp_size: 2\n  parallelism_config_tp_size: 1\n"
    )
    assert (config.compile, config.fsdp.shard_size, config.sequence_parallel_size) == (True, 4, 2)


def test_the_sizes_of_model_parallelism_become_options(read):
    config = read(
        "distributed_type: FSDP\n"
        "parallelism_config: {dp_replicate_size: 2, dp_shard_size: 4, tp_size: 8, ep_size: 2, pp_size: 3}"
    )
    assert (tuple(config.parallel_sizes), config.fsdp.shard_size) == ((1, 8, 2, 3), 4)
    assert config.parallel_sizes.data_parallel_size(2 * 4 * 8 * 3) == 2 * 4
    older = read("distributed_type: TP\ntp_config: {tp_size: 4}")
    assert (older.backend, older.tensor_parallel_size) == ("ddp", 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("distributed_type: MEGATRON_LM", "Megatron"),
        ("distributed_type: XLA", "TPU"),
        ("distributed_type: TPU", "TPU"),
        ("distributed_type: MULTI_XPU", "XPU"),
        ("distributed_type: FSDP\nmixed_precision: fp4", "fp4"),
        ("distributed_type: FSDP\nparallelism_config: {tp_size: 2}\ntp_config: {tp_size: 4}", "conflicts"),
        ("distributed_type: TP", "needs a size"),
        ("distributed_type: FSDP\nparallelism_config: {cp_size: 2}", "context parallelism"),
        ("distributed_type: FSDP\ndynamo_backend: TENSORRT", "TENSORRT"),
        ("distributed_type: DEEPSPEED\ndeepspeed_config: {offload_param_device: nvme}", "NVMe"),
        ("distributed_type: NO\ncompute_environment: AMAZON_SAGEMAKER", "SageMaker"),
        ("distributed_type: FSPD", "Did you mean 'fsdp'"),
        ("distributed_type: FSDP\nnum_proceses: 2", "Did you mean 'num_processes'"),
        ("distributed_typ: FSDP\nnum_processes: 2", "Did you mean 'distributed_type'"),
        ("distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stag: 2}", "Did you mean 'zero_stage'"),
        (
            "distributed_type: FSDP\nfsdp_config: {fsdp_ofload_params: no}",
            "Did you mean 'fsdp_offload_params'",
        ),
    ],
)
def test_what_is_unsupported_or_misspelled_is_refused_with_the_files_name(read, text, message):
    with pytest.raises(ConfigError, match=f"accelerate.yaml: .*{message}"):
        read(text)


@pytest.mark.parametrize(
    ("strategy", "reshards", "shard_size"),
    [
        (ShardingStrategy.FULL_SHARD, True, None),
        (ShardingStrategy.SHARD_GRAD_OP, False, None),
        (ShardingStrategy.NO_SHARD, None, 1),
        (ShardingStrategy.HYBRID_SHARD, True, "node"),
        (ShardingStrategy._HYBRID_SHARD_ZERO2, False, "node"),
    ],
)
def test_a_sharding_strategy_is_read_as_a_word_a_number_or_torchs_enum(strategy, reshards, shard_size):
    expected = FsdpSettings(reshard_after_forward=reshards, shard_size=shard_size)
    for key in ("fsdp_sharding_strategy", "sharding_strategy", "FSDP_Sharding_Strategy"):
        for value in (strategy, strategy.name, strategy.name.lower(), strategy.value, str(strategy.value)):
            assert load_config(fsdp_config={key: value}).fsdp == expected
    assert load_config(fsdp_config={"fsdp_reshard_after_forward": strategy.name}).fsdp == expected


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"fsdp_version": 2, "fsdp_reshard_after_forward": False}, {"reshard_after_forward": False}),
        ({"auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}, {}),
        ({"fsdp_transformer_layer_cls_to_wrap": "Attention, Mlp,"}, {"wrap_classes": ("Attention", "Mlp")}),
        ({"transformer_cls_names_to_wrap": ["Attention", dict]}, {"wrap_classes": ("Attention", "dict")}),
        ({"auto_wrap_policy": "size_based_wrap", "min_num_params": 1e6}, {"min_num_params": 10**6}),
        ({"auto_wrap_policy": "SIZE_BASED_WRAP"}, {"min_num_params": 10**8}),
        ({"auto_wrap_policy": "NO_WRAP"}, {"wrap": False}),
        ({"forward_prefetch": "True", "shard_size": 2}, {"forward_prefetch": True, "shard_size": 2}),
    ],
)
def test_fsdp_settings_are_read(written, meant):
    assert load_config(fsdp_config=written).fsdp == dataclasses.replace(FsdpSettings(), **meant)


def test_fsdps_switches_become_options():
    config = load_config(fsdp_config={"cpu_offload": True, "fsdp_activation_checkpointing": True})
    assert (config.offload_parameters, config.offload_optimizer, config.activation_checkpointing) == (
        True,
    ) * 3


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"sharding_strategy": "FULL_SHRAD"}, "Did you mean 'full_shard'"),
        ({"sharding_strategy": 6}, "can't be 6"),
        ({"sharding_strategy": "FULL_SHARD", "reshard_after_forward": False}, "False.*FULL_SHARD"),
        ({"offload_params": True, "fsdp_offload_params": False}, "the same setting"),
        ({"auto_wrap_policy": len}, "wrapping by a function"),
        ({"ignored_modules": "head"}, "ignored_modules"),
        ({"xla": True}, "TPU"),
    ],
)
def test_bad_fsdp_settings_are_refused(written, message):
    with pytest.raises(ConfigError, match=message):
        load_config(fsdp_config=written)


def test_a_setting_with_no_effect_is_reported_once_in_the_whole_job():
    def rank_main():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            config = load_config(fsdp_config={"fsdp_use_orig_params": True})
            lockstep.create_strategy(config, device="cpu", timeout=120).shutdown()
        return [str(warning.message) for warning in caught if warning.category is lockstep.LockstepWarning]

    first, second = lockstep.launch(rank_main, 2)
    assert [note.partition(":")[0] for note in first] == ["fsdp_config.fsdp_use_orig_params has no effect"]
    assert second == []
