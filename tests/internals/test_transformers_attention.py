"""Each of these fails by name when transformers moves something that sequence parallelism leans on."""

import dataclasses
import inspect

import pytest
import torch
from transformers import masking_utils
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from lockstep.internals import transformers_attention as internals
from tests.support import sequence as jobs


def test_packed_positions_are_remapped_by_the_known_function_or_not_at_all():
    used = {
        name
        for name in inspect.unwrap(masking_utils.create_causal_mask).__code__.co_names
        if "packed" in name
    }
    assert used <= {"packed_sequence_mask_function", "remap_positions_for_packed_sequence"}
    assert "packed_sequence_mask_function" in used


@pytest.mark.parametrize("kind", ["causal", "sliding_window_causal", "chunked_causal"])
def test_mask_builders_call_their_positions_position_ids(kind):
    assert "position_ids" in inspect.signature(getattr(masking_utils, f"create_{kind}_mask")).parameters


@pytest.mark.parametrize("positions", [None, torch.tensor([[0, 1, 0]])])
def test_a_mask_builder_tells_whether_it_was_given_positions(positions):
    notes, before = [], masking_utils._preprocess_mask_arguments
    with internals.observing_mask_builders(notes.append):
        masking_utils.create_causal_mask(
            jobs.llama().config, torch.zeros(1, 3, 4), None, None, position_ids=positions
        )
    assert notes == [positions is not None]
    assert masking_utils._preprocess_mask_arguments is before


def test_attn_implementation_internal_holds_the_attention_s_name():
    config = jobs.llama().config
    with internals.redirected(config):
        assert config._attn_implementation == "lockstep_sdpa"
    assert config._attn_implementation == "sdpa"


def test_layers_use_all_attention_functions_and_eager_attention_forward():
    model = jobs.llama()
    layers = internals.attention_layers(model)
    assert layers == [layer.self_attn for layer in model.model.layers]
    assert internals.attention_function(layers[0], "eager").__name__ == "eager_attention_forward"


def test_a_replaced_loss_is_kept_in_loss_function():
    model = jobs.llama()
    assert internals.is_stock(model)
    model.loss_function = print
    assert not internals.is_stock(model)


@pytest.mark.parametrize("output", [BaseModelOutputWithPast, CausalLMOutputWithPast])
def test_outputs_have_a_field_for_the_cache(output):
    assert internals.cache_name(output) in [field.name for field in dataclasses.fields(output)]
