"""Plumbing that knows nothing of training jobs: text, files, host lists, threads and child processes."""
