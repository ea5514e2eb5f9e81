"""Runs a failing command many times, with one thing changed at a time, to find the change that cures it."""
