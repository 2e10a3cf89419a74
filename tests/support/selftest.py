"""Reading the report of `lockstep selftest`."""

from tests.support.ranks import DISTRIBUTED

FEATURES = ["fused loss", "packing", "max_tokens", "max_tokens, fused loss", "selective checkpointing"]


def assert_all_passed(report, ranks):
    rows = report["results"]
    assert [row for row in rows if row["verdict"] != "passed"] == []
    backends = ["local"] * (ranks == 1) + DISTRIBUTED
    trained = [(row["backend"], row["precision"]) for row in rows if row["check"] == "training"]
    # Only some devices have fp8.
    rows = [row for row in rows if row["precision"] != "fp8"]
    trained = [each for each in trained if each != ("fsdp", "fp8")]
    assert trained == [(backend, precision) for backend in backends for precision in ("fp32", "bf16")]
    splits = ["tensor parallelism", "pipeline parallelism", "HSDP"] * (ranks % 2 == 0)
    features = [*FEATURES, *splits, "overlapped buckets", "offloaded", "offloaded"]
    features += [*["compile"] * (report["speeds"]["device"] != "CPU"), "background save", "resume"]
    assert [row["check"] for row in rows[len(trained) :]] == features
    assert all(row["difference"] > 1e-5 for row in rows if row["precision"] == "bf16")
    assert (report["passed"], report["ranks"]) == (True, ranks)
    assert report["speeds"]["matrix_flops"] > 0
    assert bool(report["speeds"]["all_reduce_bandwidth"]) == (ranks > 1)
