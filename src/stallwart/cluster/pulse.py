"""How often supervisors beat, and when one that is not heard counts as silent."""

from dataclasses import dataclass
from typing import Literal

Tempo = Literal["urgent", "paused", "healthy"]
_SHORTEST_AND_RATE: dict[Tempo, tuple[float, int]] = {
    "urgent": (0.2, 2000),
    "paused": (1.0, 500),
    "healthy": (2.0, 200),
}


def interval_for(tempo: Tempo, members: int) -> float:
    """A large job beats more slowly, so that the file server sees a bounded rate."""
    shortest, beats_a_second = _SHORTEST_AND_RATE[tempo]
    return max(shortest, members / beats_a_second)


@dataclass
class Pulse:
    """Another's beats, timed by our own clock, and only while we could have heard them."""

    beat: int
    interval: float
    live: bool = False
    """It has been seen to change, so it is no leftover."""
    silent_for: float = 0
    longest_silence: float = 0
    """Shows how long this file system can take to pass a change on."""

    def listen(self, beat: int, interval: float, elapsed: float) -> bool:
        """Say whether there was a new beat."""
        self.silent_for += elapsed
        if beat == self.beat:
            return False
        self.longest_silence = max(self.longest_silence, min(self.silent_for, 60))
        self.beat, self.interval, self.live, self.silent_for = beat, interval, True, 0
        return True

    def has_stopped(self, least: float) -> bool:
        return self.silent_for > max(least, 2.5 * self.interval, 2 * self.longest_silence)
