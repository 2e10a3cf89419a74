"""Each public name of Lightning is classed here, so that a release which adds one fails until someone has tried it.

`works` is as under Lightning's DDP, and the scripts of jobs.py and test_lightning.py compare the two. `raises` is
refused by name, for some values or for all. `unrelated` touches no model, optimizer or checkpoint.
"""

import lightning
import torch
from lightning import Fabric, LightningModule, Trainer
from lightning.pytorch import callbacks

from tests.integrations.contract import arguments, assert_classed, members, subclasses
from tests.integrations.lightning.jobs import CALLBACKS

LOOP_HOOKS = [
    f"on_{stage}_{moment}"
    for stage in ("train", "validation", "test", "predict")
    for moment in ("start", "end", "epoch_start", "epoch_end", "batch_start", "batch_end")
]
SHARED_HOOKS = """
    setup teardown on_fit_start on_fit_end on_before_zero_grad on_before_backward on_after_backward
    on_before_optimizer_step on_save_checkpoint on_load_checkpoint
"""
DATA_HOOKS = """
    prepare_data train_dataloader val_dataloader test_dataloader predict_dataloader on_before_batch_transfer
    transfer_batch_to_device on_after_batch_transfer
"""
HYPERPARAMETERS = """
    hparams hparams_initial save_hyperparameters remove_ignored_hparams load_from_checkpoint
    CHECKPOINT_HYPER_PARAMS_KEY CHECKPOINT_HYPER_PARAMS_NAME CHECKPOINT_HYPER_PARAMS_TYPE
"""
RANKS = "global_rank local_rank node_rank world_size is_global_zero"
STRATEGY_BASICS = f"""
    {RANKS} accelerator batch_to_device launcher num_nodes num_processes parallel_devices process_dataloader
    process_group_backend register_strategies root_device
"""


def test_each_built_in_callback_has_a_script():
    scripted = {name.partition("-")[0] for name in CALLBACKS}
    assert_classed(subclasses(callbacks, lightning.Callback), works=scripted, bases="Checkpoint ProgressBar")


def test_the_hooks_of_a_callback():
    assert_classed(
        members(lightning.Callback),
        loops=LOOP_HOOKS,
        works=f"{SHARED_HOOKS} on_sanity_check_start on_sanity_check_end on_exception state_dict load_state_dict",
        unrelated="state_key",
    )


def test_the_members_of_a_module():
    assert_classed(
        members(LightningModule) - members(torch.nn.Module),
        loops=LOOP_HOOKS,
        works=f"""
            {SHARED_HOOKS} {HYPERPARAMETERS} training_step validation_step test_step predict_step configure_model
            configure_sharded_model configure_optimizers configure_callbacks configure_gradient_clipping
            automatic_optimization manual_backward clip_gradients optimizers optimizer_step optimizer_zero_grad
            toggle_optimizer toggled_optimizer untoggle_optimizer lr_schedulers lr_scheduler_step freeze unfreeze
            on_validation_model_eval on_validation_model_train on_validation_model_zero_grad on_test_model_eval
            on_test_model_train on_predict_model_eval strict_loading example_input_array device dtype all_gather
        """,
        run_on_a_plain_copy="to_onnx to_tensorrt to_torchscript",
        raises="backward",
        unrelated=f"""
            {DATA_HOOKS} current_epoch global_step global_rank local_rank device_mesh on_gpu fabric trainer log
            log_dict logger loggers print
        """,
    )


def test_the_members_of_a_datamodule():
    assert_classed(
        members(lightning.LightningDataModule),
        works=f"{HYPERPARAMETERS} state_dict load_state_dict",
        unrelated=f"{DATA_HOOKS} setup teardown on_exception from_datasets name",
    )


def test_the_arguments_and_methods_of_a_trainer():
    assert_classed(
        arguments(Trainer.__init__),
        works="""
            strategy accelerator devices num_nodes callbacks accumulate_grad_batches gradient_clip_val
            gradient_clip_algorithm inference_mode detect_anomaly sync_batchnorm enable_checkpointing
            enable_model_summary default_root_dir use_distributed_sampler barebones fast_dev_run overfit_batches
            val_check_interval num_sanity_val_steps profiler
        """,
        raises="precision plugins",
        needs_checkpoint_files="model_registry",
        unrelated="""
            benchmark deterministic check_val_every_n_epoch enable_autolog_hparams enable_progress_bar
            limit_train_batches limit_val_batches limit_test_batches limit_predict_batches log_every_n_steps logger
            max_epochs min_epochs max_steps min_steps max_time reload_dataloaders_every_n_epochs
        """,
    )
    methods = {name for name in members(Trainer) if callable(getattr(Trainer, name))}
    assert_classed(methods, works="fit validate test predict save_checkpoint init_module", unrelated="print")
    functions = [*(getattr(Trainer, name) for name in methods), LightningModule.load_from_checkpoint]
    assert_classed(
        set().union(*map(arguments, functions)),
        works="""
            model ckpt_path weights_only filepath empty_init cls checkpoint_path map_location hparams_file strict
        """,
        raises="storage_options",
        unrelated="train_dataloaders val_dataloaders dataloaders datamodule return_predictions verbose",
    )


def test_the_members_of_a_trainers_strategy():
    assert_classed(
        members(lightning.pytorch.strategies.DDPStrategy),
        works="""
            connect setup_environment setup setup_optimizers teardown on_exception model lightning_module
            model_to_device model_sharded_context tensor_init_context optimizers precision_plugin training_step
            validation_step test_step predict_step post_training_step block_backward_sync pre_backward backward
            post_backward optimizer_step handles_gradient_accumulation checkpoint_io lightning_module_state_dict
            optimizer_state save_checkpoint remove_checkpoint load_checkpoint load_model_state_dict
            load_optimizer_state_dict lightning_restore_optimizer restore_checkpoint_after_setup all_gather barrier
            broadcast reduce reduce_boolean_decision distributed_sampler_kwargs
        """,
        only_ddps_own_setup_calls="configure_ddp determine_ddp_device_ids setup_precision_plugin",
        unrelated=f"""
            {STRATEGY_BASICS} is_distributed set_world_ranks setup_distributed on_train_start on_train_end
            on_train_batch_start on_validation_start on_validation_end on_test_start on_test_end on_predict_start
            on_predict_end
        """,
    )


def test_the_arguments_and_members_of_fabric():
    assert_classed(
        arguments(Fabric.__init__),
        works="strategy accelerator devices num_nodes",
        raises="precision plugins",
        unrelated="callbacks loggers",
    )
    works = """
        setup setup_module setup_optimizers backward clip_gradients no_backward_sync init_module save load load_raw
    """
    assert_classed(
        members(Fabric),
        works=f"{works} autocast sharded_model to_device setup_dataloaders all_gather all_reduce barrier broadcast",
        unrelated=f"""
            {RANKS} accelerator strategy device call init_tensor launch run log log_dict logger loggers print
            rank_zero_first seed_everything
        """,
    )
    assert_classed(
        set().union(*(arguments(getattr(Fabric, name)) for name in works.split())),
        works="""
            module model optimizer scheduler move_to_device _reapply_compile tensor clip_val max_norm norm_type
            error_if_nonfinite enabled empty_init path state obj filter strict weights_only
        """,
    )
    assert_classed(
        members(lightning.fabric.strategies.DDPStrategy),
        works="""
            setup_environment setup_module setup_optimizer setup_module_and_optimizers module_to_device teardown
            module_init_context tensor_init_context precision backward optimizer_step clip_gradients_norm
            clip_gradients_value checkpoint_io save_checkpoint load_checkpoint get_module_state_dict
            load_module_state_dict get_optimizer_state all_gather all_reduce barrier broadcast
            reduce_boolean_decision distributed_sampler_kwargs
        """,
        unrelated=STRATEGY_BASICS,
    )
