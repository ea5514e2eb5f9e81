"""Tells the user when this node is out of touch with the others, and when it is back."""

from collections.abc import Callable

from stallwart.cluster.link import Link
from stallwart.cluster.ties import Ties

MEETING_SECONDS = 12.0
"""Enough to take over from the leader of an earlier run."""


class Contact:
    def __init__(self, link: Link, ties: Ties, say: Callable[[str], None]) -> None:
        self._link, self._ties, self._say = link, ties, say
        self._problem: str | None = None
        self._may_say_alone = True

    def say_what_has_changed(self) -> None:
        link, ties, host = self._link, self._ties, self._link.placement.host
        problem = link.problem if ties.kind == "coupled" else None
        if problem and not self._problem:
            self._say(
                f"the job's folder {link.folder} is out of reach from {host}: {problem}. This node is watched alone, "
                "and is not stopped while it may be waiting for another."
            )
        elif self._problem and not link.problem:
            self._say(f"the job's folder is within reach from {host} again")
        self._problem = problem
        if link.was_wiped:
            link.was_wiped = False
            self._say(f"the job's folder {link.folder} has vanished and was made anew; no node is blamed for it")
        is_alone = link.bulletin.members == 1 and ties.kind == "coupled" and ties.has_group and not problem
        self._may_say_alone &= link.bulletin.members == 1
        if is_alone and link.age > MEETING_SECONDS and self._may_say_alone:
            self._may_say_alone = False
            self._say(
                f"no other node reports in {link.folder}, so {host} is watched alone. "
                "Give every node one --job-dir on a file system that they share."
            )
