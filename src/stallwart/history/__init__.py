"""Records every run, and looks up earlier ones as evidence. Start at `store`."""
