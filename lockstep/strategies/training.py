"""The members of a strategy that make up an update."""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep.config import StrategyConfig
from lockstep.data.context import DataContext
from lockstep.data.dealing import Weight
from lockstep.data.windows import Windows, check_batches
from lockstep.errors import ConfigError, LockstepError
from lockstep.strategies.backends.base import BYSTANDER, Role
from lockstep.strategies.collectives import Collectives
from lockstep.strategies.roster import Roster
from lockstep.strategies.update import StepResult, Update

Models = nn.Module | Sequence[nn.Module] | None


class Training(Collectives):
    config: StrategyConfig
    _roster: Roster
    _data: DataContext
    # From `set_batch_size`, the option, or the first prepared loader that fits the global batch.
    _micro_batch_size: int | None

    @property
    def gradient_accumulation_steps(self) -> int:
        """The most micro-batches that one rank gets in an update, also where `global_batch_size` sets it."""
        return math.ceil(self._window_size() / self._data.size)

    def accumulate(
        self, batches: Iterable[Any], weight: Weight | None = None, *, steps: int | None = None
    ) -> Windows:
        """One pass over `batches`, as one window of micro-batches for each update.

        `weight(batch)` is what the batch's mean loss was taken over: by default its samples.
        """
        check_batches(batches, self._data)
        if weight is not None and not callable(weight):
            raise ConfigError(
                f"accumulate's second argument is a function of a batch, not {weight!r}. Call it as "
                "accumulate(loader, weight=lockstep.count_tokens), or accumulate(loader, steps=4)."
            )
        own_size = getattr(batches, "batch_size", None)
        if own_size and own_size != self._micro_batch_size == self.config.micro_batch_size is not None:
            raise ConfigError(
                f"micro_batch_size is {self.config.micro_batch_size}, but this loader's batch_size is "
                f"{own_size}. Make them agree, or leave the option out."
            )
        if steps is None:
            size = self._window_size(own_size)
        elif not isinstance(steps, int) or isinstance(steps, bool) or steps < 1:
            raise ConfigError(f"accumulate's steps must be a whole number from 1 up, not {steps!r}.")
        else:
            size = steps * self._data.size
            if self.config.global_batch_size and size != self._window_size(own_size):
                raise ConfigError(
                    f"accumulate(steps={steps}) conflicts with global_batch_size="
                    f"{self.config.global_batch_size}, which sets the size of a window. Leave one of them out."
                )
        windows = Windows(batches, weight=weight, window_size=size, context=self._data)
        self._roster.backend.epoch_length = functools.partial(_length, windows)
        return windows

    @contextlib.contextmanager
    def no_sync(self, model: Models = None) -> Iterator[None]:
        """Put off the gradient traffic of backward passes inside, where the backend can. Results don't change."""
        updates = self._targets(model, "no_sync(model)")
        for update in updates:
            update.sync_blocks += 1
        try:
            yield
        finally:
            for update in updates:
                update.sync_blocks -= 1

    @contextlib.contextmanager
    def prepare_model_update(self, model: Models, should_step: bool) -> Iterator[None]:
        """`no_sync` unless `should_step`, for a framework that wraps only the forward pass in it."""
        for update in self._targets(model, "prepare_model_update(model, should_step)"):
            update.defers_next_sync = not should_step
        with contextlib.nullcontext() if should_step else self.no_sync(model):
            yield

    def backward(
        self,
        loss: torch.Tensor,
        model: Models = None,
        *,
        share: float | None = None,
        retain_graph: bool = False,
    ) -> None:
        """Add the gradient of `loss` times its share to `model`: one, a list, or None for all trained ones.

        In a window, `share` replaces the batch's fraction of the update on all ranks. Outside one it
        replaces `1 / gradient_accumulation_steps`, and ranks are averaged.
        """
        team = self.team
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise ConfigError(
                f"The loss must be a tensor of one element, not {found}. Call backward(loss, model)."
            )
        targets = self._targets(model, "backward(loss, model)")
        if not targets:
            raise ConfigError(
                "backward found no trained model. Call strategy.prepare(model, optimizer) first."
            )
        fraction, ends_window = self._share_of_update(share)
        # Even with no share, a rank must go through the collectives of a sharded backward pass.
        if not loss.requires_grad and (fraction or self._roster.backend.shards_weights):
            raise ConfigError(
                "This loss has no gradient: it was detached, or computed under torch.no_grad()."
            )
        scale = targets[0].loss_scale()
        with team.inside("backward"), contextlib.ExitStack() as passes:
            for prepared in self._roster.models:
                update = next((target for target in targets if target.model is prepared), None)
                if update is None:
                    role, factor = BYSTANDER, 0.0
                else:
                    is_last = ends_window and not update.sync_blocks and not update.defers_next_sync
                    role = Role(is_target=True, is_last=is_last, overlaps=update is targets[0])
                    factor = update.tap_factor * update.loss_scale() / scale if fraction else 0.0
                    update.defers_next_sync = False
                passes.enter_context(prepared.backward_pass(role, factor))
            if loss.requires_grad:
                wide = loss if loss.itemsize >= 4 else loss.float()
                seed = torch.full_like(wide, fraction * targets[0].loss_factor * scale)
                wide.backward(seed, retain_graph=retain_graph)
        for update in targets:
            if model is not None or len(targets) == 1 or any(update.model.engine.taps.reached):
                update.record(loss, fraction)

    def full_gradient(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """A copy of the whole, unscaled gradient so far, or None where plain PyTorch has none. Collective."""
        update, slot = self._roster.locate(parameter)
        return update.full_gradient(slot) if update and slot.is_trained else None

    def step(
        self,
        optimizer: Optimizer,
        closure: Callable[[], Any] | None = None,
        *,
        max_grad_norm: float | None = None,
    ) -> StepResult:
        """Finish reducing the gradients, clip them, and update the weights. Collective.

        A `closure` is called once, first. `max_grad_norm=math.inf` turns off the strategy's default.
        """
        self.team  # noqa: B018  (raises after shutdown)
        update = self._roster.update_of_optimizer(optimizer, "step(optimizer)")
        if closure is not None and (not callable(closure) or isinstance(closure, nn.Module)):
            raise ConfigError(
                f"step's second argument is a closure, not a {type(closure).__name__}. Call it as "
                "step(optimizer, max_grad_norm=1.0)."
            )
        if max_grad_norm is not None and not (_is_number(max_grad_norm) and max_grad_norm > 0):
            raise ConfigError(
                f"max_grad_norm must be above 0, not {max_grad_norm!r}. Use math.inf for no clipping."
            )
        if closure is not None:
            with torch.enable_grad():
                closure()
        for prepared in self._roster.models:
            prepared.require_untouched()
        self._before_step()
        self._data.open_window = None
        return update.step(self.config.max_grad_norm if max_grad_norm is None else float(max_grad_norm))

    def zero_grad(self, optimizer: Optimizer) -> None:
        self._roster.update_of_optimizer(optimizer, "zero_grad(optimizer)").zero_grad()

    def wait_optimizer_synced(self, optimizer: Optimizer) -> None:
        """Finish reducing the gradients now, as before clipping them by hand. Collective."""
        update = self._roster.update_of_optimizer(optimizer, "wait_optimizer_synced(optimizer)")
        with self.team.inside("wait_optimizer_synced"):
            update.model.engine.gradients()

    def prepare_optimizer_update(self, optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
        """For frameworks that wrap their step in a context. `step` needs none."""
        self._roster.update_of_optimizer(optimizer, "prepare_optimizer_update(optimizer)")
        return contextlib.nullcontext()

    def _before_step(self) -> None:
        pass

    def _window_size(self, batch_size: int | None = None) -> int:
        return self.config.micro_batches_per_update(batch_size or self._micro_batch_size, self._data.size)

    def _targets(self, model: Models, right_call: str) -> list[Update]:
        """In the order of their preparation, which is the same on all ranks."""
        if model is None:
            return list(self._roster.updates)
        is_list = isinstance(model, list | tuple)
        named = [self._roster.update_of_model(one, right_call) for one in (model if is_list else [model])]  # type: ignore[union-attr]
        return [update for update in self._roster.updates if update in named]

    def _share_of_update(self, share: Any) -> tuple[float, bool]:
        """This loss's fraction of the update on all ranks, and whether its batch ends the window."""
        if share is not None and not (_is_number(share) and 0 <= share < math.inf):
            raise ConfigError(f"backward's share must be a number from 0 up, not {share!r}.")
        turn, window = self._data.window_turn(), self._data.open_window
        if turn is None and window is not None and len(window) == 1:
            turn = window[0]
        if turn is not None:
            return 0.0 if turn.is_filler else float(
                turn.share or 0.0 if share is None else share
            ), turn.is_last
        if window is not None and share is None:
            raise LockstepError(
                "backward was called in a window but outside `for batch in window`, so it can't tell which "
                "batch's share the loss has. Move it into that loop, or pass share=."
            )
        if self._data.is_filler():
            return 0.0, True
        return 1 / self._window_size() if share is None else float(share) / self._data.size, True


def _length(windows: Windows) -> int | None:
    try:
        return len(windows)
    except TypeError:
        return None


def _is_number(value: object) -> bool:
    is_scalar_tensor = isinstance(value, torch.Tensor) and value.numel() == 1
    return is_scalar_tensor or (isinstance(value, numbers.Real) and not isinstance(value, bool))
