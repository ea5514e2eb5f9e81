"""Judges a stress run: each test's findings, and which part of the machine they point to."""

from stallwart.diagnose.stress.blame import assess_stress

__all__ = ["assess_stress"]
