"""Each public name of Accelerate works as under its DDP, or raises by name. A new one fails until it is classed."""

import dataclasses
import functools
import pickle

import accelerate
import pytest
import torch
from accelerate import utils
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from torch import nn
from torch.utils.data import DataLoader

import lockstep
import lockstep.integrations.accelerate as bridge
from tests.integrations import contract
from tests.integrations.accelerate.jobs import (
    adam,
    assert_all_same,
    loss_of,
    on,
    prepared,
    real,
    run_all,
    train,
    weights_of,
)
from tests.support import models
from tests.support.ranks import every_way


def handler(kind, **settings):
    return lambda: {"kwargs_handlers": [getattr(utils, kind)(**settings)]}


def unchecked_handler(kind):
    """Its constructor may need another library. fp8's recipes are refused beside another precision."""
    return lambda: {"kwargs_handlers": [object.__new__(getattr(utils, kind))], "mixed_precision": "bf16"}


def fsdp_plugin(**settings):
    def arguments():
        plugin = utils.FullyShardedDataParallelPlugin(fsdp_version=2)
        vars(plugin).update(settings)
        return {"fsdp_plugin": plugin, "strategy": "fsdp"}

    return arguments


# For each name, arguments of `Accelerator` that raise with it.
REFUSED_ARGUMENTS = {
    "megatron_lm_plugin": lambda: {"megatron_lm_plugin": object()},
    "torch_tp_plugin": lambda: {"torch_tp_plugin": object()},
}
REFUSED_HANDLERS = {
    name: unchecked_handler(name)
    for name in (
        "AORecipeKwargs",
        "FP8RecipeKwargs",
        "GradScalerKwargs",
        "MSAMPRecipeKwargs",
        "TERecipeKwargs",
    )
    if hasattr(utils, name)
}
REFUSED_FIELDS = {
    "comm_hook": handler("DistributedDataParallelKwargs", comm_hook=utils.DDPCommunicationHookType.FP16),
    "init_method": handler("InitProcessGroupKwargs", init_method="file:///nowhere"),
    "enabled": lambda: handler("AutocastKwargs", enabled=False)() | {"mixed_precision": "bf16"},
    "ignored_modules": fsdp_plugin(ignored_modules="head"),
    "activation_checkpointing_offload": fsdp_plugin(activation_checkpointing_offload=True),
}
REFUSED_METHODS = ["join_uneven_inputs", "lomo_backward"]


def test_each_argument_is_classed():
    contract.assert_classed(
        contract.arguments(accelerate.Accelerator),
        works="""cpu dataloader_config deepspeed_plugin deepspeed_plugins device_placement dynamo_backend dynamo_plugin
            fsdp_plugin gradient_accumulation_plugin gradient_accumulation_steps kwargs_handlers log_with
            mixed_precision parallelism_config project_config project_dir rng_types split_batches
            step_scheduler_with_optimizer""",
        raises=REFUSED_ARGUMENTS,
    )


def test_each_method_and_property_is_classed():
    contract.assert_classed(
        contract.members(accelerate.Accelerator),
        works="""accumulate autocast backward check_trigger clear clip_grad_norm_ clip_grad_value_ data_parallel_rank
            data_parallel_shard_rank end_training free_memory gather gather_for_metrics get_state_dict
            gradient_accumulation_steps is_last_process load_state local_main_process_first main_process_first
            mixed_precision no_sync num_processes optimizer_step_was_skipped pad_across_processes prepare
            prepare_data_loader prepare_model prepare_optimizer prepare_scheduler process_index profile reduce
            register_for_checkpointing register_load_state_pre_hook register_save_state_pre_hook save save_iteration
            save_model save_state set_trigger skip_first_batches split_between_processes sync_gradients
            tensor_parallel_rank trigger_sync_in_backward unscale_gradients unwrap_model verify_device_map
            wait_for_everyone""",
        raises=REFUSED_METHODS,
        says_what_it_does_under_ddp="""context_parallel_rank deepspeed_plugin deepspeed_ulysses_dl_adapter
            distributed_type fp8_backend is_composable_parallelism_enabled is_fsdp2 maybe_context_parallel multi_device
            parallelism_config pipeline_parallel_rank should_save_model torch_device_mesh use_distributed""",
        touches_no_state="""device dispatch_batches even_batches get_tracker init_trackers is_local_main_process
            is_main_process local_process_index log logging_dir non_blocking on_last_process on_local_main_process
            on_local_process on_main_process on_process print project_dir split_batches use_seedable_sampler
            use_stateful_dataloader""",
    )
    contract.assert_classed(
        {
            name
            for kind in (AcceleratedOptimizer, AcceleratedScheduler)
            for name in vars(kind)
            if name[0] != "_"
        },
        works="""add_param_group defaults eval get_last_lr get_lr load_state_dict param_groups print_lr state state_dict
            step step_was_skipped train zero_grad""",
    )


def test_each_overridden_method_takes_accelerates_arguments():
    for name in contract.members(accelerate.Accelerator) & vars(bridge.Accelerator).keys():
        theirs, ours = getattr(accelerate.Accelerator, name), getattr(bridge.Accelerator, name)
        if callable(theirs) and name not in REFUSED_METHODS:
            assert contract.arguments(theirs) <= contract.arguments(ours), name


def test_each_handler_and_plugin_is_classed():
    plugins = {name for name in contract.members(utils) if name.endswith("Plugin")}
    contract.assert_classed(
        contract.subclasses(utils, utils.KwargsHandler) | plugins,
        works="""AutocastKwargs DeepSpeedPlugin DistributedDataParallelKwargs FullyShardedDataParallelPlugin
            GradientAccumulationPlugin InitProcessGroupKwargs ProfileKwargs TorchDynamoPlugin""",
        raises=[*REFUSED_HANDLERS, "MegatronLMPlugin", "TorchTensorParallelPlugin"],
    )


def test_each_field_that_the_bridge_must_read_is_classed():
    """DeepSpeedPlugin puts its fields into a config, of which an unknown key raises."""
    kinds = [
        utils.AutocastKwargs,
        utils.DistributedDataParallelKwargs,
        utils.FullyShardedDataParallelPlugin,
        utils.InitProcessGroupKwargs,
        utils.ProjectConfiguration,
        utils.TorchDynamoPlugin,
        accelerate.ParallelismConfig,
    ]
    contract.assert_classed(
        {field.name for kind in kinds for field in dataclasses.fields(kind) if field.name[0] != "_"},
        works="""activation_checkpointing auto_wrap_policy automatic_checkpoint_naming backend cpu_offload disable
            dp_replicate_size dp_shard_size forward_prefetch iteration logging_dir min_num_params mixed_precision_policy
            project_dir reshard_after_forward save_on_each_node sharding_strategy timeout total_limit tp_size
            transformer_cls_names_to_wrap""",
        raises=[*REFUSED_FIELDS, "cp_size", "sp_size", "tp_handler"],
        warns="broadcast_buffers",
        serves_what_raises="comm_state_option comm_wrapper cp_backend cp_handler sp_backend sp_handler",
        changes_no_result="""backward_prefetch bucket_cap_mb cache_enabled check_reduction cpu_ram_efficient_loading
            device_mesh dim dynamic find_unused_parameters fsdp_version fullgraph gradient_as_bucket_view
            limit_all_gathers mode optim_state_dict_config options param_init_fn state_dict_config state_dict_type
            static_graph sync_module_states use_orig_params use_regional_compilation""",
    )


def test_each_top_level_name_is_classed_and_can_be_imported_from_the_bridge():
    imported = {}
    exec("from lockstep.integrations.accelerate import *", imported)
    names = {name for name in contract.members(accelerate) if callable(getattr(accelerate, name))}
    contract.assert_classed(
        names,
        works="""Accelerator PartialState debug_launcher find_executable_batch_size load_checkpoint_in_model
            notebook_launcher skip_first_batches synchronize_rng_states""",
        settings="""AutocastKwargs DDPCommunicationHookType DataLoaderConfiguration DeepSpeedPlugin
            DistributedDataParallelKwargs DistributedType FullyShardedDataParallelPlugin GradScalerKwargs
            InitProcessGroupKwargs ParallelismConfig ProfileKwargs""",
        for_models_that_are_not_prepared="""cpu_offload cpu_offload_with_hook disk_offload dispatch_model
            infer_auto_device_map init_empty_weights init_on_device load_checkpoint_and_dispatch prepare_pippy""",
        touches_no_state="is_rich_available",
    )
    assert {name for name in names if imported[name] is not getattr(accelerate, name)} == {"Accelerator"}
    assert (bridge.utils, bridge.__version__) == (utils, accelerate.__version__)


def test_what_is_classed_as_raising_does_so_by_name():
    def run():
        for name, arguments in (REFUSED_ARGUMENTS | REFUSED_HANDLERS | REFUSED_FIELDS).items():
            with pytest.raises(lockstep.ConfigError, match=name):
                bridge.Accelerator(**{"strategy": "ddp", "cpu": True} | arguments())
        accelerator = on("ddp")(**handler("DistributedDataParallelKwargs", broadcast_buffers=False)())
        calls = {name: getattr(accelerator, name) for name in REFUSED_METHODS}
        calls["assign"] = functools.partial(accelerator.load_state, "nowhere", assign=True)
        for name, call in calls.items():
            with pytest.raises(lockstep.ConfigError, match=name):
                call()
        with pytest.warns(lockstep.LockstepWarning, match="broadcast_buffers"):
            accelerator.prepare(nn.BatchNorm1d(2))
        model, replaced = prepared(accelerator)
        accelerator.prepare(adam(model.parameters()))
        with pytest.raises(lockstep.ConfigError, match="prepared later"):
            replaced.step()

    lockstep.launch(run, 2)


def the_rest_of_the_accelerator(build, folder):
    """What the other tests' scripts leave out."""
    accelerator, found = build(), {}

    @bridge.find_executable_batch_size(starting_batch_size=2)
    def attempt(batch_size):
        accelerator.clear()
        model, optimizer = accelerator.prepare_model(plain := models.mlp()), adam(plain.parameters())
        optimizer = accelerator.prepare_optimizer(optimizer)
        train(accelerator, model, optimizer)
        if batch_size > 1:
            raise RuntimeError("CUDA out of memory.")
        return model, optimizer

    assert pickle.loads(pickle.dumps(accelerator)).num_processes == 2
    model, optimizer = attempt()
    found["copied"] = pickle.loads(pickle.dumps(optimizer)).state_dict()["state"][0]["exp_avg"]
    scheduler = accelerator.prepare_scheduler(torch.optim.lr_scheduler.StepLR(optimizer.optimizer, 1, 0.5))
    loader = accelerator.prepare_data_loader(DataLoader(range(8)))
    for batch in bridge.skip_first_batches(loader, 1):
        with accelerator.profile(), accelerator.no_sync(model):
            accelerator.backward(loss_of(accelerator, model), create_graph=False)
        train(accelerator, model, optimizer, updates=1)
        scheduler.step()
        if batch == 5:
            accelerator.set_trigger()
        if accelerator.check_trigger():
            break
    assert not accelerator.optimizer_step_was_skipped
    found["rate"] = scheduler.get_last_lr()
    return found | weights_of(accelerator, model)


def test_the_rest_works_as_under_ddp(tmp_path):
    found, expected = (run_all([the_rest_of_the_accelerator], each, tmp_path) for each in (on("fsdp"), real))
    assert_all_same(found, expected)


@every_way("fsdp", among=["ddp", "fsdp"])
def test_the_ranks_along_each_dimension_and_unscaling_under_fp16(backend):
    def run():
        accelerator = on(backend)(mixed_precision="fp16")
        accelerator.unscale_gradients(prepared(accelerator)[1])
        return (
            accelerator.data_parallel_rank,
            accelerator.data_parallel_shard_rank,
            accelerator.tensor_parallel_rank,
        )

    assert lockstep.launch(run, 2) == [(0, 0, 0), (1, 0, 0) if backend == "ddp" else (0, 1, 0)]
