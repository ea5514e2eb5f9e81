"""`doctor` on all nodes of a job. The tasks share a directory, and elect one to coordinate and report."""
