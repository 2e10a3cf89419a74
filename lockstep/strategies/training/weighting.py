"""The weights of micro-batches that were given none: each counts for what its loss was averaged over.

A loss shows its divisor only after its forward pass, when the window's total is not yet known. So each gradient is
divided by a prediction of that total, from the host's counts. The true one rides on the step's collective, and the
step corrects the gradients. In an ordinary update the prediction is exact, and there is nothing to correct.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import torch

from lockstep.data.context import DataContext, MicroBatchInfo
from lockstep.data.counts import Counts, Estimate
from lockstep.errors import ConfigError
from lockstep.models.divisors import Count, LossTerms
from lockstep.strategies.training.totals import Totals

# The fields of `Counts` that may predict a weight, those that follow more kinds of batch first.
BASES = ("tokens", "labels", "samples")
# For the variance of ratios that are equal but for the rounding of fp32 sums.
RATIO_TOLERANCE = 1e-10
NAME_THE_WEIGHT = (
    "Say what a batch counts for: accumulate(loader, weight=lockstep.count_tokens), or lockstep.count_labels, "
    "lockstep.count_samples or a function of your own."
)


class Weighed(NamedTuple):
    """One loss of a micro-batch."""

    info: MicroBatchInfo
    weight: Count
    # What the weight is divided by, for the factor of its gradient.
    unit: float
    # The divisors that are not its weight. They must be in one proportion to that in all batches.
    others: list[Count]
    # Whether the model has had another loss of this batch.
    is_repeat: bool

    def relative_to(self, other: "Weighed") -> float:
        """The factor of this gradient, over that of the same loss's for another model."""
        if self.weight is other.weight:
            return other.unit / self.unit
        return other.unit / self.unit * float(self.weight) / (float(other.weight) or math.inf)


@dataclasses.dataclass(kw_only=True)
class Prediction:
    """A batch's weight is `ratio` times the field `basis` of its counts."""

    basis: str = "samples"
    ratio: float = 1.0
    # Whether the weights come from a loss's divisor, and whether the prediction has been right so far.
    follows_loss: bool = False
    is_reliable: bool = True


class Weighting:
    """One trained model's."""

    def __init__(self, data: DataContext) -> None:
        self._data, self._mesh = data, data.mesh
        # Checkpoints keep it, since it decides how gradients are rounded.
        self.prediction: Prediction | None = None
        self.reset()

    def reset(self) -> None:
        self._total: Counts | None = None
        self._weights: dict[MicroBatchInfo, Count] = {}
        self._others: dict[MicroBatchInfo, list[Count]] = {}
        # The sum of this rank's shares: as they were used, and as they were predicted.
        self._shares: Count = 0.0
        self._predicted = 0.0
        # In a plain loop, what the shares of all ranks would add up to with full batches.
        self._loop_share = self._loop_unit = 0.0
        self._is_uneven = False
        self._ends_epoch = self._is_complete = self._is_doubtful = self.has_fixed_shares = False
        # The correction that the gradients have had, and whether no loss has been added since.
        self._applied: Count = 1.0
        self._is_corrected = False

    @property
    def has_weighed(self) -> bool:
        return self._total is not None or self._loop_share > 0

    # Backward

    def weigh(self, terms: LossTerms, info: MicroBatchInfo) -> Weighed:
        """Collective for a model's first loss."""
        estimate: Any = info.estimate
        is_found = terms.is_one_mean and (terms.is_marked or not estimate.is_given)
        own = 0.0 if info.is_filler else terms.divisors[0] if is_found else estimate.samples
        # A batch may pass by all that is trained. Its loss then has no graph to show its divisor.
        is_shown = not info.is_filler and bool(terms.divisors or terms.has_others)
        if self.prediction is None:
            counts = estimate.own if is_shown else Counts(0)
            self._fit(
                own if is_shown else 0, counts, estimate.total, is_found, is_found and terms.is_irregular
            )
        if not is_shown and not info.is_filler:
            own = self._predict(estimate.own, estimate)
        unit = self._predict(estimate.total, estimate) * self._rounds(info) or 1.0
        if info.share is None:
            # The rounds of a plain loop's update need one unit, which the first one sets.
            self._loop_unit = self._loop_unit or unit
            self._is_uneven |= unit != self._loop_unit
            unit = self._loop_unit
        self._note_progress(info, estimate)
        others = [own] if info in self._weights else []
        if not (is_found or estimate.is_given or info.is_filler):
            others += _hidden_divisors(terms, estimate)
        self._applied, self._is_corrected = float(self._applied), False
        return Weighed(
            info, self._weights.get(info, own), unit / self._applied, others, info in self._weights
        )

    def _note_progress(self, info: MicroBatchInfo, estimate: Estimate) -> None:
        """Only from what all ranks know, since it decides whether they add up their weights early."""
        assert self.prediction is not None
        if info.share is None:
            self._loop_share += 1 / self._rounds(info)
            self._ends_epoch |= estimate.ends_epoch
            is_full = self._loop_share > 1 - 1e-9
            self._is_complete = is_full or self._ends_epoch
            self._is_doubtful |= self._is_uneven or (self._ends_epoch and not is_full)
        else:
            self._total, self._is_complete = estimate.total, info.is_last
            # The counts of labels leave out only -100.
            unseen = estimate.total.negative - estimate.total.ignored * (self.prediction.basis != "samples")
            self._is_doubtful |= self.prediction.follows_loss and unseen > 0

    def record(self, weighed: Weighed) -> Count:
        """Returns the share that this rank counts the loss with, before any correction."""
        info = weighed.info
        estimate: Any = info.estimate
        assert self.prediction is not None
        self._weights[info] = weighed.weight
        if info.is_filler or not self._mesh.reports_loss:
            return 0.0
        share = weighed.weight / (weighed.unit * self._applied)
        self._shares = self._shares + share
        own = Counts(estimate.samples) if self.prediction.basis == "samples" else estimate.own
        total = self._predict(estimate.total, estimate) * self._rounds(info)
        self._predicted += self._predict(own, estimate) / total if total else 0.0
        if weighed.others:
            self._others.setdefault(info, []).extend(weighed.others)
        return share

    def _rounds(self, info: MicroBatchInfo) -> float:
        """How many times an estimate's total goes into an update."""
        return self._data.window_size() / self._data.size if info.share is None else 1

    def _predict(self, counts: Counts, estimate: Estimate) -> float:
        assert self.prediction is not None
        basis = self.prediction.basis if getattr(estimate.total, self.prediction.basis) else "samples"
        return getattr(counts, basis) * self.prediction.ratio

    def _fit(self, weight: Count, own: Counts, total: Counts, is_found: bool, is_irregular: bool) -> None:
        """From the first batches, so that even the first gradients have their usual size, as fp16 needs."""
        rows = self._mesh.gradient.comm.roll_call("backward", [float(weight), is_found, is_irregular, *own])
        weights, found, irregular, *columns = zip(*rows, strict=True)
        counts = dict(zip(Counts._fields, columns, strict=True))
        self.prediction = Prediction(follows_loss=any(found), is_reliable=not any(irregular))
        self._is_doubtful |= any(found)
        exact = [basis for basis in BASES if counts[basis] == weights and getattr(total, basis)]
        if exact and any(found):
            self.prediction.basis = exact[0]
        elif sum(weights) and sum(counts["samples"]):
            self.prediction.ratio = sum(weights) / sum(counts["samples"])

    # Reading gradients before the step

    def own_sums(self) -> list[Count]:
        return [self._shares, self._predicted]

    def pending_correction(self, shares: float, predicted: float) -> float:
        """From the sums of all ranks' `own_sums`. It is 1 before an update's last batch."""
        if self._is_corrected or not self._is_complete:
            return 1.0
        return _unless_rounding(self._correction(shares, predicted) / float(self._applied))

    def early_correction(self) -> Count | None:
        """For gradients that the loop may read without a call. Collective where a prediction may have been wrong."""
        comm, prediction = self._mesh.comm, self.prediction
        if not self._is_complete or prediction is None:
            return None
        if comm.size == 1 and not isinstance(self._shares, torch.Tensor):
            return self.pending_correction(*self.own_sums())
        if prediction.is_reliable and not self._is_doubtful:
            return None
        if comm.size > 1 and comm.bulk_device.type == "cpu":
            rows = comm.roll_call(
                "backward, adding up the weights", [float(each) for each in self.own_sums()]
            )
            return self.pending_correction(*map(sum, zip(*rows, strict=True)))
        sums = torch.zeros(2, dtype=torch.float64, device=comm.device)
        for slot, each in zip(sums, self.own_sums(), strict=True):
            slot.add_(each)
        comm.allreduce_(sums)
        return torch.where(sums[0] > 0, self._target(sums[1]) / sums[0] / self._applied, 1.0).float()

    def note_correction(self, factor: Count) -> None:
        self._applied, self._is_corrected = self._applied * factor, self._is_complete

    def _target(self, predicted: Count) -> Count:
        """What the shares are to add up to. An epoch's last update is whole, however few batches it has."""
        if not self._ends_epoch:
            return predicted
        return predicted.clamp(min=1) if torch.is_tensor(predicted) else max(predicted, 1.0)

    def _correction(self, shares: float, predicted: float) -> float:
        return _unless_rounding(self._target(predicted) / shares) if shares else 1.0

    # Step

    def add_terms(self, totals: Totals) -> None:
        totals.flags.has_fixed_shares = self.has_fixed_shares
        if self.prediction is None:
            return
        totals.shares, totals.predicted_shares = self.own_sums()
        totals.compared_batches = totals.ratios = totals.squared_ratios = 0
        for info, others in self._others.items():
            other, weight = sum(others) / len(others), self._weights[info]
            ratio = other / (weight + 1e-30)
            totals.compared_batches = totals.compared_batches + ((other > 0) | (weight > 0))
            totals.ratios, totals.squared_ratios = totals.ratios + ratio, totals.squared_ratios + ratio**2

    def conclude(self, totals: Totals) -> tuple[float, float]:
        """The factors that the update's loss and gradients still need, from the sums over all ranks."""
        if totals.ratios**2 < totals.squared_ratios * totals.compared_batches * (1 - RATIO_TOLERANCE):
            raise ConfigError(
                "This update's losses hold a mean over labels beside other terms, or inside compiled code, and its "
                "batches have different numbers of labels. No one weight is right for all terms, so nothing was "
                f"updated. {NAME_THE_WEIGHT}"
            )
        correction = self._correction(totals.shares, totals.predicted_shares)
        if correction != 1 and totals.flags.has_fixed_shares:
            raise ConfigError(
                "Some of this update's losses were given a share, and the others have weights that only the step "
                f"knows, so nothing was updated. {NAME_THE_WEIGHT}"
            )
        if (
            totals.shares
            and not self._is_uneven
            and _unless_rounding(totals.predicted_shares / totals.shares) != 1
        ):
            self._learn(totals)
        return correction, 1.0 if self._is_corrected else correction / float(self._applied)

    def _learn(self, totals: Totals) -> None:
        prediction, total = self.prediction, self._total
        if prediction is None:
            return
        prediction.follows_loss = True
        if exact := [basis for basis in BASES if total and getattr(total, basis) == totals.weight]:
            prediction.basis, prediction.ratio = exact[0], 1.0
        elif totals.predicted_shares:
            prediction.ratio *= totals.shares / totals.predicted_shares
            prediction.is_reliable = False


def _unless_rounding(factor: float) -> float:
    return 1.0 if math.isclose(factor, 1.0, rel_tol=1e-12) else factor


def _hidden_divisors(terms: LossTerms, estimate: Estimate) -> list[Count]:
    """Those of a loss that is weighed by its samples."""
    if terms.single_labels == len(terms.divisors) == estimate.samples:
        # One term for each sample.
        return []
    if terms.is_opaque:
        # Compiled code is taken to average over the labels.
        return [*terms.divisors, estimate.own.labels or estimate.own.ignored]
    return terms.divisors
