"""WebDataset's pipelines, whose shuffles draw from the clock and whose loader is no `DataLoader`."""

import copy
import sys
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lockstep.data.workers import starting_workers
from lockstep.rng import derive_seed


def is_pipeline(candidate: object) -> bool:
    module = sys.modules.get("webdataset")
    return module is not None and isinstance(candidate, module.DataPipeline)


def inner_loader(candidate: Any) -> DataLoader | None:
    """The one at the start of a `WebLoader`."""
    first = candidate.pipeline[0] if is_pipeline(candidate) and candidate.pipeline else None
    return first if isinstance(first, DataLoader) else None


def as_data_loader(web_loader: Any) -> DataLoader:
    return DataLoader(web_loader, batch_size=None, collate_fn=lambda batch: batch)


class SeededPipeline(IterableDataset):
    """A pipeline whose order depends on `set_seed` alone. The user's own object is left as it is."""

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline
        self.seed, self.epoch = 0, 0

    def set_seed(self, seed: int, epoch: int) -> None:
        self.seed, self.epoch = seed, epoch

    def __len__(self) -> int:
        return len(self.pipeline)

    def __iter__(self) -> Any:
        worker = get_worker_info()
        return iter(self._seeded(self.pipeline, self.seed, worker.id if worker else None))

    def _seeded(self, stage: Any, seed: int, worker: int | None, may_differ: bool = False) -> Any:
        import webdataset

        if is_pipeline(stage):
            stage, inner = copy.copy(stage), []
            for place, each in enumerate(stage.pipeline):
                inner.append(self._seeded(each, derive_seed(seed, place), worker, may_differ))
                # Before the shards are split, all ranks and workers must shuffle them alike.
                may_differ |= each in (webdataset.split_by_node, webdataset.split_by_worker)
                may_differ |= isinstance(each, DataLoader | webdataset.ResampledShards)
            stage.pipeline = inner
        elif isinstance(stage, DataLoader) and is_pipeline(stage.dataset):
            return self._with_seeded_workers(stage, seed)
        elif isinstance(stage, webdataset.ResampledShards) and not stage.deterministic:
            stage = copy.copy(stage)
            stage.deterministic, stage.seed, stage.epoch = True, derive_seed(seed, worker), self.epoch - 1
            stage.worker_seed = int
        elif isinstance(stage, webdataset.ResampledShards | webdataset.detshuffle):
            # Each counts its own passes, which a new process has not made.
            stage = copy.copy(stage)
            stage.epoch += self.epoch
        elif _is_unseeded_shuffle(stage):
            stage = copy.copy(stage)
            stage.kw = stage.kw | {"seed": derive_seed(seed, worker) if may_differ else self.epoch}
        return stage

    def _with_seeded_workers(self, loader: DataLoader, seed: int) -> Any:
        dataset, loader = SeededPipeline(loader.dataset), copy.copy(loader)
        dataset.set_seed(seed, self.epoch)
        # DataLoader refuses to have these two assigned. Workers that persisted would keep the old seed.
        vars(loader).update(dataset=dataset, persistent_workers=False)

        def read() -> Any:
            with starting_workers(loader):
                return iter(loader)

        return read


def _is_unseeded_shuffle(stage: Any) -> bool:
    import webdataset

    is_shuffle = getattr(stage, "f", None) is webdataset.shuffle().f
    return is_shuffle and len(stage.args) < 3 and stage.kw.get("seed") is None and stage.kw.get("rng") is None
