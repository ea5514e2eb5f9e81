"""Tells people and programs of incidents, without ever holding up the job."""
