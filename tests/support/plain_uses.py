"""Scripts for `tests.support.scripts.Loop` that treat a prepared model and its optimizer as plain ones."""

import copy
import io
import pickle

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from tests.support import models


def adamw(model, **settings):
    """The large eps keeps rounding in tiny gradients from showing in the weights."""
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, **settings)


def adafactor(model):
    """It needs full tensors, so each has an owner."""
    return torch.optim.Adafactor(model.parameters(), lr=0.01)


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def everything(model, optimizer):
    return model.state_dict(), optimizer.state_dict()


# State


def resuming(make_optimizer, *, loads_first):
    def script(loop):
        model, optimizer = loop.prepare(models.mlp(), make_optimizer)
        loop.train(model, optimizer)
        saved = through_a_file(everything(model, optimizer))
        other = models.mlp(5)
        its = make_optimizer(other)
        if not loads_first:
            loop.prepare(other, its)
            loop.train(other, its, 1)
        other.load_state_dict(saved[0])
        its.load_state_dict(copy.deepcopy(saved[1]))
        if loads_first:
            loop.prepare(other, its)
        loop.train(other, its)
        return saved, everything(other, its)

    return script


def describing(loop):
    model, optimizer = loop.prepare(models.tiny_lm(), models.adamw)
    loop.use_tokens()
    before = len(optimizer.state)
    loop.train(model, optimizer, 1)
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {
        "before": before,
        "shapes": [(list(p.shape), p.ndim, p.numel(), str(p.dtype), list(p.data.size())) for p in names],
        "zeros": [torch.zeros_like(p) for p in names],
        "groups": [[names[p] for p in group["params"]] for group in optimizer.param_groups],
        "state": {names[p]: dict(state) for p, state in optimizer.state.items()},
        "part": model.blocks[1].state_dict(prefix="block."),
        "is tied": model.state_dict()["head.weight"].shape == model.embed.weight.shape,
    }


def averaging_state_dicts(loop):
    model, optimizer = loop.prepare(models.mlp())
    average = copy.deepcopy(model)
    for _ in range(3):
        loop.train(model, optimizer, 1)
        for mine, theirs in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
            mine.lerp_(theirs, 0.3)
    return average.state_dict(), average(torch.ones(1, 5, device=loop.device))


def averaged_model(loop):
    model, optimizer = loop.prepare(models.mlp())
    average = torch.optim.swa_utils.AveragedModel(
        model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
    )
    for _ in range(3):
        loop.train(model, optimizer, 1)
        average.update_parameters(model)
    return average.state_dict(), pickle.loads(pickle.dumps(model[1])).state_dict()


def assigning_data(loop):
    model, optimizer = loop.prepare(models.mlp())
    loop.train(model, optimizer)
    model.state_dict()["3.weight"].data.fill_(0.1)
    moment = optimizer.state[model[1].up.weight]["momentum_buffer"]
    moment.data = torch.ones_like(moment)
    loop.backward(model)
    for parameter in model.parameters():
        parameter.grad.data = parameter.grad.data * -2
    loop.step(model, optimizer)
    return everything(model, optimizer)


def with_step_hooks(loop):
    def before(*_):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    def after(optimizer, *_):
        seen.append(model[1].up.weight.detach().clone())
        for parameter in optimizer.param_groups[0]["params"][:3]:
            parameter.data.div_(parameter.data.norm())

    seen, (model, optimizer) = [], loop.prepare(models.mlp())
    optimizer.register_step_pre_hook(before)
    optimizer.register_step_post_hook(after)
    loop.train(model, optimizer)
    return seen, model.state_dict()


def calling_with_other_weights(loop):
    model, optimizer = loop.prepare(models.mlp())
    x, teacher = torch.ones(2, 5, device=loop.device), models.mlp(1).to(loop.device)
    output = torch.func.functional_call(model, dict(teacher.named_parameters()), x).detach()
    halved = {name: parameter / 2 for name, parameter in model.named_parameters()}
    loop.backward_from(torch.func.functional_call(model, halved, x).square().mean())
    loop.step(model, optimizer)
    loop.train(model, optimizer)
    return output, model.state_dict()


def resetting_state(make_optimizer):
    def script(loop):
        model, optimizer = loop.prepare(models.mlp(), make_optimizer)
        loop.train(model, optimizer)
        optimizer.state.pop(model[1].up.weight)
        optimizer.state[model[3].weight] = {}
        state = optimizer.state[model[2].up.bias]
        key = "exp_avg_sq" if "exp_avg" in state else "variance"
        state[key].mul_(4)
        state[key][3:] += state[key].mean()
        optimizer.state[model[0].bias][key] = torch.ones_like(model[0].bias)
        optimizer.state[model[0].bias]["step"].zero_()
        loop.train(model, optimizer)
        halfway = copy.deepcopy(everything(model, optimizer))
        optimizer.state.clear()
        loop.train(model, optimizer)
        return halfway, everything(model, optimizer)

    return script


STATE = {
    "resume after prepare": resuming(adamw, loads_first=False),
    "resume before prepare": resuming(adamw, loads_first=True),
    "resume owned state": resuming(adafactor, loads_first=False),
    "resume owned state before prepare": resuming(adafactor, loads_first=True),
    "describing": describing,
    "assigning data": assigning_data,
    "step hooks": with_step_hooks,
    "functional_call": calling_with_other_weights,
    "averaging state dicts": averaging_state_dicts,
    "AveragedModel and pickle": averaged_model,
    "resetting state": resetting_state(adamw),
    "resetting owned state": resetting_state(adafactor),
}


# Changes in mid-run


def with_frozen_backbone():
    model = models.mlp()
    model[:2].requires_grad_(False)
    return model


def changing(change, build=models.mlp, make_optimizer=adamw):
    def script(loop):
        model, optimizer = loop.prepare(build(), make_optimizer)
        loop.train(model, optimizer)
        change(model, optimizer)
        with torch.no_grad():
            output = model(torch.ones(1, 5, device=loop.device))
        loop.train(model, optimizer, 3)
        return output, everything(model, optimizer), [p.requires_grad for p in model.parameters()]

    return script


def unfreeze(model, optimizer):
    model.requires_grad_(True)


def add_a_group(model, optimizer):
    model.requires_grad_(True)
    optimizer.add_param_group({"params": model[:2].parameters(), "lr": 0.003})


def head_only(model):
    return adamw(model[2:])


def prune_some(model, optimizer):
    prune.l1_unstructured(model[1].up, "weight", 0.4)
    prune.global_unstructured(
        [(model[0], "weight"), (model[2].down, "weight")], prune.L1Unstructured, amount=9
    )


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight

    def right_inverse(self, weight):
        return weight / 2


def parametrize_some(model, optimizer):
    parametrize.register_parametrization(model[1].up, "weight", Doubled())
    parametrizations.weight_norm(model[2].down)
    optimizer.add_param_group({"params": model[2].down.parametrizations.parameters()})


def replace_the_head(model, optimizer):
    with models.seeded(3):
        model[3] = nn.Linear(7, 3).to(model[0].weight.device)
    optimizer.add_param_group({"params": model[3].parameters()})


def pruning_for_good(loop):
    model, optimizer = loop.prepare(models.mlp(), adamw)
    for _ in range(2):
        prune.l1_unstructured(model[1].up, "weight", 0.3)
        loop.train(model, optimizer)
    prune.remove(model[1].up, "weight")
    loop.train(model, optimizer)
    return everything(model, optimizer)


def following_the_policy(loop):
    model, optimizer = loop.prepare(models.mlp())
    reference = loop.prepare_eval(models.mlp(1))
    for _ in range(2):
        loop.train(model, optimizer, 1)
        for target, source in zip(reference.parameters(), model.parameters(), strict=True):
            target.data.mul_(0.6).add_(source.data, alpha=0.4)
    return reference.state_dict(), reference(torch.ones(1, 5, device=loop.device))


def swapping_in_an_average(loop):
    model, optimizer = loop.prepare(models.mlp())
    average = [p.detach().clone() for p in model.parameters()]
    loop.train(model, optimizer)
    backup = [p.data for p in model.parameters()]
    for parameter, values in zip(model.parameters(), average, strict=True):
        parameter.data = values
    with torch.no_grad():
        output = model(torch.ones(1, 5, device=loop.device))
    for parameter, values in zip(model.parameters(), backup, strict=True):
        parameter.data = values
    loop.train(model, optimizer)
    return output, model.state_dict()


def sharing_with_a_plain_model(loop):
    model, optimizer = loop.prepare(models.mlp())
    loop.train(model, optimizer)
    other = models.mlp(1).to(loop.device)
    other[0].weight.data = model[0].weight.data
    other[3].weight = nn.Parameter(model[3].weight)
    if loop.strategy and loop.strategy.size() > 1:
        torch.distributed.all_reduce(model[3].bias.data)
        model[3].bias.data /= loop.strategy.size()
    return other.state_dict(), model.state_dict()


def keeping_an_alias(loop):
    model, optimizer = loop.prepare(models.mlp())
    alias, row = model[1].up.weight.data, model[2].up.weight[3].detach()
    loop.train(model, optimizer, 5)
    seen = alias.clone(), row.clone()
    alias.mul_(0.5)
    row.zero_()
    loop.train(model, optimizer)
    return seen, model.state_dict()


def a_new_head_that_is_evaluated_first(loop):
    model = models.mlp()
    model, optimizer = loop.prepare(model, lambda m: adamw(m[3]))
    loop.train(model, optimizer, 1)
    with models.seeded(3), torch.no_grad():
        model[3] = nn.Linear(7, 3).to(loop.device)
        output = model(torch.ones(1, 5, device=loop.device))
    optimizer.add_param_group({"params": model[3].parameters()})
    loop.train(model, optimizer)
    return output, model.state_dict()


def a_penalty_and_a_closure_after_unfreezing(loop):
    def closure():
        penalty = sum(parameter.square().sum() for parameter in model.parameters())
        loop.backward_from(penalty / 10 + model(torch.ones(1, 5, device=loop.device)).sum())

    model, optimizer = loop.prepare(with_frozen_backbone())
    loop.train(model, optimizer, 1)
    model.requires_grad_(True)
    loop.strategy.step(optimizer, closure) if loop.strategy else optimizer.step(closure)
    return model.state_dict()


def loading_owned_state_before_unfreezing(loop):
    model, optimizer = loop.prepare(models.mlp(), adafactor)
    loop.train(model, optimizer)
    saved = through_a_file(everything(model, optimizer))
    model, optimizer = loop.prepare(with_frozen_backbone(), adafactor)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    loaded = copy.deepcopy(optimizer.state_dict())
    loop.train(model.requires_grad_(True), optimizer)
    return loaded, everything(model, optimizer)


def cutting_units_with_their_moments(loop):
    model, optimizer = loop.prepare(models.mlp(), adamw)
    loop.train(model, optimizer)
    kept = torch.arange(6, device=loop.device)
    for weight, dim in [(model[1].up.weight, 0), (model[1].up.bias, 0), (model[1].down.weight, 1)]:
        for key in ("exp_avg", "exp_avg_sq"):
            optimizer.state[weight][key] = optimizer.state[weight][key].index_select(dim, kept)
        weight.data = weight.data.index_select(dim, kept)
    with torch.no_grad():
        output = model(torch.ones(1, 5, device=loop.device))
    loop.train(model, optimizer)
    return output, everything(model, optimizer)


CHANGES = {
    "a new head that is evaluated first": a_new_head_that_is_evaluated_first,
    "a penalty and a closure": a_penalty_and_a_closure_after_unfreezing,
    "owned state before unfreezing": loading_owned_state_before_unfreezing,
    "cut units": cutting_units_with_their_moments,
    "unfreeze": changing(unfreeze, with_frozen_backbone),
    "unfreeze with owned state": changing(unfreeze, with_frozen_backbone, adafactor),
    "add a group": changing(add_a_group, with_frozen_backbone, head_only),
    "add a group that was never frozen": changing(add_a_group, make_optimizer=head_only),
    "prune": changing(prune_some),
    "prune twice, and for good": pruning_for_good,
    "parametrize": changing(parametrize_some),
    "replace the head": changing(replace_the_head),
    "follow the policy": following_the_policy,
    "swap in an average": swapping_in_an_average,
    "share with a plain model": sharing_with_a_plain_model,
    "keep an alias": keeping_an_alias,
}


# Writes in the forward pass


def writing_in_the_pass(write):
    def script(loop):
        model, optimizer = loop.prepare(models.mlp())
        for layer in (model[1].up, model[3]):
            layer.register_forward_pre_hook(lambda layer, _: write(layer) if loop.updates == 5 else None)
        loop.train(model, optimizer, 7)
        return model.state_dict()

    return script


def clamp_without_gradients(layer):
    with torch.no_grad():
        layer.weight.clamp_(-0.1, 0.1)


IN_THE_PASS = {
    "through data": lambda layer: (layer.weight.data.clamp_(-0.1, 0.1), None)[1],
    "to a row's data": lambda layer: (layer.weight[1].data.zero_(), None)[1],
    "by assigning data": lambda layer: setattr(layer.weight, "data", layer.weight.data.clamp(-0.1, 0.1)),
    "without gradients": clamp_without_gradients,
}
WRITING_LAYERS = {name: writing_in_the_pass(write) for name, write in IN_THE_PASS.items()}
