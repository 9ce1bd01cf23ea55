"""Predicts where the reader of a file with no index goes next.

A pickle's reader learns where a tensor ends only by reading its start, which would take one request for each tensor,
one after another. But a model's layers repeat, and so do the reader's jumps.
"""

import itertools
from dataclasses import dataclass

_SHORTEST_JUMP = 64 << 10
_SLACK = 1024  # the same tensor of another layer has a name of another length, and other padding
_JUMPS_KEPT = 512
_MOST_PREDICTED = 64


@dataclass
class _Jump:
    distance: int  # from where the last jump landed
    length: int  # how much was read after landing


class Jumps:
    def __init__(self) -> None:
        self._landed, self._jumps = 0, list[_Jump]()

    def note(self, start: int, stop: int) -> None:
        """Record a read."""
        read = self._jumps[-1].length if self._jumps else 0
        if start > self._landed + read + _SHORTEST_JUMP:
            self._jumps = [*self._jumps[-_JUMPS_KEPT:], _Jump(start - self._landed, stop - start)]
            self._landed = start
        elif start < self._landed:  # the reader is doing something else now
            self._landed, self._jumps = start, []
        elif self._jumps:
            self._jumps[-1].length = max(read, stop - self._landed)

    def predicted(self) -> list[range]:
        """The bytes of this landing and of the next ones. The longer a pattern has held, the further it is trusted."""
        period = max(range(1, len(self._jumps)), key=self._repeats, default=0)
        count = min(4 * (self._repeats(period) - 1), _MOST_PREDICTED) if period else 0
        if count <= 0:
            return []
        at, spans = self._landed - self._jumps[-1 - period].distance, []
        for jump in itertools.islice(itertools.cycle(self._jumps[-1 - period : -1]), count):
            at += jump.distance
            spans.append(range(at - _SLACK, at + min(jump.length, _SHORTEST_JUMP) + _SLACK))
        return spans

    def _repeats(self, period: int) -> int:
        """How many of the latest jumps are like those `period` before them."""
        pairs = zip(self._jumps[::-1], self._jumps[-1 - period :: -1])
        return len(list(itertools.takewhile(lambda pair: abs(pair[0].distance - pair[1].distance) < _SLACK, pairs)))
