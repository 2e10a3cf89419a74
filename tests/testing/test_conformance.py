"""Lockstep's strategies and the one in the docs pass the suite, and broken ones don't."""

import re
from unittest import mock

import pytest

import lockstep
from lockstep.config import names
from lockstep.testing import CHECKS, ConformanceError, check_strategy, run_checks
from tests.support import ROOT
from tests.support.ranks import DISTRIBUTED, TIGHT

PAGE = (ROOT / "docs" / "frameworks.md").read_text()
LAYOUTS = [("local", 1), *((backend, size) for backend in DISTRIBUTED for size in (1, 2, 3))]


@pytest.mark.default_cases("local-1", "fsdp-2", "zero2-2")
@pytest.mark.also_freed
@pytest.mark.parametrize(("backend", "size"), LAYOUTS)
def test_locksteps_own_strategies_pass_every_check(backend, size):
    assert check_strategy(backend, size, device="cpu", timeout=300) == list(CHECKS)


@pytest.mark.also_freed
@pytest.mark.full
@pytest.mark.parametrize("backend", TIGHT)
def test_sharded_strategies_that_free_their_weights_pass_every_check(backend):
    assert check_strategy(backend, 2, device="cpu", timeout=300, **TIGHT[backend]) == list(CHECKS)


@pytest.fixture
def page(tmp_path, monkeypatch):
    """The names that the page's third-party strategy defines."""
    monkeypatch.chdir(tmp_path)
    (block,) = [block for block in re.findall(r"```python\n(.*?)```", PAGE, re.S) if "class Hub" in block]
    defined = {}
    with mock.patch.dict(names.registered):
        exec(f"import torch, lockstep\n{block}", defined)
        yield defined


@pytest.mark.default_cases("3")
@pytest.mark.parametrize("size", [1, 3])
def test_the_strategy_in_the_docs_passes_every_check(page, size):
    assert check_strategy("hub", size, path="own.socket", timeout=300) == list(CHECKS)


def test_the_checks_run_on_ranks_that_the_caller_started(page, tmp_path):
    chosen = ["collectives", "checkpoints"]
    everyone = lockstep.launch(lambda: run_checks(page["HubStrategy"], tmp_path, checks=chosen), 2)
    assert everyone == [chosen, chosen]


def test_the_page_lists_every_check():
    assert re.findall(r"^\| `(\w+)` \|", PAGE.partition("## The conformance suite")[2], re.M) == list(CHECKS)


def changed(method, **arguments):
    return lambda self, *args, **kwargs: getattr(lockstep.DistributedStrategy, method)(
        self, *args, **kwargs | arguments
    )


def unloaded_optimizer(self, model, optimizer, loader):
    return lockstep.DistributedStrategy.create_checkpoint_handle(self, model, loader=loader)


FAULTS = {
    "place": {"local_rank": lambda self: 0},
    "collectives": {"allreduce": lambda self, t, op: lockstep.DistributedStrategy.allreduce(self, t)},
    "mismatches": {"barrier": lambda self: None, "broadcast_object": lambda self, value: value},
    "shutdown": {"barrier": lambda self: None},
    "preparation": {"prepare_eval": lambda self, model: model.eval()},
    "updates": {"step": changed("step", max_grad_norm=None)},
    "streams": {"accumulate": changed("accumulate", weight=lockstep.count_samples)},
    "framework_loop": {"backward": changed("backward", share=2)},
    "skipping": {"step": lambda self, _: lockstep.StepResult(loss=0.0, grad_norm=0.0, skipped=False)},
    "master_weights": {"full_state_dict": lambda self, m: {"weight": m.weight.bfloat16()}},
    "evaluation": {"gather_for_metrics": lambda self, x: x},
    "state_dicts": {"load_full_state_dict": lambda self, model, state: None},
    "serialization": {"extract_model_for_serialization": lambda self, model: type(model)()},
    "checkpoints": {"create_checkpoint_handle": unloaded_optimizer},
}


@pytest.mark.parametrize("check", CHECKS)
def test_each_check_catches_a_strategy_that_breaks_its_promise(page, check):
    broken = type("Broken", (page["HubStrategy"],), FAULTS[check])
    with pytest.raises(ConformanceError, match=f"The check '{check}' failed") as caught:
        check_strategy(broken, 2, checks=[check], timeout=300)
    # Told by a comparison, and not by a crash.
    assert re.search(r"failed\. .*(is right|is off by|raised no)", str(caught.value))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"checks": ["update"]}, "Did you mean 'updates'"),
        ({"checks": "updates"}, "takes a list"),
        ({"checks": []}, "takes a list"),
        ({"mixed_precision": "bf16"}, "choose mixed_precision themselves"),
    ],
)
def test_a_wrong_request_is_refused(arguments, message):
    with pytest.raises(lockstep.ConfigError, match=message):
        check_strategy("ddp", **arguments)
