"""Makes a dossier fit to be shared."""

import contextlib
import functools
import os
import socket
import sys
from collections.abc import Iterator

from stallwart.privacy import gate
from stallwart.privacy.names import Anonymiser
from stallwart.privacy.structures import labelled_text, map_labelled
from stallwart.report.dossier import Dossier
from stallwart.report.surroundings import installed


def conceal(dossier: Dossier, *, keep_names: bool) -> Dossier:
    """Return a copy without secrets and, unless they are kept, with aliases for users, hosts and addresses."""
    dossier = gate.clean(dossier)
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
