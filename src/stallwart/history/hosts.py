"""One name for this host in all records."""

import os
from collections.abc import Mapping

from stallwart.scheduler.placement import placement_of


def this_host(environment: Mapping[str, str] = os.environ) -> str:
    """Under Slurm it is the node's name, by which the other nodes of a job blame it."""
    return placement_of(environment, [], None).host
