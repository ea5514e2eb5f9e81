"""`doctor` on all nodes of a job. Its tasks meet in a shared directory, and one coordinates and reports."""
