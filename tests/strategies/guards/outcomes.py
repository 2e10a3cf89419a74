"""For code that must be right, or raise on all ranks and name the call to use."""

import copy

import lockstep
from tests.support.parity import assert_matches, named, train
from tests.support.ranks import on_ranks


def outcomes(jobs, backend, **options):
    """By name, the coordinator's run of each job, or the message that all ranks raised."""

    def attempt(strategy, job):
        built = []
        original, job.build = job.build, lambda: built.append(original()) or built[0]
        try:
            return train(strategy, job)
        except lockstep.LockstepError as error:
            if not isinstance(error, lockstep.ConfigError):
                strategy.release(built[0])
            return str(error)

    def run(strategy):
        results = {}
        for name, job in jobs.items():
            with named(name):
                results[name] = attempt(strategy, copy.copy(job))
        return results

    first, *others = on_ranks(backend, 2, run, global_batch_size=12, **options)
    for theirs in others:
        assert [name for name in jobs if isinstance(first[name], str) != isinstance(theirs[name], str)] == []
    return first


def assert_right_or_refused(jobs, backend, right_call, **options):
    """Returns the names of those that were refused."""
    found = outcomes(jobs, backend, **options)
    for name, outcome in found.items():
        with named(name):
            if isinstance(outcome, str):
                assert right_call in outcome
            else:
                assert_matches(outcome, jobs[name])
    return {name for name, outcome in found.items() if isinstance(outcome, str)}
