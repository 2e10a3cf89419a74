"""The job of finetune.py on Ray Train, which restarts it from its latest checkpoint when a worker dies.

    python examples/ray_finetune.py --strategy fsdp --workers 2          # on a cluster of its own, here
    python examples/ray_finetune.py --address auto --workers 4 8 --gpu --checkpoints s3://bucket/runs

Run it again with the same --checkpoints and --name, and more --steps, to go on. It also takes the options of
finetune.py for the model, the data and the batch.
"""

import argparse
import os
import sys

import finetune

import lockstep
from lockstep.integrations.ray import create_trainer, local_cluster, report, resume


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("--address", help="a running cluster, as for ray.init (default: start one on this machine)")
    add(
        "--workers", type=finetune.positive, nargs="+", default=[2], help="a count, or the least and the most"
    )
    add("--gpu", action="store_true", help="give each worker a GPU")
    add("--name", default="finetune", help="the run's folder under --checkpoints (default: finetune)")
    own, rest = parser.parse_known_args(argv)
    arguments = argparse.Namespace(**vars(finetune.parse_arguments(rest)), **vars(own))
    if len(arguments.workers) > 2 or arguments.workers != sorted(arguments.workers):
        parser.error("--workers takes one count, or the least and the most")
    if arguments.ranks:
        parser.error("Ray starts the ranks: use --workers in place of --ranks")
    if arguments.address and not arguments.checkpoints:
        parser.error("--address needs --checkpoints: a folder that all nodes share, or a URL")
    # Workers run in a folder of their own.
    arguments.checkpoints = absolute(arguments.checkpoints or "ray_results")
    arguments.export = arguments.export and absolute(arguments.export)
    arguments.text = arguments.text and arguments.text.absolute()
    if arguments.model and os.path.isdir(arguments.model):
        arguments.model = absolute(arguments.model)
    return arguments


def absolute(location: str) -> str:
    return location if "://" in location else os.path.abspath(location)


def train_fn(strategy: lockstep.DistributedStrategy, config: dict) -> None:
    """What each worker runs, from the top again after a failure."""
    arguments = config["arguments"]
    job = finetune.build_job(strategy, arguments)
    start = resume(job.handle)
    say = (lambda *_: None) if arguments.quiet else strategy.print
    say(f"{strategy}: {f'resumed at update {start}' if start else 'starting afresh'}")
    for step, result in finetune.updates(strategy, job, start, arguments.steps):
        if step % arguments.save_every == 0 or step == arguments.steps:
            report(job.handle, step, {"loss": result.loss}, wait=False)
    if arguments.export:
        strategy.export(job.model, arguments.export, processor=job.tokenizer if arguments.model else None)
    if not arguments.quiet:
        say(f"Sample: {finetune.sample(strategy, job, arguments.prompt)}")


def main(arguments: argparse.Namespace) -> None:
    try:
        import ray.train
    except ImportError:
        sys.exit('This example needs Ray. In Lockstep\'s source folder run: pip install ".[ray]"')
    # The workers' machines needn't have the examples.
    ray.cloudpickle.register_pickle_by_value(finetune)
    least, most = arguments.workers[0], arguments.workers[-1]
    trainer = create_trainer(
        train_fn,
        strategy=arguments.strategy,
        **finetune.strategy_options(arguments),
        train_loop_config={"arguments": arguments},
        scaling_config=ray.train.ScalingConfig(
            num_workers=most if least == most else (least, most), use_gpu=arguments.gpu
        ),
        run_config=ray.train.RunConfig(
            name=arguments.name,
            storage_path=arguments.checkpoints,
            failure_config=ray.train.FailureConfig(max_failures=3),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=3),
        ),
    )
    # CPUs are only a count to Ray, so a small machine can claim one for each worker.
    cluster = ray.init(arguments.address) if arguments.address else local_cluster(num_cpus=most)
    with cluster:
        if arguments.gpu and not arguments.address and ray.cluster_resources().get("GPU", 0) < least:
            sys.exit(f"--gpu needs a GPU for each of {least} workers, and this machine has fewer.")
        result = trainer.fit()
    if not arguments.quiet:
        print(f"update {result.metrics['step']}  loss {result.metrics['loss']:.4f}")
        print(f"Checkpoint: {result.checkpoint.path}")


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except lockstep.LockstepError as error:
        sys.exit(f"{type(error).__name__}: {error}")
