"""Run one diagnostic check of `acclimate doctor`."""

from collections.abc import Callable

from acclimate.errors import AcclimateError
from schemas.base import to_single_line
from schemas.messages import CheckResult


class CheckError(AcclimateError):
    """A failed check. If `advice` is set, it replaces the check's default advice."""

    def __init__(self, detail: str, advice: str | None = None) -> None:
        super().__init__(detail)
        self.advice = advice


def run_check(name: str, check_function: Callable[[], str | None], advice: str) -> CheckResult:
    """Call `check_function`, which returns a description on success, returns None if inconclusive, or raises."""
    try:
        detail = check_function()
    except Exception as error:  # No failure may prevent the remaining checks from running.
        advice = getattr(error, "advice", None) or advice
        return CheckResult(name=name, ok=False, detail=to_single_line(error), advice=advice)
    return CheckResult(name=name, ok=True if detail else None, detail=to_single_line(detail or "could not be checked"))
