"""Pure reasoning from earlier runs: what changed, what failures have in common, and whether a change has helped."""
