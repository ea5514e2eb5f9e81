"""Makes a dossier fit to be shared."""

import contextlib
import functools
import os
import socket
import sys
from collections.abc import Iterator

from stallwart.privacy.labels import is_secret
from stallwart.privacy.names import Anonymiser
from stallwart.privacy.secrets import REMOVED, Scrubber
from stallwart.privacy.structures import labelled_text, map_labelled
from stallwart.report.dossier import Dossier
from stallwart.report.surroundings import installed


def conceal(dossier: Dossier, *, keep_names: bool) -> Dossier:
    """Return a copy without secrets and, unless they are kept, with aliases for users, hosts and addresses."""
    scrubber = Scrubber()
    scrubber.learn(labelled_text(dossier))
    for entry in dossier.entries:
        scrubber.learn_text(entry.output)

    @functools.cache
    def scrubbed(label: str, text: str) -> str:
        return REMOVED if is_secret(label, text) else scrubber.text(text.encode(errors="replace").decode())

    dossier = map_labelled(dossier, scrubbed)
    if not keep_names:
        commands = [("", " ".join(record.command)) for record in (dossier.run, *dossier.remedies) if record]
        versions = [("version", text) for text in installed(dossier).values()]  # 4.12.0.88 is no address
        anonymiser = Anonymiser([*labelled_text(dossier), *commands, *versions, *_this_account()])
        dossier = map_labelled(dossier, functools.cache(anonymiser.labelled))
    dossier.names_kept = keep_names
    return dossier


def _this_account() -> Iterator[tuple[str, str]]:
    yield "host", socket.gethostname()
    yield from ((name, os.environ.get(name, "")) for name in ("USER", "LOGNAME", "USERNAME", "SUDO_USER"))
    if sys.platform != "win32":
        import pwd

        with contextlib.suppress(KeyError):  # a container's user may have no name
            yield "user", pwd.getpwuid(os.getuid()).pw_name
