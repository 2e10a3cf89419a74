"""Checking, within a step's one collective, that all ranks are taking the same step."""

import math
import zlib
from collections.abc import Callable
from typing import Any

import torch

from lockstep.strategies.guards.audit import WriteAudit
from lockstep.strategies.training.drift import StepFacts, require_agreement
from lockstep.strategies.training.model import PreparedModel
from lockstep.strategies.training.totals import CHECKSUM_PRIME, Totals, are_all_equal

# An optimizer, or an alias from before `prepare`, can make replicas drift with no trace. They are compared this often,
# and more often at first.
AUDIT_INTERVAL = 128

Gradients = list[torch.Tensor | None]


class StepAgreement:
    def __init__(self, model: PreparedModel, call: str) -> None:
        self._model, self._engine, self._comm, self._call = model, model.engine, model.mesh.comm, call
        self._steps = self._agreed_passes = 0

    def agree(
        self, models: list[PreparedModel], settings: dict[str, Any], own_totals: Callable[[Gradients], Totals]
    ) -> tuple[Gradients, Totals]:
        """The gradients and their totals. A lost write to any of `models` raises. Collective."""
        self._steps += 1
        gradients = self._engine.gradients()
        audits = [model.guard.audit for model in models]
        for audit in audits:
            audit.collect()
        facts = StepFacts(
            lost_writes=[name for audit in audits for name in audit.lost],
            passes=self._engine.order.take(),
            stage=self._model.mesh.pipeline.rank,
            settings=settings,
            weights={},
            has_late_gradients=self._engine.has_late_gradients(),
        )
        weights = self._weights_to_compare(models)
        totals, checksum = own_totals(gradients), self._checksum(facts, weights)
        totals.checksum, totals.squared_checksum = checksum, checksum**2
        totals = totals.all_reduce(self._comm, self._call)
        if are_all_equal(totals.checksum, totals.squared_checksum, self._comm.size):
            return gradients, totals
        facts.settings = {key: float(v) if torch.is_tensor(v) else v for key, v in facts.settings.items()}
        # A rank may have written to a weight alone, and put the old values back.
        weights |= self._of_all(models, lambda audit: audit.replicas(trained_only=False))
        facts.weights = {name: float(value) for name, value in weights.items()}
        if require_agreement(self._comm, self._call, facts, self._model.guard.audit):
            self._engine.expect_late_gradients()
            gradients = self._engine.gradients()
            totals = own_totals(gradients).all_reduce(self._comm, self._call)
        self._agreed_passes = facts.passes
        return gradients, totals

    def _weights_to_compare(self, models: list[PreparedModel]) -> dict[str, Any]:
        if self._comm.size == 1:
            return {}
        weights = self._of_all(models, lambda audit: audit.written)
        if self._steps.bit_count() == 1 or self._steps % AUDIT_INTERVAL == 0:
            weights |= self._model.guard.audit.replicas(trained_only=True)
        return weights

    def _of_all(
        self, models: list[PreparedModel], fingerprints: Callable[[WriteAudit], dict[str, Any]]
    ) -> dict[str, Any]:
        return {
            name if model is self._model else f"{name} of prepared model {number + 1}": value
            for number, model in enumerate(models)
            for name, value in fingerprints(model.guard.audit).items()
        }

    def _checksum(self, facts: StepFacts, weights: dict[str, Any]) -> Any:
        """Of what must be equal on all ranks, or inf where this one has news. It may lie on the device."""
        # The stages of a pipeline call different blocks, so each rank compares with what its stage last agreed on.
        is_staged = self._model.mesh.pipeline.size > 1
        if (
            facts.lost_writes
            or facts.has_late_gradients
            or (is_staged and facts.passes != self._agreed_passes)
        ):
            return math.inf
        values = [*facts.settings.values(), *weights.values()]
        on_host = [
            is_staged or facts.passes,
            *weights,
            *(value for value in values if not torch.is_tensor(value)),
        ]
        checksum: Any = zlib.crc32(repr(on_host).encode())
        if tensors := [
            v.to(self._comm.device, torch.float32, True).sum() for v in values if torch.is_tensor(v)
        ]:
            checksum += torch.stack(tensors).view(torch.int32).sum()
        return checksum % CHECKSUM_PRIME
