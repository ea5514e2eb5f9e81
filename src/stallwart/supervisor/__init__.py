"""Starts the job, watches it, and carries out what the policy decides."""
