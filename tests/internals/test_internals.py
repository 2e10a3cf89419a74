"""Each private name of a dependency that Lockstep uses. One that moves fails here by name, as does one not listed."""

import functools
import importlib
import inspect
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import lockstep
from lockstep.internals import zenflow
from lockstep.internals.fsdp import _groups_of
from lockstep.internals.trl import fused_head_of
from tests.internals.private_names import foreign_names, mentioned_in, private_words
from tests.support import models
from tests.support.ranks import on_ranks
from tests.support.zenflow import Case, Loop, file, strategy_for

PACKAGE = Path(lockstep.__file__).parent
FSDP = "torch.distributed.fsdp._fully_shard"
BY_MODULE = {
    "_codecs": ["encode"],
    "numpy._core.multiarray": ["scalar", "_reconstruct"],
    "sys": ["_current_frames"],
    "threading": ["_register_atexit"],
    "torch": [
        "_C._current_graph_task_id",
        "_C._current_autograd_node",
        "_C._autograd._get_current_graph_task_keep_graph",
        "_C._autograd._get_sequence_nr",
        "_C._dynamo.eval_frame.set_eval_frame",
        "_C._has_storage",
        "_C._disabled_torch_function_impl",
        "_C._is_fwd_grad_enabled",
        "ops.aten._has_compatible_shallow_copy_type",
        "_C._is_torch_function_enabled",
        "_C.TensorBase.data",
        "_dynamo.eval_frame.skip_code",
        "_C.DisableTorchFunction",
        "_C.DisableTorchFunctionSubclass",
        "autograd.Variable._execution_engine.queue_callback",
        "_assert_async",
        "_C._distributed_c10d._dump_fr_trace_json",
        "ops.aten._scaled_dot_product_flash_attention",
        "ops.aten._scaled_dot_product_flash_attention_for_cpu",
        "_dynamo.lookup_backend",
        "_dynamo.eval_frame._stance.stance",
        "_tensor._rebuild_from_type_v2",
        "_utils._rebuild_parameter",
        "_utils._rebuild_tensor_v2",
        "_utils._rebuild_tensor_v3",
        "_utils.is_compiling",
        "serialization._get_layout",
        "_foreach_copy_",
        "_foreach_lerp_",
        "_foreach_mul_",
        "_foreach_zero_",
        "ops._c10d_functional.wait_tensor",
        "distributed.distributed_c10d._abort_process_group",
        "distributed.distributed_c10d._process_group_name",
        "distributed.ProcessGroup._get_backend",
    ],
    "torch.utils.data.dataloader": ["_BaseDataLoaderIter.__next__"],
    "torch.utils._python_dispatch": ["TorchDispatchMode"],
    "deepspeed.runtime.zenflow.zenflow_utils": ["_split_affinity"],
    "torch._subclasses.fake_tensor": [
        "DataDependentOutputException",
        "DynamicOutputShapeException",
        "FakeTensorMode",
    ],
    "torch._inductor.custom_graph_pass": ["CustomGraphPass", "get_hash_for_files"],
    "torch._inductor.config": ["joint_custom_post_pass", "reorder_for_compute_comm_overlap_passes"],
    "torch._inductor.comms": ["raise_comms", "sink_waits"],
    "torchao.float8.float8_scaling_utils": ["hp_tensor_to_float8_dynamic"],
    "torch._library.autograd": ["make_autograd_impl"],
    "torch._ops": ["OpOverload.__call__"],
    "deepspeed.utils.nvtx": ["instrument_w_nvtx"],
    "torch.distributed._composable_state": ["_module_state_mapping"],
    "torch.nn.parallel": ["DistributedDataParallel._set_static_graph"],
    "torch.nn.utils.parametrize": ["_maybe_set"],
    "transformers.trainer_utils": ["sort_checkpoints"],
    "torch.nn.modules.batchnorm": ["_NormBase"],
    "torch.utils.cpp_extension": ["_get_build_directory"],
    f"{FSDP}._fsdp_collectives": ["foreach_reduce_scatter_copy_in"],
    f"{FSDP}._fsdp_common": [
        f"TrainingState.{name}" for name in ("FORWARD", "PRE_BACKWARD", "POST_BACKWARD")
    ],
    "accelerate.state": [f"{name}State._shared_state" for name in ("Partial", "Accelerator", "Gradient")],
    "lightning.pytorch.core.saving": ["pl_load"],
    "lightning.pytorch.loops": ["_TrainingEpochLoop._broadcast_sigterm_tensor"],
    "lightning.pytorch.plugins": ["Precision._wrap_closure"],
    "transformers.trainer": [
        "Accelerator",
        "Trainer._get_dataloader",
        "Trainer._has_mixed_mesh_grads",
        "Trainer._load_best_model",
        "Trainer._load_from_checkpoint",
        "Trainer._load_optimizer_and_scheduler",
        "Trainer._load_scaler",
        "Trainer._maybe_log_save_evaluate",
        "Trainer._move_model_to_device",
        "Trainer._prepare_for_training",
        "Trainer._wrap_model",
        "Trainer._save",
        "Trainer._save_checkpoint",
        "Trainer._save_optimizer_and_scheduler",
    ],
    f"{FSDP}._fsdp_param": ["ShardedState.SHARDED", "ShardedState.UNSHARDED"],
    "accelerate.utils": ["DeepSpeedPlugin.set_deepspeed_weakref"],
    "datasets.iterable_dataset": ["_BaseExamplesIterable", "BufferShuffledExamplesIterable"],
    "torch.storage": ["_load_from_bytes"],
    "deepspeed.accelerator.abstract_accelerator": [
        "DeepSpeedAccelerator._torch_pin_memory",
        "DeepSpeedAccelerator._torch_empty_pinned",
    ],
    "deepspeed.comm.comm": ["cdb"],
    "deepspeed.comm.torch": [
        f"TorchBackend.{name}" for name in ("_reduce_op", "all_gather_into_tensor", "reduce_scatter_tensor")
    ],
    "deepspeed.utils.groups": ["_WORLD_GROUP"],
    "deepspeed.runtime.zero.partition_parameters": ["free_param", "ZeroParamStatus.AVAILABLE"],
    "deepspeed.runtime.zero.stage3": [
        "DeepSpeedZeroOptimizer_Stage3._create_param_groups_fp16_flat_cpu_memory",
        "DeepSpeedZeroOptimizer_Stage3._partition_dtypes",
    ],
    "transformers.core_model_loading": ["revert_weight_conversion"],
    "transformers.modeling_utils": [
        "safe_open",
        "ALL_ATTENTION_FUNCTIONS.get_interface",
        "convert_and_load_state_dict_in_model",
        "PreTrainedModel._no_split_modules",
        "PreTrainedModel._set_gradient_checkpointing",
        "PreTrainedModel._keys_to_ignore_on_save",
    ],
    "transformers.masking_utils": [
        "_ignore_bidirectional_mask_sdpa",
        "_ignore_causal_mask_sdpa",
        "_preprocess_mask_arguments",
        "and_masks",
        "fast_all",
        "packed_sequence_mask_function",
        "find_packed_sequence_indices",
        "ALL_MASK_ATTENTION_FUNCTIONS._local_mapping",
        "sliding_window_overlay",
        "sliding_window_bidirectional_overlay",
    ],
    "transformers": ["AttentionInterface._global_mapping", "AttentionMaskInterface._global_mapping"],
    "transformers.utils.output_capturing": ["_active_collector.get"],
    "transformers.loss.loss_utils": ["LOSS_MAPPING", "ForCausalLMLoss"],
}


def missing(owner, names):
    def has(name):
        try:
            functools.reduce(getattr, name.split("."), owner)
        except AttributeError:
            return False
        return True

    return [f"{type(owner).__name__}.{name}" for name in names if not has(name)]


@pytest.mark.parametrize("module", BY_MODULE)
def test_names_in_modules(module):
    assert missing(importlib.import_module(module), BY_MODULE[module]) == []


def test_the_settings_of_trls_fused_head():
    from trl.trainer.utils import add_fused_lm_head

    model = models.tiny_llama()
    assert fused_head_of(model) is None
    add_fused_lm_head(model, 0.5, True, ("log_probs", "entropy"))
    assert model.forward.__func__.__code__.co_name == "_fused_forward"
    assert fused_head_of(model)[:3] == (0.5, ("log_probs", "entropy"), True)


def test_names_on_torchs_objects():
    layer = torch.nn.Linear(1, 1)
    module_names = (
        "_parameters _modules _buffers _non_persistent_buffers_set _apply _call_impl _forward_pre_hooks"
    )
    module_names += " _compiled_call_impl _save_to_state_dict _state_dict_hooks _state_dict_pre_hooks"
    assert missing(layer, [*module_names.split(), "_load_state_dict_pre_hooks"]) == []
    assert torch.compile(layer, backend="eager")._orig_mod is layer
    assert checkpoint_wrapper(layer)._checkpoint_wrapped_module is layer
    tensor_names = [
        "_version",
        "_backward_hooks",
        "_is_view",
        "_make_subclass",
        "_base",
        "grad_fn._sequence_nr",
        "grad_fn._set_sequence_nr",
        "_make_wrapper_subclass",
    ]
    assert missing(layer.weight * 2, tensor_names) == []
    saved = [
        "_saved_ignore_index",
        "_saved_reduction",
        "_saved_target",
        "_saved_total_weight",
        "_saved_weight",
    ]
    loss = torch.nn.functional.cross_entropy(layer.weight, torch.tensor([0]))
    assert missing(loss.grad_fn, [*saved, "_input_metadata"]) == []
    assert (
        missing(torch.ops.aten, ["_to_copy", "_unsafe_view", "add_.Tensor._schema", "add_.Tensor.is_view"])
        == []
    )
    assert missing(layer.weight._typed_storage(), ["_untyped_storage._cdata"]) == []
    optimizer = torch.optim.SGD(layer.parameters())
    schedulers = torch.optim.lr_scheduler
    assert "_schedulers" in schedulers.ChainedScheduler([schedulers.StepLR(optimizer, 1)]).state_dict()
    optimizer.step()
    assert optimizer._opt_called
    tables = {"_optimizer_state_dict_post_hooks", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"}
    assert tables <= vars(optimizer).keys()


@pytest.mark.skipif(not torch.distributed.is_nccl_available(), reason="This PyTorch has no NCCL.")
def test_names_on_nccl_groups():
    assert missing(torch.distributed.ProcessGroupNCCL, ["_group_start", "_group_end"]) == []
    assert missing(torch, ["_C._distributed_c10d._dump_nccl_trace_json"]) == []


def test_deepspeed_asks_its_table_of_ops_before_it_compiles_an_all_reduce():
    from deepspeed.comm.torch import build_shm_op

    assert "__compatible_ops__" in build_shm_op.__code__.co_names


def test_transformers_reads_a_replaced_loss():
    model = models.tiny_llama()
    model._loss_function = print
    assert model.loss_function is print


def test_transformers_layers_hold_their_checkpoint_function():
    model = models.tiny_llama()
    model._set_gradient_checkpointing(True, print)
    assert vars(model.model.layers[0])["_gradient_checkpointing_func"] is print


def test_names_on_transformers_objects(tmp_path):
    from transformers import TrainingArguments

    assert (
        missing(models.tiny_llama().config, ["_attn_implementation", "_attn_implementation_internal"]) == []
    )
    # The arguments set Accelerate's state up, so they get a process of their own.
    assert lockstep.launch(lambda: missing(TrainingArguments(tmp_path, use_cpu=True), ["_n_gpu"]), 1) == [[]]


def test_names_on_accelerates_objects():
    def run():
        from accelerate import Accelerator, PartialState

        names = """_models _optimizers _schedulers _dataloaders _custom_objects _save_model_state_pre_hook
            _load_model_state_pre_hook state._mixed_precision"""
        return missing(Accelerator(cpu=True), names.split()) + missing(PartialState(), ["_cpu"])

    assert lockstep.launch(run, 1) == [[]]


def test_names_on_lightnings_objects():
    from lightning import fabric, pytorch

    assert missing(fabric.strategies.DDPStrategy(), ["_precision", "_backward_sync_control"]) == []
    assert missing(pytorch.strategies.DDPStrategy(), ["_layer_sync", "_lightning_optimizers"]) == []


def test_names_on_torchmetrics_objects():
    from torchmetrics import MeanMetric

    names = ["_reductions", "_defaults", "_sync_dist", "_computed", "_update_count"]
    assert missing(MeanMetric(), names) == []
    assert MeanMetric()._copy_state_dict().keys() == {"mean_value", "weight"}


def of_ddp(engine):
    return missing(engine.reducer, ["_push_all_rebuilt_params", "_rebuild_buckets", "prepare_for_backward"])


def of_fsdp(engine):
    state = engine._get_fsdp_state()
    # PyTorch 2.11 has the second.
    assert hasattr(state, "_fsdp_param_groups") or hasattr(state, "_fsdp_param_group")
    group = _groups_of(state)[0]
    on_state = """_lazy_init _root_post_backward_final_callback _device_handle _state_ctx.all_states
        _pre_forward_hook_handle _post_forward_hook_handle _comm_ctx.all_gather_state _comm_ctx.all_gather_stream
        _comm_ctx.all_gather_copy_in_stream"""
    on_group = """unshard wait_for_unshard _to_sharded is_unsharded post_backward use_training_state modules
        reshard_after_backward _training_state _all_gather_process_group _module_to_pre_save_state_dict_hook_handle
        _module_to_pre_load_state_dict_hook_handle _all_gather_comm _reduce_scatter_comm
        _partial_reduce_output all_reduce_grads comm_ctx.reduce_scatter_stream"""
    on_parameter = """sharded_param._local_tensor _sharded_param_data _unsharded_param unsharded_accumulated_grad
        to_accumulated_grad_if_needed init_all_gather_outputs init_unsharded_param free_unsharded_param
        offload_to_cpu to_sharded_dtensor accumulate_unsharded_grad_if_needed _post_load_hook_handle
        to_sharded to_unsharded sharded_state"""
    pairs = [(state, on_state), (group, on_group), (group.fsdp_params[0], on_parameter)]
    return [name for owner, names in pairs for name in missing(owner, names.split())]


def of_flat_zero(engine):
    names = """_grad_acc_hooks set_gradient_accumulation_boundary real_dp_process_group bit16_groups_flat
        parallel_partitioned_bit16_groups single_partition_of_fp32_groups"""
    return missing(engine.optimizer, names.split())


def of_zero3(engine):
    names = """_grad_acc_hooks _DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition grad_position
        fp32_partitioned_groups_flat reduce_ready_partitions_and_remove_grads _offload_boundary_param_ids
        independent_gradient_partition_epilogue ipg_buckets fp16_partitioned_groups_flat reduce_and_partition_stream"""
    on_parameter = "ds_id ds_tensor ds_status ds_process_group all_gather_coalesced"
    return missing(engine.optimizer, names.split()) + missing(engine.module.held[0], on_parameter.split())


@pytest.mark.also_freed
@pytest.mark.parametrize(
    ("backend", "find"), [("ddp", of_ddp), ("fsdp", of_fsdp), ("zero2", of_flat_zero), ("zero3", of_zero3)]
)
def test_names_on_engines(backend, find):
    def run(strategy):
        return find(strategy.engine(strategy.prepare(models.mlp(), models.sgd)[0]))

    assert on_ranks(backend, 1, run) == [[]]


def test_names_on_zenflows_engine():
    """Lockstep writes some of these, where a move would raise no error of its own."""
    with strategy_for(file(update_interval="auto", overlap_step=True)) as strategy:
        loop = Loop(strategy, Case({}))
        engine = strategy.engine(loop.model)
        optimizer = engine.optimizer
        names = [*zenflow.OPTIMIZER_COUNTERS, *zenflow.OVERLAP_COUNTERS, *zenflow.AUTO_COUNTERS]
        names += ["select_interval", "clip_grad", "start_optimizer_process"]
        names += ["_offload_accumulated_param_ids", "_offload_unpublished_param_ids"]
        names += ["_offload_partition_only_param_ids", "_get_cpu_offload_accumulator_slice"]
        absent = [name for name in names if not hasattr(optimizer, name)]
        absent += [
            name for name in (*zenflow.ENGINE_COUNTERS, "select_interval") if not hasattr(engine, name)
        ]
        absent += missing(type(optimizer), ["_update_model_bit16_weights", "_wait_for_optimizer_process"])
        loop.run(2)
        absent += [name for name in zenflow.SELECTION if not hasattr(optimizer.bit16_groups[0][0], name)]
    assert not absent


def test_rays_private_train_context_has_not_moved():
    from ray.train.v2._internal.execution.context import TrainContext, TrainRunContext
    from ray.train.v2._internal.execution.storage import StorageContext

    assert {"storage_context", "train_run_context"} <= TrainContext.__dataclass_fields__.keys()
    assert "run_id" in TrainRunContext.__dataclass_fields__
    assert isinstance(StorageContext.experiment_fs_path, property)
    assert "self.storage_filesystem" in inspect.getsource(StorageContext.__init__)


def test_rays_private_token_setup_has_not_moved():
    from ray._private.authentication import authentication_token_setup as tokens

    inspect.signature(tokens.ensure_token_if_auth_enabled).bind()
    assert tokens._get_default_token_path().name == "auth_token"


def test_rays_private_switch_for_loopback_has_not_moved():
    from ray._private import services

    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services.get_node_ip_address)


def test_ray_still_asks_the_metadata_addresses_only_where_its_bootstrap_file_is_missing():
    import ray
    from ray._common.usage import usage_lib

    caller = Path(ray.__file__).parent / "dashboard/modules/usage_stats/usage_stats_head.py"
    assert '"~/ray_bootstrap_config.yaml"' in caller.read_text()
    with_file, without = inspect.getsource(usage_lib.get_cluster_config_to_report).split("FileNotFoundError")
    assert "metadata_requests" in without
    assert "metadata_requests" not in with_file


@pytest.mark.ludwig
def test_ludwigs_private_check_for_nan_weights_has_not_moved():
    from ludwig.trainers.trainer import Trainer

    assert callable(Trainer._has_nan_or_inf_weights)


# That the names above are all


@functools.cache
def used_names():
    sources = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
    return foreign_names(sources)


@functools.cache
def listed_names():
    return mentioned_in(Path(__file__).read_text())


def test_each_private_name_in_the_source_is_listed_here():
    unlisted = {str(path): names - listed_names() for path, names in used_names().items()}
    assert {path: names for path, names in unlisted.items() if names} == {}


def test_private_names_are_used_only_in_internals():
    assert {
        str(path): names for path, names in used_names().items() if names and path.parts[0] != "internals"
    } == {}


def test_each_private_method_that_a_bridge_overrides_is_listed_here():
    for name in ("accelerate", "lightning", "transformers"):
        importlib.import_module(f"lockstep.integrations.{name}")
    modules = [module for name, module in sys.modules.items() if name.startswith("lockstep.")]
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    overridden = {
        name
        for kind in classes
        if kind.__module__.startswith("lockstep.")
        for base in kind.__mro__
        if base.__module__.partition(".")[0] not in ("lockstep", "enum")
        for name in private_words(" ".join(vars(kind).keys() & vars(base).keys()))
        if inspect.isfunction(vars(kind)[name])
    }
    assert "_save_checkpoint" in overridden
    assert overridden - listed_names() == set()
