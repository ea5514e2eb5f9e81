"""Makes one job of the supervisors on many nodes."""
