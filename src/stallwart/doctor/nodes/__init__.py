"""`doctor` on all nodes of a job. Its tasks meet in a shared folder, and one of them chairs the meeting and reports."""
