"""The keys of DeepSpeed's JSON, sorted by what Lockstep does with them."""

# These three tables hold what goes to the engine, each key with the type of its value.
ENGINE = {
    "communication_data_type": str,
    "comms_logger": dict,
    "deterministic_mode": bool,
    "disable_allgather": bool,
    "disable_python_gc": bool,
    "dump_state": bool,
    "gradient_allreduce_op": str,
    "gradient_predivide_factor": float,
    "log_level": str,
    "prescale_gradients": bool,
    "zero_allow_untested_optimizer": bool,
    "zero_force_ds_cpu_optimizer": bool,
}

ZERO = {
    "allgather_bucket_size": int,
    "allgather_partitions": bool,
    "compute_grad_norm": bool,
    "contiguous_gradients": bool,
    "enable_sanity_checks": bool,
    "ignore_unused_parameters": bool,
    "leaf_module": dict,
    "log_trace_cache_warnings": bool,
    "memory_efficient_linear": bool,
    "overlap_comm": bool,
    "override_module_apply": bool,
    "parameter_alignment": bool,
    "reduce_bucket_size": int,
    "reduce_scatter": bool,
    "retain_gpu_grad_partition_until_step": bool,
    "round_robin_gradients": bool,
    "stage3_allgather_sequential": bool,
    "stage3_max_live_parameters": int,
    "stage3_max_reuse_distance": int,
    "stage3_model_persistence_threshold": int,
    "stage3_module_granularity_threshold": int,
    "stage3_param_persistence_threshold": int,
    "stage3_prefetch_bucket_size": int,
    "stage3_use_all_reduce_for_fetch_params": bool,
    "sub_group_size": int,
    "use_multi_rank_bucket_allreduce": bool,
    "zenflow": dict,
}
SIZED_BY_WIDTH = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")

OFFLOAD: dict[str, dict[str, type]] = {
    "offload_optimizer": {"pin_memory": bool, "cpuadam_cores_perc": float},
    "offload_param": {"pin_memory": bool},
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

ZERO_SPELLINGS = {
    **{key.removeprefix("stage3_"): key for key in ZERO if key.startswith("stage3_")},
    "gather_16bit_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save",
    "gather_fp16_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save",
    "stage3_gather_fp16_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save",
    "cpu_offload_params": "cpu_offload_param",
}

IN_ENGINE_STEP = "it acts in DeepSpeed's own training step, which Lockstep does not call"
ONE_FORMAT = "checkpoints have one format on every backend"
REMOVED = "DeepSpeed no longer has it"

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
    "aio": "it is for offload to NVMe",
    "autotuning": "it is for DeepSpeed's autotuner",
    "data_parallel_size": "the launcher sets the number of ranks",
    "dataloader_drop_last": "it is for DeepSpeed's own loader; set drop_last on your DataLoader",
    "seq_parallel_communication_data_type": "it is for DeepSpeed's own sequence parallelism",
    "use_data_before_expert_parallelism": "it is for expert parallelism",
}
ZERO_NO_EFFECT = {
    "stage3_gather_16bit_weights_on_model_save": "strategy.export() always writes whole weights",
    "elastic_checkpoint": ONE_FORMAT,
    "load_from_fp32_weights": ONE_FORMAT,
    "pipeline_loading_checkpoint": ONE_FORMAT,
    "legacy_stage1": REMOVED,
    "mics_hierarchical_params_gather": REMOVED,
    "save_muon_momentum_buffer_in_memory": "it is for DeepSpeed's own Muon",
}

# Refused when switched on.
REFUSED = {
    "amp": "Apex AMP",
    "compression_training": "compression",
    "curriculum_learning": "curriculum learning",
    "data_efficiency": "DeepSpeed's data efficiency library",
    "eigenvalue": "quantized training",
    "elasticity": "a batch size chosen by DeepSpeed",
    "fp8": "fp8",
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

# Refused when they ask for a group of more than one rank.
PARALLEL = {
    "tensor_parallel": "tensor parallelism",
    "expert_parallel": "expert parallelism",
    "pipeline": "pipeline parallelism",
}
ZERO_PARALLEL = {"zero_hpz_partition_size": "hpZ (ZeRO++)", "mics_shard_size": "MiCS"}
GROUP_SIZES = ("autotp_size", "tp_size", "autoep_size", "ep_size", "stages", "num_stages")

TOP_LEVEL = (*ENGINE, *CARRIED_OUT, *NO_EFFECT, *REFUSED, *PARALLEL)
ZERO_LEVEL = (*ZERO, *ZERO_CARRIED_OUT, *ZERO_SPELLINGS, *ZERO_NO_EFFECT, *ZERO_REFUSED, *ZERO_PARALLEL)
