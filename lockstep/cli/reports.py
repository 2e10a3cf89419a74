"""What `lockstep check` and `lockstep selftest` print for programs."""

import dataclasses
import json
from typing import Any


def print_json(report: Any) -> None:
    """A dataclass with a `passed` property. JSON has no NaN or infinity, so they become null."""
    text = json.dumps({"passed": report.passed, **dataclasses.asdict(report)})
    print(json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2))
