"""What earlier runs show. Times are Unix seconds; None means that it is not known."""

from typing import Literal

from msgspec import Struct, structs

from stallwart.diagnosis import Confidence, Culprit, Diagnosis, Symptom

Outcome = Literal["worked", "failed", "cancelled", "running", "lost", "unknown"]
"""`lost`: its supervisor was killed, or its machine went down."""
Fingerprint = dict[str, str]
"""A run's versions and settings, such as {"driver": "545.23.08"}. A name that is missing was not seen."""


class Difference(Struct, frozen=True, kw_only=True):
    """An entry in which two fingerprints differ."""

    name: str
    before: str | None
    after: str | None
    """None on either side: it was looked for, and not there."""


class PastFailure(Struct, kw_only=True, omit_defaults=True):
    """An incident, reduced to what can be compared with others."""

    time: float
    symptom: Symptom
    cause: str | None = None
    confidence: Confidence | None = None
    host: str | None = None
    """The culprit's, which need not be the run's. None in a job of several hosts that has no culprit."""
    gpu: str | None = None
    rank: int | None = None
    location: str | None = None
    seconds: float | None = None
    """How long its attempt had worked."""
    steps: int | None = None
    """Optimizer steps of its attempt. None without the probe."""
    uncounted_steps: int = 0
    """How many more there may have been."""
    printed: tuple[int, int] | None = None
    """The last epoch and step in the output."""

    def diagnosed_as(self, diagnosis: Diagnosis) -> "PastFailure":
        culprit, cause = diagnosis.culprit or Culprit(), next(iter(diagnosis.causes), None)
        return structs.replace(
            self,
            symptom=diagnosis.symptom,
            cause=cause.id if cause else None,
            confidence=cause.confidence if cause else None,
            host=self.host or culprit.host,
            # Without a UUID the culprit's GPU has only its index, which may be another card's tomorrow.
            gpu=culprit.gpu if culprit.gpu and " " not in culprit.gpu else None,
            rank=culprit.rank,
            location=culprit.location,
        )


class PastRun(Struct, kw_only=True, omit_defaults=True):
    """A run, reduced to what a diagnosis compares."""

    name: str
    """Its number in `stallwart history`, or else its id."""
    kind: Literal["run", "attach", "stress"] = "run"
    host: str | None = None
    job: str
    """The same for all the supervisors of one job."""
    command: str = ""
    """A digest that is equal for the same command."""
    program: str = ""
    """The script's name, a space and a digest that is equal for the same script, whatever its arguments."""
    began_at: float
    outcome: Outcome
    seconds: float = 0
    """How long it worked, without the time for which it hung."""
    steps: int = 0
    uses_gpu: bool = False
    gpus: list[str] = []
    """The UUIDs of those that it used."""
    failures: list[PastFailure] = []


class HostChange(Struct, kw_only=True, omit_defaults=True):
    """Something that became different on one host."""

    time: float
    """Of the note, or of the first run that showed it."""
    differences: list[Difference] = []
    program: str | None = None
    """The one whose packages, settings or code changed. None: the machine itself did."""
    note: str | None = None
    """The user's own words."""


class LastWorked(Struct, kw_only=True, omit_defaults=True):
    """The latest run in which the same command worked, and what has changed since."""

    run: PastRun
    differences: list[Difference] = []
    """From that run to the present one, those that matter most first."""
    compared: bool = True
    """Without a fingerprint of both runs, the lack of differences says nothing."""


class HistoryEvidence(Struct, kw_only=True, omit_defaults=True):
    """All that a diagnosis learns from earlier runs."""

    present: PastRun
    """The run that is being diagnosed. Its last failure, if any, is the incident as far as it is known."""
    fingerprint: Fingerprint = {}
    earlier: list[PastRun] = []
    """Those of this host, and those that failed with this program, these GPUs or the job's hosts. The oldest first."""
    changes: list[HostChange] = []
    """On this host; the oldest first."""
    last_worked: LastWorked | None = None
    utc_offset: int = 0
    """In seconds, so that dates read the same wherever this is diagnosed."""
    unread: str | None = None
    """Why the history, or part of it, could not be read."""
