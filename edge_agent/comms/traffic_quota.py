"""The monthly traffic quota. A month is 30 days of uptime, because the wall clock may be wrong."""

from schemas.base import StoredModel

MONTH_S = 30 * 86_400
SAVE_INTERVAL_S = 3600
# Results stop at this fraction of the quota, which reserves the remainder for frame uploads and model downloads.
RESULTS_QUOTA_FRACTION = 0.8


class TrafficUsage(StoredModel):
    """The bytes transferred (`traffic`) and the uptime (`running_s`) in the current month."""

    file_name = "usage.json"

    traffic: int = 0
    running_s: float = 0


class TrafficQuota:
    def __init__(self, monthly_mb: float | None, usage: TrafficUsage | None) -> None:
        self._quota_bytes = monthly_mb * 1e6 if monthly_mb else float("inf")
        self.usage = self._saved_usage = usage or TrafficUsage()
        self._last_update: tuple[int, float] | None = None

    def update_usage(self, total_bytes: int, now_s: float) -> bool:
        """Record `total_bytes` transferred since startup, and return whether `usage` changed enough to be saved."""
        last_total_bytes, last_update_s = self._last_update or (0, now_s)
        self._last_update = total_bytes, now_s
        running_s = self.usage.running_s + now_s - last_update_s
        traffic_bytes = self.usage.traffic + total_bytes - last_total_bytes
        self.usage = (
            TrafficUsage() if running_s >= MONTH_S else TrafficUsage(traffic=traffic_bytes, running_s=running_s)
        )
        has_traffic_changed = abs(self.usage.traffic - self._saved_usage.traffic) >= self._quota_bytes / 100
        has_interval_elapsed = (
            self._quota_bytes < float("inf")
            and abs(self.usage.running_s - self._saved_usage.running_s) >= SAVE_INTERVAL_S
        )
        if has_traffic_changed or has_interval_elapsed:
            self._saved_usage = self.usage
        return has_traffic_changed or has_interval_elapsed

    def can_transfer(self, byte_count: int = 0, fraction: float = 1.0) -> bool:
        """Return whether the usage stays below `fraction` of the quota after `byte_count` more bytes."""
        return self.usage.traffic + byte_count < self._quota_bytes * fraction
