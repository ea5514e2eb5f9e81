"""Sends incidents to people and programs, without ever blocking the job."""
