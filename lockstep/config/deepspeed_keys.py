"""The keys of DeepSpeed's JSON, sorted by what Lockstep does with them."""

from typing import NamedTuple


class Key(NamedTuple):
    """A key that goes to the engine: the type of its value, and the ZeRO stages in which it acts."""

    kind: type
    stages: tuple[int, ...] = (0, 1, 2, 3)


FLAT, SHARDED, THIRD = (1, 2), (1, 2, 3), (3,)

ENGINE = {
    "comms_logger": Key(dict),
    "deterministic_mode": Key(bool),
    "disable_python_gc": Key(bool),
    "gradient_predivide_factor": Key(float),
    "prescale_gradients": Key(bool),
}
ZERO = {
    "allgather_bucket_size": Key(int, FLAT),
    "contiguous_gradients": Key(bool, SHARDED),
    "enable_sanity_checks": Key(bool, THIRD),
    "overlap_comm": Key(bool, SHARDED),
    "parameter_alignment": Key(bool, FLAT),
    "reduce_bucket_size": Key(int, SHARDED),
    "reduce_scatter": Key(bool, SHARDED),
    "round_robin_gradients": Key(bool, FLAT),
    "stage3_allgather_sequential": Key(bool, THIRD),
    "stage3_max_live_parameters": Key(int, THIRD),
    "stage3_max_reuse_distance": Key(int, THIRD),
    "stage3_param_persistence_threshold": Key(int, THIRD),
    "stage3_prefetch_bucket_size": Key(int, THIRD),
    "stage3_use_all_reduce_for_fetch_params": Key(bool, THIRD),
    "sub_group_size": Key(int, THIRD),
    "use_multi_rank_bucket_allreduce": Key(bool, FLAT),
    "zenflow": Key(dict),
}
SIZED_BY_WIDTH = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")

# Switches that Lockstep holds in one position, each with why. The other position is reported.
FIXED = {
    "disable_allgather": (False, "updated weights are always all-gathered"),
    "zero_allow_untested_optimizer": (True, "Lockstep checks the optimizer itself"),
    "zero_force_ds_cpu_optimizer": (False, "your optimizer's algorithm is never replaced"),
}
ZERO_FIXED = {
    "allgather_partitions": (True, "updated weights are always all-gathered"),
    "compute_grad_norm": (True, "step always returns the gradient norm"),
    "ignore_unused_parameters": (True, "the option unused_parameters decides"),
}

NVME_ONLY = (
    "nvme_path",
    "buffer_count",
    "buffer_size",
    "max_in_cpu",
    "pipeline",
    "pipeline_read",
    "pipeline_write",
    "fast_init",
)

# Read into options, settings and the schedule.
CARRIED_OUT = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
    "gradient_allreduce_op",
    "communication_data_type",
    "sequence_parallel_size",
    "optimizer",
    "scheduler",
    "fp16",
    "bf16",
    "bfloat16",
    "torch_autocast",
    "data_types",
    "compile",
    "zero_optimization",
)
ZERO_CARRIED_OUT = (
    "stage",
    "offload_optimizer",
    "offload_param",
    "cpu_offload",
    "cpu_offload_param",
    "cpu_offload_use_pin_memory",
)

IN_ENGINE_STEP = "it acts in DeepSpeed's own training step, which Lockstep does not call"
ONE_FORMAT = "checkpoints have one format on every backend"
REMOVED = "DeepSpeed no longer has it"
WHOLE_BLOCKS = "ZeRO-3 all-gathers each repeated block as a whole"

# Reported when switched on.
NO_EFFECT = {
    **dict.fromkeys(
        [
            "steps_per_print",
            "wall_clock_breakdown",
            "memory_breakdown",
            "flops_profiler",
            "timers",
            "tensorboard",
            "wandb",
            "comet",
            "csv_monitor",
            "monitor_config",
            "managed_gradient_accumulation",
        ],
        IN_ENGINE_STEP,
    ),
    **dict.fromkeys(["checkpoint", "datastates", "nebula"], ONE_FORMAT),
    **dict.fromkeys(["graph_harvesting", "sparse_gradients", "fp32_allreduce", "vocabulary_size"], REMOVED),
    "activation_checkpointing": "it configures deepspeed.checkpointing; pass activation_checkpointing=True",
    **dict.fromkeys(["log_level", "dump_state"], "Lockstep keeps DeepSpeed's logger quiet while it starts"),
    "aio": "it is for offload to NVMe",
    "autotuning": "it is for DeepSpeed's autotuner",
    "data_parallel_size": "the launcher sets the number of ranks",
    "dataloader_drop_last": "it is for DeepSpeed's own loader; set drop_last on your DataLoader",
    "micro_batch_size_per_gpu": "DeepSpeed ignores it too, and reads train_micro_batch_size_per_gpu",
    "seed": "it is not a key of DeepSpeed's; pass the option seed",
    "seq_parallel_communication_data_type": "it is for DeepSpeed's own sequence parallelism",
    "use_data_before_expert_parallelism": "experts are always spread over neighbouring data-parallel ranks",
}
ZERO_NO_EFFECT = {
    "stage3_gather_16bit_weights_on_model_save": "strategy.export() always writes full weights",
    "elastic_checkpoint": ONE_FORMAT,
    "load_from_fp32_weights": ONE_FORMAT,
    "pipeline_loading_checkpoint": ONE_FORMAT,
    **dict.fromkeys(
        ["legacy_stage1", "mics_hierarchical_params_gather", "grad_hooks", "find_unused_parameters"], REMOVED
    ),
    **dict.fromkeys(
        [
            "leaf_module",
            "log_trace_cache_warnings",
            "memory_efficient_linear",
            "stage3_module_granularity_threshold",
        ],
        WHOLE_BLOCKS,
    ),
    "override_module_apply": "strategy.init_context() decides how a model is built",
    "retain_gpu_grad_partition_until_step": "Lockstep decides where gradients wait for the step",
    "save_muon_momentum_buffer_in_memory": "it is for DeepSpeed's own Muon",
    "stage3_model_persistence_threshold": "stage3_param_persistence_threshold alone decides what persists",
}
ZERO_SPELLINGS = {
    **{key.removeprefix("stage3_"): key for key in (*ZERO, *ZERO_NO_EFFECT) if key.startswith("stage3_")},
    "gather_fp16_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save",
    "stage3_gather_fp16_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save",
    "cpu_offload_params": "cpu_offload_param",
}

# Refused when switched on.
REFUSED = {
    "amp": "Apex AMP",
    "compression_training": "compression",
    "curriculum_learning": "curriculum learning",
    "data_efficiency": "DeepSpeed's data efficiency library",
    "eigenvalue": "quantized training",
    "elasticity": "a batch size chosen by DeepSpeed",
    "fp8": "another fp8 recipe than that of the option mixed_precision",
    "hybrid_engine": "the hybrid engine",
    "progressive_layer_drop": "progressive layer dropping",
    "quantize_training": "quantized training",
    "sparse_attention": "sparse attention",
    "weight_quantization": "quantized weights",
}
ZERO_REFUSED = {
    "reflow": "Reflow",
    "zero_quantized_gradients": "quantized gradients (ZeRO++)",
    "zero_quantized_nontrainable_weights": "quantized weights (ZeRO++)",
    "zero_quantized_weights": "quantized weights (ZeRO++)",
    "zeropp_loco_param": "quantized gradients (ZeRO++)",
}

# For each block: the option that it sets, the keys that hold its size, and why its other keys have no effect.
PARALLEL = {
    "tensor_parallel": (
        "tensor_parallel_size",
        ("autotp_size", "tp_size"),
        "the model's tp_plan, or the one given to prepare, says how layers are split",
    ),
    "expert_parallel": (
        "expert_parallel_size",
        ("autoep_size", "ep_size"),
        "Lockstep finds the experts by itself, and runs the model's own code for them",
    ),
    "pipeline": (
        "pipeline_parallel_size",
        ("stages", "num_stages"),
        "it is for DeepSpeed's PipelineModule; see blocks_per_stage and activation_checkpointing",
    ),
}
GROUP_SIZES = tuple(key for _, keys, _ in PARALLEL.values() for key in keys)
# In `expert_parallel`, these would change the result.
ROUTING = (
    "load_balance_coeff",
    "num_expert_groups",
    "num_limited_groups",
    "route_norm",
    "route_scale",
    "routed_scaling_factor",
    "score_apply",
    "score_func",
    "top_k",
)
# Reported when above 1. They only change which ranks a parameter is all-gathered from.
ZERO_PARALLEL = {"zero_hpz_partition_size": "hpZ (ZeRO++)", "mics_shard_size": "MiCS"}

TOP_LEVEL = (*ENGINE, *FIXED, *CARRIED_OUT, *NO_EFFECT, *REFUSED, *PARALLEL)
ZERO_LEVEL = (
    *ZERO,
    *ZERO_FIXED,
    *ZERO_CARRIED_OUT,
    *ZERO_SPELLINGS,
    *ZERO_NO_EFFECT,
    *ZERO_REFUSED,
    *ZERO_PARALLEL,
)
