"""Making a trained model's persistent buffers equal on all ranks again, at each step."""

import contextlib
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from lockstep.data.context import DataContext
from lockstep.errors import RankMismatchError, abridge
from lockstep.internals.torch import own_buffers, version
from lockstep.models import buffer_rules
from lockstep.models.buffers import Buffers, Place
from lockstep.models.running_stats import RunningStatistics, keeps_running_statistics
from lockstep.strategies.training.totals import CHECKSUM_PRIME, Totals, are_all_equal
from lockstep.transfers import as_bytes

# Besides the rules that a user can name.
RUNNING, UNKNOWN = "running statistics", "unknown"
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
# Filler must not count in these. Other buffers may be set up by a first pass, which can't be undone.
FROM_BATCHES = (RUNNING, "sum", "mean", "min", "max")


class Entry(NamedTuple):
    name: str
    place: Place
    tensor: torch.Tensor
    # The first rank of the pipeline stage that has it.
    source: int


class BufferSync:
    """With `follows_coordinator`, all ranks just get the coordinator's, as under PyTorch's own DDP."""

    def __init__(self, buffers: Buffers, data: DataContext, *, follows_coordinator: bool) -> None:
        self._buffers, self._data, self._mesh, self._comm = buffers, data, data.mesh, data.comm
        self._follows_coordinator = follows_coordinator or data.size == 1
        self._rules: dict[Place, str] = {}
        self._norms: RunningStatistics | None = None
        self._written_in_passes: set[Place] = set()
        # The buffers whose changes are added up, as they were when the update's first batch began.
        self._starts: dict[Place, torch.Tensor] = {}
        self._find_norms()
        self._note_agreement()

    def set_rule(self, places: Sequence[Place], rule: str) -> None:
        self._rules |= dict.fromkeys(places, rule)
        self._follows_coordinator = self._data.size == 1 or (self._follows_coordinator and not places)
        self._find_norms()

    def _find_norms(self) -> None:
        modules = dict.fromkeys(module for module, _ in self._buffers.places().values())
        layers = [
            module
            for module in modules
            if keeps_running_statistics(module)
            and all(self._rules.get((module, name), UNKNOWN) == UNKNOWN for name in STATISTICS)
        ]
        self._layers = set() if self._follows_coordinator else set(layers)
        if self._layers != set(self._norms.layers if self._norms else ()):
            self.release()
            counts_here = [self._counts_here(self._buffers.source_of(layer)) for layer in layers]
            self._norms = RunningStatistics(layers, self._mesh, counts_here) if self._layers else None

    def release(self) -> None:
        if self._norms:
            self._norms.remove()

    def rule_of(self, place: Place) -> str:
        module, name = place
        if self._follows_coordinator:
            return "coordinator"
        if module in self._layers and name in STATISTICS:
            return RUNNING
        if place not in self._rules:
            self._rules[place] = buffer_rules.known_rule(module, name) or UNKNOWN
        return self._rules[place]

    def _entries(self, *rules: str) -> list[Entry]:
        """Widest first, so that each one's bytes start at a multiple of its own width."""
        entries = {
            id(tensor): Entry(name, (module, own), tensor, self._buffers.source_of(module))
            for name, (module, own) in self._buffers.places().items()
            if (tensor := own_buffers(module)[own]).numel() and self.rule_of((module, own)) in rules
        }
        return sorted(entries.values(), key=lambda entry: -entry.tensor.itemsize)

    def _counts_here(self, source: int) -> bool:
        """On one of the ranks that share each batch."""
        mesh = self._mesh
        stage = source * mesh.pipeline.size // mesh.comm.size
        return not (mesh.sequence.rank or mesh.tensor.rank) and mesh.pipeline.rank == stage

    # During an update

    def before_batch(self) -> None:
        if not self._has_begun and "sum" in self._rules.values():
            self._starts = {entry.place: entry.tensor.detach().clone() for entry in self._entries("sum")}

    @contextlib.contextmanager
    def forward_pass(self, trains: bool) -> Iterator[None]:
        if trains and not self._has_begun and self._data.current_batch()[0] is None:
            self.before_batch()
        self._has_begun |= trains
        self._has_real_batch |= trains and not self._data.is_filler()
        if self._norms:
            self._norms.before_pass(self._data.position())
        watched = [(place, tensor, version(tensor)) for place, tensor in self._unknown() if trains]
        try:
            with self.ignoring_filler():
                yield
        finally:
            self._written_in_passes |= {
                (module, name)
                for (module, name), tensor, then in watched
                if own_buffers(module).get(name) is not tensor or version(tensor) != then
            }

    def _unknown(self) -> list[tuple[Place, torch.Tensor]]:
        return [
            ((module, name), own_buffers(module)[name])
            for module, name in self._agreed_sizes[UNKNOWN]
            if name in own_buffers(module)
        ]

    @contextlib.contextmanager
    def ignoring_filler(self) -> Iterator[None]:
        if not self._data.is_filler():
            yield
            return
        places = [entry.place for entry in self._entries(*FROM_BATCHES)]
        counters = self._norms.counters() if self._norms else []

        def tensors() -> list[torch.Tensor]:
            return [*(own_buffers(module)[name] for module, name in places), *counters]

        before = [tensor.detach().clone() for tensor in tensors()]
        try:
            yield
        finally:
            # A pipeline's stage ends its pass with an exception.
            for tensor, old in zip(tensors(), before, strict=True):
                if tensor.shape == old.shape:
                    tensor.data.copy_(old)

    def forget_passes(self) -> None:
        if self._norms:
            self._norms.forget()

    # The step

    def add_terms(self, totals: Totals) -> None:
        """The truth values may lie on the device, so that asking doesn't wait for it."""
        flags, ran_norms = totals.flags, bool(self._norms and self._norms.segments)
        changes = {
            group: _differ(self._pack(list(members.values())), self._agreed[group])
            for group, members in self._groups().items()
            if not (ran_norms and group == RUNNING)
        }
        flags.changed_unknown_buffers, flags.ran_norm_layers = changes[UNKNOWN], ran_norms
        flags.changed_buffers = changes[UNKNOWN] | changes["ruled"] | changes.get(RUNNING, False)
        if self._norms:
            totals.norm_calls = self._norms.checksum(CHECKSUM_PRIME)
            totals.squared_norm_calls = totals.norm_calls**2

    def require_rules(self, totals: Totals) -> None:
        """Collective."""
        if not totals.flags.changed_unknown_buffers:
            return
        entries = [entry for entry in self._entries(UNKNOWN) if self._counts_here(entry.source)]
        checksums = {entry.name: zlib.crc32(as_bytes(entry.tensor).cpu().numpy().data) for entry in entries}
        counters = [entry.name for entry in entries if self._is_counter(entry)]
        everyone, all_counters = zip(
            *self._comm.exchange("step, comparing buffers", (checksums, counters)), strict=True
        )
        by_batch = [
            {name: checksum for rank in ranks for name, checksum in everyone[rank].items()}
            for ranks in self._mesh.ranks_by_batch()
        ]
        names = dict.fromkeys(name for theirs in by_batch for name in theirs)
        differing = [name for name in names if len({theirs.get(name) for theirs in by_batch}) > 1]
        if odd := list(dict.fromkeys(itertools.chain(differing, *all_counters))):
            raise RankMismatchError(
                f"Each rank has changed buffers by its own batches alone ({abridge(odd)}). Nothing was updated. Say "
                f'how to join them, once after prepare: strategy.merge_buffers(model.get_buffer("{odd[0]}"), "sum"), '
                'or "mean", "min", "max" or "coordinator". A buffer that is registered with persistent=False stays '
                "each rank's own."
            )

    def _is_counter(self, entry: Entry) -> bool:
        """Ranks with batches of one size count alike, and each still lacks the others' part. A flag ends at 1."""
        if entry.place not in self._written_in_passes or entry.tensor.is_complex():
            return False
        rise = entry.tensor.double() - self._agreed_value(entry).double()
        return bool((rise == rise.round().abs()).all() & (rise > 0).any() & (entry.tensor > 1).any())

    def merge(self, totals: Totals) -> None:
        """Collective."""
        flags = totals.flags
        if flags.ran_norm_layers:
            assert self._norms is not None
            self._norms.join(
                are_alike=are_all_equal(totals.norm_calls, totals.squared_norm_calls, self._comm.size)
            )
        if flags.changed_buffers:
            self._apply_rules(() if flags.ran_norm_layers else (RUNNING,))
        if flags.changed_buffers or flags.ran_norm_layers:
            self._note_agreement()
        self._has_begun = self._has_real_batch = False
        self._written_in_passes.clear()

    def follow_coordinator(self) -> None:
        """Whatever their rules. Collective."""
        self._require_one_size()
        self._broadcast(self._entries(RUNNING, UNKNOWN, *buffer_rules.RULES))
        self.forget_passes()
        self._note_agreement()

    def _require_one_size(self) -> None:
        """Buffers that grow on their own can't be shared, and must not be sent as if they could."""
        size = sum(tensor.nbytes for tensor in self._buffers.persistent().values())
        self._comm.roll_call(f"step, with {size} bytes of buffers")

    def _apply_rules(self, also_copied: Sequence[str]) -> None:
        comm = self._comm
        self._require_one_size()
        self._broadcast(self._entries("coordinator", UNKNOWN, *also_copied))
        for rule in ("min", "max"):
            entries = self._entries(rule)
            for entry in entries:
                if self._mesh.pipeline.size > 1 and not self._counts_here(entry.source):
                    entry.tensor.data.copy_(_neutral(entry.tensor, rule))
            buffer_rules.take_extremes([entry.tensor for entry in entries], rule, comm)
        means, sums = self._entries("mean"), self._entries("sum")
        # A rank that had only filler has nothing to add. The first always counts, for a change outside all passes.
        has_news = self._has_real_batch or not self._has_begun or self._data.rank == 0
        counts = [has_news and self._counts_here(entry.source) for entry in means]
        buffer_rules.take_means([entry.tensor for entry in means], counts, comm)
        agreed = [self._agreed_value(entry) for entry in sums]
        starts = [self._starts.get(entry.place, old) for entry, old in zip(sums, agreed, strict=True)]
        counts = [self._counts_here(entry.source) for entry in sums]
        buffer_rules.add_changes([entry.tensor for entry in sums], agreed, starts, counts, comm)
        if not self._follows_coordinator:
            buffer_rules.refresh_quantizers(
                list(dict.fromkeys(e.place[0] for e in self._entries("coordinator")))
            )

    def _broadcast(self, entries: list[Entry]) -> None:
        """One for all, or one for each stretch of a pipeline stage's."""
        for source, stretch in itertools.groupby(entries, lambda entry: entry.source):
            tensors = [entry.tensor for entry in stretch]
            packed = self._pack(tensors)
            assert packed is not None
            self._comm.broadcast_(packed, source)
            for tensor, piece in zip(tensors, packed.split([each.nbytes for each in tensors]), strict=True):
                tensor.data.copy_(piece.view(tensor.dtype).view(tensor.shape))

    def _note_agreement(self) -> None:
        # The values that all ranks last agreed on. A write through `data` leaves no other trace.
        groups = self._groups()
        self._agreed = {group: self._pack(list(members.values())) for group, members in groups.items()}
        self._agreed_sizes = {
            group: {place: tensor.nbytes for place, tensor in members.items()}
            for group, members in groups.items()
        }
        self._starts = {}
        self._has_begun = self._has_real_batch = False

    def agreed_values(self) -> list[torch.Tensor]:
        return [packed for packed in self._agreed.values() if packed is not None]

    def _agreed_value(self, entry: Entry) -> torch.Tensor:
        """Zeros for a buffer that is new, or has another size."""
        for group, sizes in self._agreed_sizes.items():
            if sizes.get(entry.place) == entry.tensor.nbytes and (packed := self._agreed[group]) is not None:
                raw = packed.split(list(sizes.values()))[list(sizes).index(entry.place)]
                return raw.clone().view(entry.tensor.dtype).view(entry.tensor.shape)
        return torch.zeros_like(entry.tensor)

    def _groups(self) -> dict[str, dict[Place, torch.Tensor]]:
        groups: dict[str, dict[Place, torch.Tensor]] = {RUNNING: {}, UNKNOWN: {}, "ruled": {}}
        for module, name in self._buffers.places().values():
            groups.get(self.rule_of((module, name)), groups["ruled"])[module, name] = own_buffers(module)[
                name
            ]
        return groups

    def _pack(self, tensors: list[torch.Tensor]) -> torch.Tensor | None:
        return torch.cat([as_bytes(tensor).to(self._comm.device) for tensor in tensors]) if tensors else None


def _differ(now: torch.Tensor | None, agreed: torch.Tensor | None) -> Any:
    if now is None or agreed is None or len(now) != len(agreed):
        return now is not None
    return (now != agreed).any()


def _neutral(buffer: torch.Tensor, rule: str) -> torch.Tensor:
    """What changes no minimum, or no maximum."""
    if buffer.dtype == torch.bool:
        return torch.full_like(buffer, rule == "min")
    limits = torch.finfo(buffer.dtype) if buffer.is_floating_point() else torch.iinfo(buffer.dtype)
    return torch.full_like(buffer, limits.max if rule == "min" else limits.min)


def places_in(target: object, buffers: Buffers) -> list[Place]:
    """Of a buffer or a module. Within a module, those of its children that have a known rule keep it."""
    places = list(dict.fromkeys(buffers.places().values()))
    if not isinstance(target, nn.Module):
        return [(module, name) for module, name in places if own_buffers(module)[name] is target]
    inner = set(target.modules())
    return [
        (module, name)
        for module, name in places
        if module is target
        or (
            module in inner
            and not keeps_running_statistics(module)
            and not buffer_rules.known_rule(module, name)
        )
    ]
