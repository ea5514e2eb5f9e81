"""Decides when to wait, warn, stop and restart, for one node or many. It does no I/O and reads no clock of its own."""
