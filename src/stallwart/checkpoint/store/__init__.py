"""Takes snapshots from shared memory to disk. Standard library only: it runs in the writer and the supervisor."""

SCHEMA = 1
"""The format version of checkpoints, of snapshots in memory and of the messages about them."""
