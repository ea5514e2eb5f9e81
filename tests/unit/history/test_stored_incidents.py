"""Incidents that earlier releases saved. None may be changed, and each must open with nothing lost."""

import json

import msgspec
import pytest

from stallwart.diagnosis import Incident
from stallwart.evidence.bundle import Evidence
from tests.support.stored import STORED, losses


@pytest.mark.parametrize(
    "file", sorted([*STORED.glob("*.evidence.json"), *STORED.glob("*.diagnosis.json")]), ids=lambda file: file.name
)
def test_every_stored_value_is_read(file):
    data = file.read_bytes()
    value = msgspec.json.decode(data, type=Incident if "diagnosis" in file.name else Evidence)
    assert losses(json.loads(data), json.loads(msgspec.json.encode(value))) == []
