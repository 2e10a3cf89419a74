"""`iter_full_weights` sends each weight once, a block at a time and a block ahead."""

import pytest
import torch

import lockstep
from tests.support import models
from tests.support.model_parallel import family, sizes
from tests.support.ranks import on_ranks
from tests.support.traffic import Traffic


@pytest.mark.default_cases("fsdp-data", "zero2-data")
@pytest.mark.parametrize("kind", ["data", "tensor", "expert", "pipeline"])
@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero2", "zero3"])
def test_each_block_is_sent_once_in_the_type_asked_for_while_the_one_before_is_read(backend, kind, tmp_path):
    from safetensors.torch import load_file

    plain = family("mixtral", num_hidden_layers=4, vocab_size=24).bfloat16()
    plain.save_pretrained(tmp_path)
    expected = load_file(tmp_path / "model.safetensors")

    def run(strategy):
        model, _ = strategy.prepare(plain.float(), models.sgd)
        weights, found, sent = strategy.iter_full_weights(model, dtype="bfloat16"), {}, {}
        with Traffic() as traffic:
            for name, tensor in weights:
                found[name], sent[name] = tensor, sum(size for _, size in traffic.calls)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        return sent, [name for name, _ in traffic.calls]

    (sent, calls), *_ = on_ranks(backend, 4, run, **sizes(kind))
    total = sum(tensor.nbytes for tensor in expected.values())
    assert max(sent.values()) <= total
    if kind == "data" and backend != "ddp":
        assert max(sent.values()) == total
        first = next(name for name in sent if ".layers.0." in name)
        assert sent[first] > sum(
            t.nbytes for name, t in expected.items() if ".layers.0." in name or ".layers.1." in name
        )
    if kind == "data" and backend in ("fsdp", "zero3"):
        # The blocks, the embedding, the last norm and the output layer.
        assert calls == ["allgather_base"] * 7


def test_a_rank_that_stops_early_is_found_out():
    def run(strategy):
        weights = strategy.iter_full_weights(strategy.prepare_eval(models.tiny_llama()))
        next(weights)
        # Stopping together is allowed.
        strategy.barrier()
        with pytest.raises(lockstep.RankMismatchError, match="iter_full_weights"):
            strategy.barrier() if strategy.rank() else list(weights)

    on_ranks("fsdp", 2, run)
