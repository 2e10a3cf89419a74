"""Each of transformers' causal language models gives its plain log-probabilities, on packed rows if it can."""

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lockstep.strategies.training.regrouping import skip_padding
from tests.models.architectures import shrunk
from tests.support.less_work import plain_log_probs
from tests.support.parity import distance, named
from tests.support.ranks import on_ranks


def tiny(family, batch):
    """With its log-probabilities. None for a family that this way of shrinking doesn't fit."""
    try:
        config = transformers.AutoConfig.for_model(family)
        settings = shrunk(config.to_dict(), {})
        # The rows are longer than a window, and the trial's are not.
        changes = {"sliding_window": 9, "initializer_range": 0.15}
        config = type(config)(**settings | {key: changes[key] for key in changes if settings.get(key)})
        with torch.device("meta"):
            if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > 3e6:
                return None
        model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
        return model, plain_log_probs(model, batch)[0].detach()
    except Exception:
        return None


@pytest.mark.full
def test_every_family_gives_its_plain_log_probabilities():
    def run(strategy):
        mask = (torch.arange(40) < torch.tensor([[40], [7], [33], [21]])).long()
        mask[3] = mask[3].flip(0)
        batch = {"input_ids": torch.randint(2, 20, (4, 40)).masked_fill(mask == 0, 1), "attention_mask": mask}
        packs = {}
        for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            if built := tiny(family, batch):
                with named(family):
                    model = strategy.prepare_eval(built[0])
                    packs[family] = skip_padding(strategy.training.live_model(model), bool)
                    assert distance(strategy.log_probs(model, batch), built[1]) < 1e-4
                strategy.release(model)
        return packs

    (packs,) = on_ranks("local", 1, run, seed=0)
    assert len(packs) > 120
    assert sum(packs.values()) > len(packs) / 2
