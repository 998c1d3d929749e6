"""Decides from their times whether a routine or NumPy runs some statements. Each call runs one."""

_MOST_FAILURES = 12
_CLEAR_WIN, _BRIEF_NS = 0.9, 1_000_000
_SLACK = 1.15  # A routine that has held its own races again once it takes this much longer.
_LOST_RACE = 4  # failures; each new try costs several slow calls


class Backoff:
    """Something that has been no use is skipped, for twice as many times after each failure."""

    def __init__(self) -> None:
        self._failures = self._left = 0

    def is_waiting(self) -> bool:
        self._left -= 1
        return self._left >= 0

    def note(self, failed: bool, weight: int = 1) -> None:
        self._failures = min(_MOST_FAILURES, self._failures + weight) if failed else 0
        self._left = 2**self._failures if self._failures > 1 else 0


class Race:
    """NumPy gets a turn once the routine has been slower than its estimate for three calls."""

    def __init__(self) -> None:
        self._allowed = 1.0  # the ratio to that estimate which a trial has shown to be good enough
        self._slow: list[tuple[int, int]] = []  # the latest times, each with its estimate
        self._trials: list[int] = []
        self._backoff, self.numpy_wins = Backoff(), False

    def wants_numpy(self) -> bool:
        return len(self._slow) > 2 or self._backoff.is_waiting()

    def routine_took(self, ns: int, estimate: int) -> None:
        is_slow = ns > self._allowed * estimate
        self._slow = [*self._slow, (ns, estimate)] if is_slow else []

    def routine_failed(self) -> None:
        self._backoff.note(True)

    def numpy_took(self, ns: int) -> None:
        if slow := self._slow:
            *trials, ns = self._trials = [*self._trials, ns]
            if ns < _BRIEF_NS and len(trials) < 2:  # A brief call is mostly cache misses at first.
                return
            (own, estimate), ns, self._trials = min(slow[1:] or slow), min([ns, *trials]), []
            self._slow, self.numpy_wins = [], ns < _CLEAR_WIN * own
            self._backoff.note(self.numpy_wins, _LOST_RACE)
            if not self.numpy_wins:
                self._allowed = _SLACK * max(ns, own) / max(1, estimate)
