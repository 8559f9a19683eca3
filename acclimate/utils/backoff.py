"""Exponential backoff between retries."""

from dataclasses import dataclass, field


@dataclass
class Backoff:
    """A retry delay that starts at `initial_s` and doubles after each attempt, up to `max_s`.

    It does no I/O and reads no clock, so state machines can use it on virtual time.
    """

    initial_s: float
    max_s: float
    _delay_s: float = field(default=0, init=False)
    _retry_time_s: float = field(default=float("-inf"), init=False)

    def increase_delay(self) -> float:
        """Record an attempt, and return the delay in seconds before the next one."""
        self._delay_s = min(2 * self._delay_s or self.initial_s, self.max_s)
        return self._delay_s

    def schedule_retry(self, now_s: float) -> None:
        """Record an attempt at `now_s`. `is_due` is false until the increased delay has passed."""
        self._retry_time_s = now_s + self.increase_delay()

    def is_due(self, now_s: float) -> bool:
        return now_s >= self._retry_time_s

    def reset_delay(self) -> None:
        self._delay_s = 0
        self._retry_time_s = float("-inf")
