"""An update sends what the bare engine sends, and at most two small collectives more."""

import pytest

from benchmarks import collectives


@pytest.mark.also_freed
@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero1", "zero2", "zero3"])
@pytest.mark.parametrize("ranks", [8, *(pytest.param(ranks, marks=pytest.mark.full) for ranks in (64, 1024))])
def test_an_update_sends_no_more_than_the_bare_engine(backend, ranks, blocks_are_freed):
    ours, bare = collectives.compare(backend, ranks, bare_frees=blocks_are_freed)
    if backend == "zero3":
        # Whole blocks are gathered, and where they fit only once for each update.
        assert 0 < ours["bytes"] <= bare["bytes"]
    else:
        assert ours["bytes"] == bare["bytes"] > 0
        assert ours["large"] <= bare["large"]
    assert ours["small"] <= 2
    assert ours["large"] + ours["small"] <= bare["large"] + bare["small"] + 2


@pytest.mark.parametrize("ranks", [8, pytest.param(64, marks=pytest.mark.full)])
def test_zero2_sends_no_more_than_fsdp_with_the_same_syncs(ranks):
    *zero2, fsdp = collectives.zero2_and_fsdp(ranks)
    # Two reduce-scatters and one all-gather, of 16 square matrices.
    assert zero2 == pytest.approx([3 * 4 * 16 * 1024**2 * (ranks - 1) / ranks] * 2, rel=1e-3)
    assert max(zero2) <= fsdp
