"""Runs the hub's background loops, each on its own thread."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from acclimate.errors import AcclimateError
from acclimate.utils.backoff import Backoff
from cloud_hub.workers.base import ShutdownError

log = logging.getLogger(__name__)
INITIAL_BACKOFF_S = 0.5
MAX_BACKOFF_S = 60.0


@dataclass(frozen=True)
class Loop:
    """Calls `warm_up` once and then `step` repeatedly, with exponential backoff after an error.

    `step` returns True if more work may be pending. Otherwise the loop waits for `interval_s` or for `wake_event`.
    """

    name: str
    step: Callable[[], bool | None]
    interval_s: float = 0
    warm_up: Callable[[], None] | None = None
    wake_event: threading.Event = field(default_factory=threading.Event)

    def run(self, stop_event: threading.Event) -> None:
        backoff = Backoff(INITIAL_BACKOFF_S, MAX_BACKOFF_S)
        warm_up = self.warm_up
        while not stop_event.is_set():
            try:
                if action := warm_up:
                    warm_up = None
                    action()
                elif not self.step():
                    self.wake_event.wait(self.interval_s)
                    self.wake_event.clear()
                backoff.reset_delay()
            except ShutdownError:
                return
            except Exception as error:
                log_error(f"{self.name} failed", error)
                stop_event.wait(backoff.increase_delay())


@contextmanager
def run_loops(loops: Sequence[Loop], interrupts: Sequence[Callable[[], None]]) -> Iterator[None]:
    """Run `loops` until the context exits. At exit, call `interrupts` to end the steps that are blocked."""
    stop_event = threading.Event()
    with ExitStack() as exit_stack:
        threads = [threading.Thread(target=loop.run, args=(stop_event,), name=loop.name, daemon=True) for loop in loops]
        for thread in threads:
            thread.start()
            exit_stack.callback(thread.join)
        for callback in *interrupts, *(loop.wake_event.set for loop in loops), stop_event.set:
            exit_stack.callback(callback)
        yield


def log_error(context: str, error: Exception) -> None:
    """Log `error` on one line, with its traceback only at the debug level."""
    is_expected = isinstance(error, AcclimateError)
    log.warning("%s: %s", context, error if is_expected else repr(error), exc_info=log.isEnabledFor(logging.DEBUG))
