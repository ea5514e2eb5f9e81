"""Ends a job that cannot go on, rescues its newest snapshot, and decides on restarts and workarounds."""
