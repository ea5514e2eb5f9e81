"""Takes snapshots from shared memory to disk. Standard library only: it runs in the keeper and the supervisor."""

SCHEMA = 1
"""Of a checkpoint's directory, of a snapshot in memory and of the messages about it."""
