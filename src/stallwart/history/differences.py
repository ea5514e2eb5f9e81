"""Compares two fingerprints, and puts the differences that matter first."""

from stallwart.diagnose.history.aspects import importance
from stallwart.evidence.history import Difference, Fingerprint
from stallwart.history.fingerprint import SEEN
from stallwart.history.records import RunRecord

_PACKAGES = ("torch", "cuda")
"""Not NCCL or cuDNN: some builds of PyTorch hold them in place of a wheel."""
_SIZES = ("memory", "shared_memory")
_SIZE_TOLERANCE = 0.03
"""A new kernel keeps a little more or less for itself."""


def compare(before: RunRecord, after: RunRecord) -> list[Difference]:
    return differences(before.fingerprint, after.fingerprint, same_host=before.host == after.host)


def differences(before: Fingerprint, after: Fingerprint, *, same_host: bool) -> list[Difference]:
    """What only one side has seen is no difference, nor is it one that two hosts have different cards."""
    found = [
        Difference(name=name, before=before.get(name), after=after.get(name))
        for name in sorted((before.keys() | after.keys()) - {SEEN})
        if is_known(name, before) and is_known(name, after) and (same_host or not name.startswith("card."))
    ]
    return sorted(filter(_differs, found), key=lambda difference: -importance(difference))


def is_known(name: str, fingerprint: Fingerprint) -> bool:
    group = "package" if name in _PACKAGES else name.partition(".")[0]
    return name in fingerprint or group in fingerprint.get(SEEN, "").split()


def _differs(difference: Difference) -> bool:
    if difference.name in _SIZES:
        try:
            before, after = (float((side or "").split()[0]) for side in (difference.before, difference.after))
            return abs(before - after) > _SIZE_TOLERANCE * max(before, after)
        except (ValueError, IndexError):
            pass
    return difference.before != difference.after
