"""The folder that stands for the machine's root, as in a container that has the host's files mounted."""

import os
from pathlib import Path

ROOT_VARIABLE = "STALLWART_MACHINE_ROOT"


def named_root() -> Path | None:
    return Path(os.environ[ROOT_VARIABLE]) if os.environ.get(ROOT_VARIABLE) else None
