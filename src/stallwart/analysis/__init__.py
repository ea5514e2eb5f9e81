"""Builds the wait graph of a job from a snapshot: who works, who waits for whom, and who has failed. It is pure."""
