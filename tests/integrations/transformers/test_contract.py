"""Every public name of Trainer and TRL is classed, so that a release which adds one fails here.

- `works`: it touches the model, the optimizer or a checkpoint, and does what it does under DDP.
- `raises`: it, or some of its values, is refused by name.
- `differs`: docs/trainer.md says how.
- `untouched`: it concerns only data, metrics, logging or speed, and the library's own code runs.
- `untried`: it needs a server or a kernel that the tests don't have. The library's own code runs.
"""

import pytest
import transformers
import trl
from transformers import trainer_callback, trainer_jit_checkpoint
from transformers.integrations import integration_utils
from transformers.training_args import OptimizerNames

import lockstep
from lockstep.integrations.transformers import with_lockstep
from tests.integrations.contract import arguments, assert_classed, members, subclasses
from tests.integrations.jobs import SETTINGS
from tests.support import models

REFUSED_OPTIMIZERS = """lomo adalomo galore_adamw_layerwise galore_adamw_8bit_layerwise galore_adafactor_layerwise
    apollo_adamw_layerwise"""


def test_each_training_argument_is_classed():
    assert_classed(
        arguments(transformers.Seq2SeqTrainingArguments),
        works="""output_dir per_device_train_batch_size num_train_epochs max_steps learning_rate lr_scheduler_type
            lr_scheduler_kwargs warmup_steps optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon
            optim_target_modules gradient_accumulation_steps average_tokens_across_devices max_grad_norm
            label_smoothing_factor bf16_full_eval fp16_full_eval activation_checkpointing
            activation_checkpointing_kwargs gradient_checkpointing gradient_checkpointing_kwargs torch_compile
            use_cache neftune_noise_alpha auto_find_batch_size eval_on_start save_only_model save_strategy save_steps
            save_total_limit enable_jit_checkpoint load_best_model_at_end metric_for_best_model greater_is_better
            ignore_data_skip restore_callback_states_from_checkpoint seed use_cpu accelerator_config fsdp fsdp_config
            deepspeed debug predict_with_generate generation_max_length generation_num_beams generation_config""",
        raises="optim torch_compile_backend parallelism_config",
        differs="bf16 fp16 ddp_broadcast_buffers save_on_each_node",
        untouched="""tf32 torch_compile_mode torch_empty_cache_steps logging_strategy logging_steps logging_first_step
            log_on_each_node logging_nan_inf_filter include_num_input_tokens_seen log_level log_level_replica
            disable_tqdm report_to run_name project trackio_space_id trackio_bucket_id trackio_static_space_id
            eval_strategy eval_steps eval_delay per_device_eval_batch_size prediction_loss_only eval_do_concat_batches
            eval_use_gather_object eval_accumulation_steps include_for_metrics batch_eval_metrics full_determinism
            data_seed dataloader_drop_last dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
            dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order remove_unused_columns
            label_names train_sampling_strategy length_column_name ddp_find_unused_parameters ddp_bucket_cap_mb
            ddp_static_graph ddp_backend ddp_timeout skip_memory_metrics do_train do_eval do_predict
            resume_from_checkpoint local_rank sortish_sampler""",
        untried="""use_liger_kernel liger_kernel_config push_to_hub hub_token hub_private_repo hub_model_id
            hub_strategy hub_always_push hub_revision""",
    )


def test_each_optimizer_is_classed():
    assert_classed(
        {each.value for each in OptimizerNames},
        works="adamw_torch adamw_torch_fused adafactor sgd adagrad rmsprop",
        # The strategy takes or refuses these as it does any optimizer.
        as_in_lockstep="""adamw_torch_xla adamw_torch_npu_fused adamw_anyprecision adamw_torch_4bit adamw_torch_8bit
            ademamix adamw_bnb_8bit adamw_8bit ademamix_8bit lion_8bit lion_32bit paged_adamw_32bit paged_adamw_8bit
            paged_ademamix_32bit paged_ademamix_8bit paged_lion_32bit paged_lion_8bit rmsprop_bnb rmsprop_bnb_8bit
            rmsprop_bnb_32bit galore_adamw galore_adamw_8bit galore_adafactor grokadamw schedule_free_radam
            schedule_free_adamw schedule_free_sgd apollo_adamw stable_adamw adamw_apex_fused""",
        raises=REFUSED_OPTIMIZERS,
    )


def test_each_argument_and_method_of_trainer_is_classed():
    assert_classed(
        arguments(transformers.Trainer) | arguments(transformers.Trainer.train),
        works="""model args model_init compute_loss_func callbacks optimizers optimizer_cls_and_kwargs
            resume_from_checkpoint trial""",
        untouched="""data_collator train_dataset eval_dataset processing_class compute_metrics
            preprocess_logits_for_metrics ignore_keys_for_eval""",
    )
    assert_classed(
        members(transformers.Seq2SeqTrainer),
        works="""autocast_smart_context_manager call_model_init compute_loss compute_loss_context_manager
            create_accelerator_and_postprocess create_optimizer create_optimizer_and_scheduler create_scheduler end
            evaluate evaluation_loop floating_point_ops get_decay_parameter_names get_learning_rates
            get_num_trainable_parameters get_optimizer_cls_and_kwargs get_optimizer_group get_total_train_batch_size
            hyperparameter_search predict prediction_step save_model store_flos train training_step""",
        untouched="""add_callback create_model_card get_batch_samples get_cp_size get_eval_dataloader
            get_resumed_dataloader get_sp_size get_test_dataloader get_tp_size get_train_dataloader
            is_local_process_zero is_world_process_zero load_generation_config log log_metrics loss_is_scaled_for_ga
            metrics_format num_examples pop_callback remove_callback save_metrics save_state
            set_initial_training_values""",
        untried="init_hf_repo push_to_hub",
    )


def test_each_event_and_built_in_callback_is_classed():
    assert_classed(
        members(transformers.TrainerCallback),
        works="""on_epoch_begin on_epoch_end on_evaluate on_init_end on_log on_optimizer_step on_pre_optimizer_step
            on_predict on_prediction_step on_save on_step_begin on_step_end on_substep_end on_train_begin
            on_train_end""",
        untried="on_push_begin",
    )
    found = {name for name in dir(trl) if name.endswith("Callback")}
    for module in (trainer_callback, trainer_jit_checkpoint, integration_utils):
        found |= subclasses(module, transformers.TrainerCallback)
    assert_classed(
        found,
        works="EarlyStoppingCallback JITCheckpointCallback BEMACallback SyncRefModelCallback",
        untouched="""CallbackHandler DefaultFlowCallback PrinterCallback ProgressCallback RichProgressCallback
            TensorBoardCallback AzureMLCallback CodeCarbonCallback CometCallback KubeflowCallback SwanLabCallback
            TrackioCallback""",
        untried="""ClearMLCallback DVCLiveCallback DagsHubCallback FlyteCallback MLflowCallback NeptuneCallback
            WandbCallback LogCompletionsCallback WeaveCallback""",
    )


def test_each_of_trls_stable_trainers_is_classed():
    assert_classed(
        {name for name in dir(trl) if name.endswith("Trainer")},
        works="DPOTrainer DistillationTrainer GRPOTrainer KTOTrainer RLOOTrainer RewardTrainer SFTTrainer",
        untried="AsyncGRPOTrainer",
    )


def test_what_cannot_work_is_refused_by_name(tmp_path):
    def refusals():
        for name in REFUSED_OPTIMIZERS.split():
            settings = transformers.TrainingArguments(tmp_path, **SETTINGS | {"optim": name})
            with pytest.raises(lockstep.ConfigError, match=f"optim='{name}'"):
                with_lockstep(transformers.Trainer)(models.mlp(), settings)
        settings = transformers.TrainingArguments(tmp_path, torch_compile_backend="eager", **SETTINGS)
        with pytest.raises(lockstep.ConfigError, match="backend='eager'"):
            with_lockstep(transformers.Trainer)(models.mlp(), settings)

    lockstep.launch(refusals, 1)
