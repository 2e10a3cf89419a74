"""What the parts of a micro-batch cost the trained models, so that regrouping can level the ranks' time."""

from collections.abc import Sequence

from torch import nn

from lockstep.data.regrouping import Costs
from lockstep.strategies.training.model import PreparedModel
from lockstep.transforms.fused_loss import find_heads


def estimate_costs(models: Sequence[PreparedModel], *, fuses_loss: bool) -> Costs:
    """From the number of weights that each part reads. An embedding reads only one row for each position."""
    for_position = for_label = trained = 0
    for model in models:
        heads = find_heads(model.module) if fuses_loss else {}
        in_heads = {module for head in heads for module in head.modules()}
        for info in model.params:
            trained += info.numel * info.is_trained
            for module, _ in info.places:
                if module in in_heads:
                    for_label += info.numel
                elif not isinstance(module, nn.Embedding):
                    for_position += info.numel
    if not for_position:
        return Costs()
    return Costs(label=for_label / for_position, gradients=max(trained / for_position, 1.0))
