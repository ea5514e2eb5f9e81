"""Reads what `doctor --save` wrote, on one machine or with `--nodes`."""

from collections import Counter
from pathlib import Path

import msgspec

from stallwart.errors import UserError
from stallwart.evidence import fleet, machine
from stallwart.evidence.fleet import Fleet, FleetNode, fleet_of
from stallwart.util.hostlist import host_order

_MOST_BYTES = 1 << 29
_SCHEMAS = {fleet.KIND: fleet.SCHEMA, machine.KIND: machine.SCHEMA}


class _Header(msgspec.Struct):
    kind: str
    schema: int


def read_saved(paths: list[Path]) -> Fleet:
    """A single file of `--nodes` keeps its tests. Of several files, only the nodes are compared."""
    files = [file for path in paths for file in (sorted(path.glob("*.json")) if path.is_dir() else [path])]
    saved = {file: _read(file) for file in files}
    if len(saved) == 1 and (only := saved[files[0]]).attendance:
        return only
    nodes = [(file, node) for file, each in saved.items() for node in each.nodes]
    if len(nodes) < 2:
        raise UserError("--compare needs the snapshots of two machines or more, or a file of `--nodes --save`")
    names = Counter(node.host for _, node in nodes)
    for file, node in nodes:
        node.host = f"{node.host} in {file}" if names[node.host] > 1 else node.host
    return fleet_of(sorted((node for _, node in nodes), key=lambda node: host_order(node.host)))


def _read(file: Path) -> Fleet:
    try:
        with file.open("rb") as stream:
            data = stream.read(_MOST_BYTES)
        header = msgspec.json.decode(data, type=_Header)
        if header.kind not in _SCHEMAS:
            raise UserError(f"{file} is not a file of `stallwart doctor --save`")
        if header.schema > _SCHEMAS[header.kind]:
            raise UserError(f"{file} was written by a newer Stallwart (schema {header.schema}); upgrade to read it")
        if header.kind == fleet.KIND:
            return msgspec.json.decode(data, type=Fleet)
        snapshot = msgspec.json.decode(data, type=machine.Machine)
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UserError(f"{file} is not a file of `stallwart doctor --save`: {error}") from None
    return fleet_of([FleetNode(host=snapshot.host or file.stem, machine=snapshot)])
