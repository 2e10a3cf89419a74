"""Cutting the trace of a whole model into one for each stage of a pipeline."""

import dataclasses

from lockstep.errors import ConfigError
from lockstep.parallel.pipeline.stages import StageLayout
from lockstep.plan.splitting import Traffic
from lockstep.plan.tracing import Event, Trace


def cut_into_stages(trace: Trace, layout: StageLayout | None) -> list[Trace]:
    if layout is None:
        return [trace]
    return [_stage(trace, layout, stage) for stage in range(len(layout.starts) - 1)]


def _stage(trace: Trace, layout: StageLayout, stage: int) -> Trace:
    stages = {
        info: {s for module, _ in info.places for s in layout.stages_of[module]} for info in trace.params
    }
    absent = {info for info in trace.params if stage not in stages[info]}
    trace = trace.without(absent)
    tied = [info for info in trace.params if len(stages[info]) > 1]
    events = [event for event in _own_events(trace, layout, stage) if event.subject not in absent]
    # The whole model completes a tied weight's gradient only at the very end.
    turn = next(index for index, event in enumerate(events) if event.kind == "backward")
    reached = {event.subject for event in events}
    events[turn + 1 : turn + 1] = [
        Event("gradient", info, events[turn].live, events[turn].live)
        for info in tied
        if info.is_trained and info not in reached
    ]
    return dataclasses.replace(
        trace,
        events=events,
        experts=trace.experts - absent,
        tied=frozenset(tied),
        depth=len(layout.starts) - 1 - stage,
    )


def _own_events(trace: Trace, layout: StageLayout, stage: int) -> list[Event]:
    """The stage's stretch of each pass, without the activations that the other stages hold."""
    events, (start, stop) = trace.events, layout.starts[stage : stage + 2]

    def find(kind: str, block: int) -> int:
        for index, event in enumerate(events):
            if event.kind == kind and getattr(event.subject, "block", None) is layout.blocks[block]:
                return index
        raise ConfigError("A pipeline can be planned only where the gradient passes through all blocks.")

    def less(offset: int, some: list[Event]) -> list[Event]:
        return [e._replace(peak=max(e.peak - offset, 0), live=max(e.live - offset, 0)) for e in some]

    def entered(index: int) -> list[Event]:
        """What was allocated on the way here is another stage's."""
        return [events[index]._replace(peak=events[index].live)]

    begin = find("block_forward", start) if start else 0
    end = find("block_backward", start - 1) if start else len(events) - 1
    earlier = events[begin].live - events[find("block_forward", 0)].live if start else 0
    first = entered(begin) if start else events[:1]
    send = Event("traffic", Traffic("send", trace.block_output_bytes, 2), 0, 0)
    finish = [events[end]._replace(kind="end", subject=None)]
    if stop == len(layout.blocks):
        return [send, *less(earlier, first + events[begin + 1 : end] + finish)]
    leaves, returns = find("block_forward", stop), find("block_backward", stop - 1)
    turn = events[leaves]._replace(kind="backward", subject=None)
    later = events[returns].live - turn.live - trace.block_output_bytes
    return [
        *[send] * (2 if start else 1),
        *less(earlier, [*first, *events[begin + 1 : leaves], turn]),
        *less(earlier + later, entered(returns) + events[returns + 1 : end] + finish),
    ]
