"""QLoRA: train an adapter on a 4-bit language model, and export the two merged. It needs bitsandbytes.

    python examples/qlora.py --strategy fsdp --ranks 2 --checkpoints runs/qlora --export out

The text is the help that ships with Python. A checkpoint holds the adapter and its optimizer state alone.
"""

import argparse
import itertools
from pydoc_data.topics import topics
from typing import Any

import torch
from finetune import positive
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import lockstep

LENGTH = 32
BATCH_SIZE, GLOBAL_BATCH_SIZE = 2, 8


def build_rows(tokenizer: Any) -> list[dict[str, torch.Tensor]]:
    ids = torch.tensor(tokenizer.encode("\n".join(map(topics.get, sorted(topics))), verbose=False))
    return [{"input_ids": row, "labels": row} for row in ids.split(LENGTH)[:-1]]


def build_model(name: str, device: torch.device) -> torch.nn.Module:
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    base = AutoModelForCausalLM.from_pretrained(name, quantization_config=four_bits, device_map=device)
    return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")).train()


def build_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)


def main(
    strategy_name: str, name: str, steps: int, root: str | None = None, export: str | None = None
) -> list[float]:
    with lockstep.create_strategy(strategy_name, global_batch_size=GLOBAL_BATCH_SIZE, seed=0) as strategy:
        with strategy.coordinator_first(), strategy.init_context():
            tokenizer, model = AutoTokenizer.from_pretrained(name), build_model(name, strategy.device)
        model, optimizer = strategy.prepare(model, build_optimizer)
        loader = strategy.prepare_loader(DataLoader(build_rows(tokenizer), BATCH_SIZE))
        handle = strategy.create_checkpoint_handle(
            lockstep.trained_only(model), optimizer=optimizer, loader=loader
        )
        checkpoints = lockstep.CheckpointManager(handle, root, keep=2) if root else None
        step = checkpoints.resume() if checkpoints else 0

        losses = []
        epochs = (strategy.accumulate(loader, weight=lockstep.count_tokens) for _ in itertools.count())
        windows = itertools.islice(itertools.chain.from_iterable(epochs), max(0, steps - step))
        for window in strategy.progress(windows, total=steps):
            for batch in window:
                strategy.backward(model(**batch).loss, model)
            losses.append(strategy.step(optimizer, max_grad_norm=1.0).loss)
            strategy.zero_grad(optimizer)
            step += 1
            if checkpoints and (step % 10 == 0 or step == steps):
                checkpoints.save(step)
        if export:
            strategy.export(model, export, processor=tokenizer, merge_adapters=True)
        return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--strategy", default="accelerate")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name or folder")
    parser.add_argument("--steps", type=positive, default=20, help="the update to stop at")
    parser.add_argument("--checkpoints", help="a folder or URL to resume from and save to")
    parser.add_argument("--export", help="a folder for the merged model")
    parser.add_argument("--ranks", type=positive, help="start this many ranks here, in place of a launcher")
    given = parser.parse_args()
    arguments = given.strategy, given.model, given.steps, given.checkpoints, given.export
    lockstep.launch(main, given.ranks, *arguments) if given.ranks else main(*arguments)
