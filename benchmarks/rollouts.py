"""The training half of a GRPO step on ragged rollouts, and the memory of `log_probs`.

The rollouts are functions of Python's standard library: the first line and the docstring are the prompt. Each step
scores them under a reference model, and then makes one update.
"""

import functools
import statistics
import tempfile
from typing import Annotated, Any

import datasets
import torch
import transformers
import trl
import typer

import lockstep
from benchmarks.common.memory import Allocations
from benchmarks.common.options import Rounds, Tiny, Updates, commas
from benchmarks.common.processes import CPU_RANKS, import_libraries, silence_libraries
from benchmarks.common.reports import print_table, ratios, with_range
from benchmarks.common.timing import in_rounds, now
from benchmarks.common.workloads import MAX_GRAD_NORM, function_rows, pad_rows
from benchmarks.less_work import WORKLOADS, Clock, Marks, Ragged, Rows, arguments_for, blank_tokenizer
from lockstep.integrations.transformers import with_lockstep

PARTS = ("grpo", "memory")
BETA = 0.1


def own_rollouts(workload: Ragged, rows: Rows, step: int) -> Rows:
    size = workload.global_batch_size
    return rows[step * size : (step + 1) * size][torch.distributed.get_rank() :: CPU_RANKS]


def own_loop(workload: Ragged, rows: Rows, backend: str) -> Marks:
    def loss(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        log_probs, _ = strategy.log_probs(policy, batch, entropy=True)
        ratio, gap = (log_probs - log_probs.detach()).exp(), batch["reference"] - log_probs
        is_answer = batch["labels"] != -100
        return (
            (BETA * (gap.exp() - gap - 1) - ratio * batch["advantages"][:, None]) * is_answer
        ).sum() / is_answer.sum()

    with lockstep.create_strategy(backend, device="cpu", max_tokens=workload.max_tokens) as strategy:
        policy, optimizer = strategy.prepare(workload.build_model(), workload.build_optimizer)
        reference = strategy.prepare_eval(workload.build_model())
        marks: Marks = [(now(), None)]
        for step in range(len(rows) // workload.global_batch_size):
            own = own_rollouts(workload, rows, step)
            batch = pad_rows(own) | {"advantages": torch.tensor([row["advantage"] for row in own])}
            (batch["reference"],) = strategy.map(lambda batch: strategy.log_probs(reference, batch), [batch])
            for window in strategy.accumulate([batch], lockstep.count_tokens):
                strategy.forward_backward(window, loss)
                result = strategy.step(optimizer, max_grad_norm=MAX_GRAD_NORM)
                strategy.zero_grad(optimizer)
            marks.append((now(), result.loss))
    return marks


def with_trl(workload: Ragged, rows: Rows, backend: str | None = None) -> Marks:
    class GivenRollouts(trl.GRPOTrainer):
        def _generate_and_score_completions(self, _: Any) -> dict[str, Any]:
            """What TRL's own method does once it has the rollouts and their advantages."""
            own, batch = own_rollouts(workload, rows, self.state.global_step), {}
            cuts = [row["labels"].count(-100) for row in own]
            for part, side in [("prompt", "left"), ("completion", "right")]:
                pieces = [
                    torch.tensor(row["input_ids"]).tensor_split([cut])
                    for row, cut in zip(own, cuts, strict=True)
                ]
                ids = [pair[part == "completion"] for pair in pieces]
                pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
                batch |= {f"{part}_ids": pad(ids), f"{part}_mask": pad(list(map(torch.ones_like, ids)))}
            whole = [
                torch.cat([batch[f"prompt_{kind}"], batch[f"completion_{kind}"]], 1)
                for kind in ("ids", "mask")
            ]
            with torch.no_grad():
                batch["ref_per_token_logps"], _, _ = self._get_per_token_logps_and_entropies(
                    self.ref_model, *whole, batch["completion_ids"].shape[1], workload.batch_size
                )
            batch["num_items_in_batch"] = self.accelerator.gather(batch["completion_mask"].sum()).sum()
            return batch | {"advantages": torch.tensor([row["advantage"] for row in own])}

    silence_libraries()
    options = {"type": backend, "max_tokens": workload.max_tokens, "fused_loss": True}
    kind = functools.partial(with_lockstep(GivenRollouts), strategy=options) if backend else GivenRollouts
    with tempfile.TemporaryDirectory() as folder:
        # TRL loads its reference model from where the policy came.
        workload.build_model().save_pretrained(folder)
        settings = {"max_steps": len(rows) // workload.global_batch_size, "num_generations": 2, "beta": BETA}
        clock = Clock()
        trainer = kind(
            folder,
            reward_funcs=lambda completions, **_: [0.0] * len(completions),
            args=arguments_for(trl.GRPOConfig, workload, folder, use_bias_correction_kl=False, **settings),
            train_dataset=datasets.Dataset.from_dict({"prompt": [""] * len(rows)}),
            processing_class=blank_tokenizer(),
        )
        return clock.time(trainer)


CONTENDERS = {
    "TRL": with_trl,
    **{f"TRL under Lockstep, {backend}": functools.partial(with_trl, backend=backend) for backend in ["ddp"]},
    **{
        f"Lockstep's loop, {backend}": functools.partial(own_loop, backend=backend)
        for backend in ("ddp", "fsdp")
    },
}


def grpo(workload: Ragged, rows: Rows, rounds: int) -> None:
    advantages = torch.randn(len(rows), generator=torch.Generator().manual_seed(0)).tolist()
    rows = [row | {"advantage": each} for row, each in zip(rows, advantages, strict=True)]
    rates: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    losses = {}
    for _, name in in_rounds(CONTENDERS, rounds):
        marks = lockstep.launch(CONTENDERS[name], CPU_RANKS, workload, rows)[0]
        # The first step holds each contender's set-up.
        rates[name].append(1 / (marks[-1][0] - marks[1][0]))
        losses[name] = [loss for _, loss in marks[1:]]
    for own in losses.values():
        torch.testing.assert_close(own, losses["TRL"], rtol=1e-4, atol=1e-5)
    print(f"TRL's step takes {1 / statistics.median(rates['TRL']) / (len(marks) - 2):.1f} s")
    table = ([name, with_range(ratios(own, rates["TRL"]))] for name, own in rates.items())
    print_table(["steps/s", "over TRL's"], table)


def activations(workload: Ragged, is_plain: bool, entropy: bool) -> int:
    def backward(ids: torch.Tensor) -> None:
        if is_plain:
            logits = model(ids).logits[:, :-1].flatten(0, 1)
            scores = [torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten(), reduction="none")]
            del logits
        else:
            scores = strategy.log_probs(model, {"input_ids": ids}, entropy=entropy)
        strategy.backward(sum(each.sum() for each in scores), model)

    with lockstep.create_strategy("local", device="cpu") as strategy:
        model, _ = strategy.prepare(workload.build_model(), lambda m: torch.optim.SGD(m.parameters()))
        ids = torch.randint(workload.vocabulary, (1, workload.length))
        # This allocates the gradients.
        backward(ids[:, :8])
        with Allocations() as allocations:
            backward(ids)
    return allocations.peak


def memory(workload: Ragged) -> None:
    cases = [(True, False), (False, False), (False, True)]
    plain, *ours = (lockstep.launch(activations, 1, workload, *each)[0] for each in cases)
    row = [
        f"{workload.length:,} tokens, {workload.vocabulary:,} words",
        plain >> 20,
        *(each / plain for each in ours),
    ]
    print_table(["peak activations", "MiB from whole logits", "log_probs, over that", "with entropy"], [row])


def main(
    parts: Annotated[Any, commas("What to measure.", choices=PARTS)] = PARTS,
    updates: Updates = 3,
    rounds: Rounds = 3,
    tokenizer: Annotated[str, typer.Option(help="A name or folder of GPT-2's.")] = "distilbert/distilgpt2",
    tiny: Tiny = False,
) -> None:
    def sized(workload: Ragged) -> Ragged:
        return workload.shrink() if tiny else workload

    import_libraries()
    if "grpo" in parts:
        workload = sized(WORKLOADS["cpu"])
        encode = str.encode if tiny else transformers.AutoTokenizer.from_pretrained(tokenizer).encode
        grpo(
            workload,
            function_rows(encode, workload.global_batch_size * (updates + 1), workload.length),
            rounds,
        )
    if "memory" in parts:
        memory(sized(WORKLOADS["cpu"].replace(vocabulary=128_000, length=1024)))
