"""Tells the history what `run` and `attach` have seen."""
