"""`full_state_dict` and `load_full_state_dict` speak the plain model's state dict."""

import pytest
import torch

from lockstep import CheckpointError
from tests.support import models
from tests.support.checkpoints import identical
from tests.support.ranks import on_ranks


@pytest.mark.also_freed
@pytest.mark.parametrize("backend", ["fsdp", pytest.param("zero3", marks=pytest.mark.full)])
def test_the_coordinators_state_dict_reaches_all_ranks_or_changes_nothing(backend):
    ids = torch.arange(6)[None]

    def run(strategy):
        model, _ = strategy.prepare(models.tiny_lm(), models.sgd)
        good = models.tiny_lm(seed=1).state_dict()
        for state, message in [
            (None, "needs a state dict on the coordinator"),
            ({key: value for key, value in good.items() if key != "offset"}, "Missing keys: offset"),
            (good | {"extra": ids}, "Unexpected keys: extra"),
            (good | {"offset": ids}, r"Misshapen keys: offset \(\(1, 6\) given"),
            (good | {"offset": good["offset"].long()}, "kind of number: offset"),
            (good | {"head.weight": good["head.weight"] + 1}, "given different values"),
        ]:
            with pytest.raises(CheckpointError, match=message):
                strategy.load_full_state_dict(model, state)
        unchanged = strategy.full_state_dict(model)
        # An export keeps only one of two tied keys.
        del good["embed.weight"]
        strategy.load_full_state_dict(model, good if strategy.is_coordinator() else None)
        with torch.no_grad():
            return unchanged, model(ids)

    everyone = on_ranks(backend, 3, run)
    assert identical(everyone[0][0], models.tiny_lm().state_dict())
    for _, logits in everyone:
        assert torch.equal(logits, models.tiny_lm(seed=1)(ids))
