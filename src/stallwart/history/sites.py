"""Works out where a Python finds its packages without running it, which would also run the user's start-up code."""

import os
import re
from collections.abc import Mapping

from stallwart.machine.files import Files


def package_folders(files: Files, python: str, environment: Mapping[str, str]) -> list[str]:
    """Return them in the order of `sys.path`."""
    real = files.resolve(python) or python
    prefix, base = (os.path.dirname(os.path.dirname(path)) for path in (python, real))
    settings = files.text(f"{prefix}/pyvenv.cfg")
    named = re.search(r"^version\w* *= *(3\.\d+)", settings or "", re.MULTILINE) or re.search(r"(3\.\d+t?)$", real)
    library = f"python{named[1] if named else '3.'}*"
    sites = [] if settings is None else files.glob(f"lib*/{library}/site-packages", prefix)
    if settings is None or re.search(r"^include-system-site-packages *= *true", settings, re.MULTILINE | re.I):
        if not environment.get("PYTHONNOUSERSITE") and (home := environment.get("HOME")):
            sites += files.glob(f"lib/{library}/site-packages", environment.get("PYTHONUSERBASE") or f"{home}/.local")
        for pattern in (f"local/lib*/{library}/*-packages", f"lib*/{library}/*-packages", "lib/python3/dist-packages"):
            sites += files.glob(pattern, base)
    if not sites:
        return []  # a shim, as pyenv's, stands for a Python that its path does not show
    added = [folder for site in sites for folder in (site, *_listed_in(files, site))]
    searched = [folder for folder in environment.get("PYTHONPATH", "").split(":") if folder.startswith("/")]
    return list(dict.fromkeys(filter(None, map(files.resolve, searched + added))))


def _listed_in(files: Files, site: str) -> list[str]:
    """A `.pth` file adds folders, as for a package that is installed from its source."""
    lines = (line for path in files.glob("*.pth", site) for line in (files.text(path, 1 << 14) or "").splitlines())
    return [line.rstrip() for line in lines if line.startswith("/")]
