"""Assesses a watched job: the causes of its hang or failure, and the culprit."""
