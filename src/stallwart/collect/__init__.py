"""Takes snapshots of a live job from its probes, /proc, py-spy and NVML. It decides nothing."""
