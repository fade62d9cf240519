"""What one process has used, and whether it may send another request."""

import threading
from collections import Counter


def no_usage() -> Counter[str]:
    return Counter(requests=0, cached_requests=0, input_tokens=0, output_tokens=0)


class Budget:
    """Every `reserve` that returns true is followed by one `settle`."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self._usage = no_usage()
        self._changed = threading.Condition()
        self._in_flight: list[int] = []
        self._excess: int | None = None  # the most that a request has cost over its estimate, as reasoning does
        self._spent = False

    def usage(self) -> Counter[str]:
        with self._changed:
            return self._usage.copy()

    def count(self, **amounts: int) -> None:
        with self._changed:
            self._usage.update(amounts)

    def reserve(self, estimate: int) -> bool:
        """Waits while the answer depends on what the requests in flight will cost."""
        with self._changed:
            while not self._spent and not self._fits(estimate):
                if self._in_flight:
                    self._changed.wait()
                else:
                    self._spent = True
            if not self._spent:
                self._in_flight.append(estimate)
            return not self._spent

    def _fits(self, estimate: int) -> bool:
        if self.limit is None:
            return True
        if self._excess is None and self._in_flight:
            return False  # the first request goes alone, to show how good the estimates are
        reserved = sum(tokens + (self._excess or 0) for tokens in (*self._in_flight, estimate))
        return self._usage["input_tokens"] + self._usage["output_tokens"] + reserved <= self.limit

    def settle(self, estimate: int, cost: tuple[int, int] | None) -> None:
        """`cost` is the input and the output tokens, or None if the request was not made."""
        with self._changed:
            self._in_flight.remove(estimate)
            if cost is not None:
                self._usage.update(requests=1, input_tokens=cost[0], output_tokens=cost[1])
                if any(cost):
                    self._excess = max(self._excess or 0, sum(cost) - estimate)
            self._changed.notify_all()
