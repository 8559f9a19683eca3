"""The exceptions that are reported to users."""


class AcclimateError(Exception):
    """An expected failure. Its message is a single line that states the cause."""

    def __str__(self) -> str:
        return " ".join(super().__str__().splitlines())


class HubUnreachable(AcclimateError):
    """The hub did not respond. A later retry may succeed."""


class StoreUnavailableError(AcclimateError):
    """The object store is unavailable. A job that raises this is retried, and does not count as failed."""
