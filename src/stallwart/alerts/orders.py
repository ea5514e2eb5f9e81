"""What the supervisor sends to its courier, a line of JSON each: first the receivers, then the alerts."""

from msgspec import Struct

from stallwart.diagnosis import Incident


class Receivers(Struct, kw_only=True):
    urls: tuple[str, ...]
    command: str | None


class Alert(Struct, kw_only=True):
    """Of an incident, or of the end of a failed run."""

    run_id: str
    host: str
    command: list[str]
    incident: Incident | None = None
    folder: str | None = None
    exit_status: int | None = None
    attempts: int = 1
    gave_up: str | None = None
