"""Makes a dossier fit to be shared."""

import contextlib
import functools
import getpass
import itertools
import socket
from collections.abc import Iterator

from stallwart.privacy.labels import is_secret
from stallwart.privacy.names import Anonymiser
from stallwart.privacy.secrets import REMOVED, Scrubber
from stallwart.privacy.structures import labelled_text, map_text
from stallwart.report.dossier import Dossier


def conceal(dossier: Dossier, *, keep_names: bool) -> Dossier:
    """Return a copy without secrets and, unless they are kept, with aliases for users, hosts and addresses."""
    scrubber = Scrubber()
    labelled = set(labelled_text(dossier))
    scrubber.learn(labelled)
    for entry in dossier.entries:
        scrubber.learn_text(entry.output)
    too_short_to_learn = {text for label, text in labelled if is_secret(label, text)}

    @functools.cache
    def scrubbed(text: str) -> str:
        return REMOVED if text in too_short_to_learn else scrubber.text(text.encode(errors="replace").decode())

    dossier = map_text(dossier, scrubbed)
    if not keep_names:
        commands = [("", " ".join(record.command)) for record in (dossier.run, *dossier.remedies) if record]
        anonymiser = Anonymiser(itertools.chain(labelled_text(dossier), commands, _this_account()))
        dossier = map_text(dossier, functools.cache(anonymiser.text))
    dossier.names_kept = keep_names
    return dossier


def _this_account() -> Iterator[tuple[str, str]]:
    yield "host", socket.gethostname()
    with contextlib.suppress(OSError, KeyError, ImportError):  # a container's user may have no name
        yield "user", getpass.getuser()
