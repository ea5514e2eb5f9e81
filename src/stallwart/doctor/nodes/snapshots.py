"""The nodes' snapshots: this node's, with its network adapters, and those that `doctor --save` wrote."""

from collections import Counter
from pathlib import Path

import msgspec

from stallwart.errors import UserError
from stallwart.evidence import fleet
from stallwart.evidence.fleet import Adapter, Fleet, FleetNode, RdmaPort, fleet_of
from stallwart.evidence.machine import KIND, SCHEMA, Machine
from stallwart.machine.files import Files, named_root
from stallwart.util.hostlist import host_order

_MOST_BYTES = 1 << 29
_SCHEMAS = {fleet.KIND: fleet.SCHEMA, KIND: SCHEMA}


class _Header(msgspec.Struct):
    kind: str
    schema: int


def describe_node(host: str, machine: Machine) -> FleetNode:
    files = Files(named_root() or Path("/"))
    names = [interface.name for interface in machine.interfaces or [] if interface.usable]
    if "the network" in machine.unfinished:  # a faulty adapter would hang this as it did the snapshot
        return FleetNode(host=host, machine=machine)
    ports = [_port(files, path) for path in files.glob("/sys/class/infiniband/*/ports/*")]
    return FleetNode(
        host=host,
        machine=machine,
        adapters={name: _adapter(files, f"/sys/class/net/{name}") for name in names},
        ports=None if machine.rdma_devices is None else ports,
    )


def _adapter(files: Files, path: str) -> Adapter:
    megabits = files.number(f"{path}/speed") or -1  # as a virtual interface says
    return Adapter(mtu=files.number(f"{path}/mtu"), megabits=megabits if megabits > 0 else None)


def _port(files: Files, path: str) -> RdmaPort:
    device, _, number = path.rpartition("/ports/")
    return RdmaPort(
        name=f"{device.rpartition('/')[2]}:{number}",
        state=(files.line(f"{path}/state") or "").rpartition(" ")[2] or None,  # "4: ACTIVE"
        rate=files.line(f"{path}/rate"),
        link_layer=files.line(f"{path}/link_layer"),
        firmware=files.line(f"{device}/fw_ver"),
    )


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
        snapshot = msgspec.json.decode(data, type=Machine)
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UserError(f"{file} is not a file of `stallwart doctor --save`: {error}") from None
    return fleet_of([FleetNode(host=snapshot.host or file.stem, machine=snapshot)])
