"""Noting a scheduler's warning that the job is about to be ended."""

import os
import signal
import threading
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class StopSignals:
    """A process has one handler for each signal, so all managers share this one listener."""

    def __init__(self) -> None:
        self.received = False
        self._replaced: dict[signal.Signals, Any] = {}

    def listen(self) -> bool:
        """Whether the handlers are in place. Python lets only the main thread install them."""
        if not self._replaced and threading.current_thread() is threading.main_thread():
            self._replaced = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        return bool(self._replaced)

    def stop_listening(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._replaced.items():
                if signal.getsignal(number) == self._note:
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)
            self._replaced = {}
            self.received = False

    def leave_to_parent(self) -> None:
        """A forked loader worker must still die of SIGTERM, but not of a SIGUSR1 to its process group."""
        self._replaced.pop(signal.SIGUSR1, None)
        self.stop_listening()

    def _note(self, number: int, frame: object) -> None:
        self.received = True


stop_signals = StopSignals()
os.register_at_fork(after_in_child=stop_signals.leave_to_parent)
