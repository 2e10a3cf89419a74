"""Each private name of a dependency that Lockstep uses. One that moves fails here, by name."""

import functools
import importlib

import pytest
import torch

from lockstep.internals.fsdp import _groups_of
from tests.support import models
from tests.support.ranks import on_ranks

FSDP = "torch.distributed.fsdp._fully_shard"
BY_MODULE = {
    "sys": ["_current_frames"],
    "threading": ["_register_atexit"],
    "torch": [
        "_C._current_graph_task_id",
        "_C._current_autograd_node",
        "_C._autograd._get_current_graph_task_keep_graph",
        "_C._autograd._get_sequence_nr",
        "_C._dynamo.eval_frame.set_eval_frame",
        "_C._has_storage",
        "_C._is_fwd_grad_enabled",
        "_C.DisableTorchFunction",
        "_C.DisableTorchFunctionSubclass",
        "autograd.Variable._execution_engine.queue_callback",
        "_assert_async",
        "_dynamo.lookup_backend",
        "_foreach_lerp_",
        "_foreach_mul_",
        "_foreach_zero_",
        "distributed.distributed_c10d._abort_process_group",
        "distributed.distributed_c10d._process_group_name",
        "distributed.ProcessGroup._get_backend",
    ],
    "torch._subclasses.fake_tensor": [
        "DataDependentOutputException",
        "DynamicOutputShapeException",
        "FakeTensorMode",
    ],
    "torch.distributed._composable_state": ["_module_state_mapping"],
    "torch.nn.utils.parametrize": ["_maybe_set"],
    "transformers.trainer_utils": ["sort_checkpoints"],
    "torch.nn.modules.batchnorm": ["_NormBase"],
    "torch.utils.cpp_extension": ["_get_build_directory"],
    f"{FSDP}._fsdp_collectives": ["foreach_reduce_scatter_copy_in"],
    f"{FSDP}._fsdp_common": [
        f"TrainingState.{name}" for name in ("FORWARD", "PRE_BACKWARD", "POST_BACKWARD")
    ],
    "accelerate.state": [f"{name}State._shared_state" for name in ("Partial", "Accelerator", "Gradient")],
    "lightning.pytorch.plugins": ["Precision._wrap_closure"],
    "transformers.trainer": [
        "Accelerator",
        *(
            f"Trainer._{name}"
            for name in (
                "get_dataloader",
                "has_mixed_mesh_grads",
                "load_best_model",
                "load_from_checkpoint",
                "load_optimizer_and_scheduler",
                "save_checkpoint",
                "move_model_to_device",
                "save",
                "save_optimizer_and_scheduler",
            )
        ),
    ],
    "torch.nn.modules.module": ["_IncompatibleKeys"],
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
        "convert_and_load_state_dict_in_model",
        "PreTrainedModel._keys_to_ignore_on_save",
    ],
    "transformers.masking_utils": [
        "_ignore_bidirectional_mask_sdpa",
        "_ignore_causal_mask_sdpa",
        "_preprocess_mask_arguments",
        "fast_all",
        "find_packed_sequence_indices",
    ],
    "transformers": ["AttentionInterface._global_mapping"],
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


def test_names_on_torchs_objects():
    layer = torch.nn.Linear(1, 1)
    module_names = "_parameters _buffers _non_persistent_buffers_set _apply _call_impl _forward_pre_hooks"
    module_names += " _compiled_call_impl"
    assert missing(layer, module_names.split()) == []
    tensor_names = [
        "_version",
        "_backward_hooks",
        "_is_view",
        "_base",
        "grad_fn._sequence_nr",
        "grad_fn._set_sequence_nr",
        "_make_wrapper_subclass",
    ]
    assert missing(layer.weight * 2, tensor_names) == []
    saved = [f"_saved_{name}" for name in ("ignore_index", "reduction", "target", "total_weight", "weight")]
    loss = torch.nn.functional.cross_entropy(layer.weight, torch.tensor([0]))
    assert missing(loss.grad_fn, [*saved, "_input_metadata"]) == []
    assert missing(torch.ops.aten, ["_unsafe_view", "add_.Tensor._schema", "add_.Tensor.is_view"]) == []
    assert missing(layer.weight._typed_storage(), ["_untyped_storage"]) == []
    optimizer = torch.optim.SGD(layer.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    assert optimizer._opt_called


@pytest.mark.skipif(not torch.distributed.is_nccl_available(), reason="This PyTorch has no NCCL.")
def test_names_on_nccl_groups():
    assert missing(torch.distributed.ProcessGroupNCCL, ["_group_start", "_group_end"]) == []


def test_deepspeed_asks_its_table_of_ops_before_it_compiles_an_all_reduce():
    from deepspeed.comm.torch import build_shm_op

    assert "__compatible_ops__" in build_shm_op.__code__.co_names


def test_transformers_reads_a_replaced_loss():
    model = models.tiny_llama()
    model._loss_function = print
    assert model.loss_function is print


def of_ddp(engine):
    return missing(engine.reducer, ["_push_all_rebuilt_params", "_rebuild_buckets", "prepare_for_backward"])


def of_fsdp(engine):
    state = engine._get_fsdp_state()
    group = _groups_of(state)[0]
    on_state = """_lazy_init _root_post_backward_final_callback _device_handle _state_ctx.all_states
        _pre_forward_hook_handle _post_forward_hook_handle _comm_ctx.all_gather_state _comm_ctx.all_gather_stream
        _comm_ctx.all_gather_copy_in_stream"""
    on_group = """unshard wait_for_unshard _to_sharded is_unsharded post_backward use_training_state modules
        reshard_after_backward _training_state _all_gather_process_group _module_to_pre_save_state_dict_hook_handle
        _module_to_pre_load_state_dict_hook_handle _all_gather_comm _reduce_scatter_comm"""
    on_parameter = """sharded_param._local_tensor _sharded_param_data _unsharded_param unsharded_accumulated_grad
        to_accumulated_grad_if_needed init_all_gather_outputs init_unsharded_param free_unsharded_param
        offload_to_cpu to_sharded_dtensor accumulate_unsharded_grad_if_needed _post_load_hook_handle"""
    pairs = [(state, on_state), (group, on_group), (group.fsdp_params[0], on_parameter)]
    return [name for owner, names in pairs for name in missing(owner, names.split())]


def of_flat_zero(engine):
    names = """_grad_acc_hooks set_gradient_accumulation_boundary real_dp_process_group bit16_groups_flat
        parallel_partitioned_bit16_groups single_partition_of_fp32_groups _fill_param_grad_accum_attribute
        setup_buckets reduce_independent_p_g_buckets_and_remove_grads independent_gradient_partition_epilogue
        _get_compact_grad_partition_buffer averaged_gradients ready_for_gradients ipg_buckets
        extra_large_param_to_reduce reduction_stream"""
    # Lockstep sets this one on the object, so the class must have it.
    return missing(engine.optimizer, names.split()) + missing(
        type(engine.optimizer), ["_use_compact_grad_partition_buffer"]
    )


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
