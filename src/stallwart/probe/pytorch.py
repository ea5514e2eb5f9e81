"""Reads PyTorch's progress: optimizer steps, process groups and the flight recorder."""

from __future__ import annotations

import os
import sys
import time

from .hooks import allocate_lock, get_ident, hide_own_frame, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable

_RECORDER_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_COLLECTIVES_A_GROUP = 48
_FRAMES_A_COLLECTIVE = 24


class PyTorch:
    def __init__(self) -> None:
        self._c10d: Any = None
        self._inherited_group: int | None = None
        self.reset()

    def reset(self) -> None:
        """Start afresh in a forked child, whose copy of its parent's process group makes it no rank."""
        self.steps = 0
        self.last_step_at = 0.0
        self.device: dict[str, Any] = {}
        self._loaders: list[tuple[Callable[[], Any], int]] = []
        self._batches = 0
        self._groups_in_use = allocate_lock()
        world = quietly(lambda: self._c10d._world.default_pg)
        self._inherited_group = None if world is None else id(world)

    def watch_torch(self, torch: ModuleType) -> None:
        version = tuple(int(part) for part in torch.__version__.split(".")[:2])
        if not any(name in os.environ for name in _RECORDER_SIZES):
            # Off by default in older releases. Newer ones warn about the old name.
            os.putenv(_RECORDER_SIZES[version < (2, 8)], "2000")
        register = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook
        is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None) or torch._utils.is_compiling

        def after_step(optimizer: Any, *_: object) -> None:
            if not is_compiling():  # torch.compile would build the step anew for each value of the counter
                self._count_step(optimizer)

        register(after_step)

    def _count_step(self, optimizer: Any) -> None:
        self.steps += 1
        self.last_step_at = time.time()
        if self.steps == 1:
            quietly(self._note_device, optimizer)

    def _note_device(self, optimizer: Any) -> None:
        device = optimizer.param_groups[0]["params"][0].device
        if device.type == "cuda":
            uuid = getattr(sys.modules["torch"].cuda.get_device_properties(device), "uuid", None)
            self.device = {"cuda_index": device.index, "cuda_uuid": None if uuid is None else str(uuid)}

    def watch_loaders(self, dataloader: Any) -> None:
        """Batches show progress where no optimizer steps, as in evaluation. They are read from the side, at no cost."""
        import weakref

        base = dataloader._BaseDataLoaderIter

        def create_and_note(kind: Any, *arguments: Any, **keywords: Any) -> Any:
            create = super(base, kind).__new__
            iterator = create(kind) if create is object.__new__ else create(kind, *arguments, **keywords)
            self._loaders = [*self._loaders[-63:], (weakref.ref(iterator), 0)]
            return iterator

        # Not __init__, whose warnings name their caller: a wrapper would be that caller.
        base.__new__ = staticmethod(create_and_note)

    def batches(self) -> int:
        loaders = self._loaders
        for position, (reference, seen) in enumerate(loaders):
            yielded = getattr(reference(), "_num_yielded", seen)
            self._batches += abs(yielded - seen)  # persistent workers begin again at 0
            loaders[position] = (reference, yielded)
        return self._batches

    def watch_groups(self, c10d: Any, on_leaving: Callable[[], None]) -> None:
        import functools

        self._c10d = c10d
        destroy = c10d.destroy_process_group

        @functools.wraps(destroy)
        def destroy_process_group(group: Any = None, *arguments: Any, **keywords: Any) -> Any:
            if group is None or group is c10d.GroupMember.WORLD:
                quietly(on_leaving)
            lock = self._groups_in_use  # keeps our thread off a group that is being taken apart
            locked = lock.acquire(timeout=1)
            try:
                return destroy(group, *arguments, **keywords)
            except BaseException as error:
                hide_own_frame(error)
                raise
            finally:
                if locked:
                    lock.release()

        c10d.destroy_process_group = destroy_process_group

    def uses_cuda(self) -> bool:
        cuda = sys.modules.get("torch.cuda")
        return bool(getattr(cuda, "_initialized", False)) and not quietly(lambda: cuda and cuda._is_in_bad_fork())

    def membership(self) -> dict[str, Any]:
        """Return the rank, the size and any store file of the default group, once there is one."""
        world: dict[str, Any] | None = self._with_groups(self._membership)
        return world or {}

    def groups(self) -> list[dict[str, Any]] | None:
        found: list[dict[str, Any]] | None = self._with_groups(self._groups)
        return found

    def collectives(self, *, with_history: bool, with_stacks: bool) -> list[dict[str, Any]] | None:
        found: list[dict[str, Any]] | None = self._with_groups(lambda _: _recorded(with_history, with_stacks))
        return found

    def sequence_total(self) -> int | None:
        total: int | None = self._with_groups(
            lambda world: sum(quietly(group._get_sequence_number_for_group) or 0 for group in list(world.pg_map))
        )
        return total

    def _with_groups(self, read: Callable[[Any], Any]) -> Any:
        world = getattr(self._c10d, "_world", None)
        if world is None or world.default_pg is None or id(world.default_pg) == self._inherited_group:
            return None
        if not self._groups_in_use.acquire(timeout=0.05):
            return None
        try:
            return quietly(read, world)
        finally:
            self._groups_in_use.release()

    def _membership(self, world: Any) -> dict[str, Any]:
        method = str(getattr(self._c10d, "_default_pg_init_method", None))
        return {
            "rank": int(world.default_pg.rank()),
            "world_size": int(world.default_pg.size()),
            "store_file": method[len("file://") :].partition("?")[0] if method.startswith("file:///") else None,
        }

    @staticmethod
    def _groups(world: Any) -> list[dict[str, Any]]:
        return [
            {
                "name": str(world.pg_names.get(group)),
                "backend": str(details[0]),
                "ranks": sorted(map(int, world.pg_group_ranks.get(group, ()))),
                "sequence": quietly(group._get_sequence_number_for_group),
                "timeout": quietly(_timeout, group),
            }
            for group, details in list(world.pg_map.items())
        ]


def _timeout(group: Any) -> float:
    return min(float(group._get_backend(device).options._timeout.total_seconds()) for device in group._device_types)


def _without_importing(dump: Callable[..., bytes], *arguments: bool) -> bytes | None:
    """To name its frames, a dump asks for `torch._inductor`. If that is not loaded, it would take seconds to import."""
    torch, thread = vars(sys.modules["torch"]), get_ident()
    load = None if "_inductor" in torch else torch.get("__getattr__")

    def refuse(name: str) -> Any:
        if load is None or (name == "_inductor" and get_ident() == thread):
            raise AttributeError(name)
        return load(name)

    torch.update({"__getattr__": refuse} if load else {})
    try:
        data: bytes | None = quietly(dump, *arguments)
        return data
    finally:
        torch.update({"__getattr__": load} if load else {})


def _recorded(with_history: bool, with_stacks: bool) -> list[dict[str, Any]] | None:
    import pickle

    native = sys.modules["torch"]._C._distributed_c10d
    entries: list[dict[str, Any]] = []
    for name in ("_dump_nccl_trace", "_dump_fr_trace"):
        dump = getattr(native, name, None)
        # Before 2.4 the dump takes no arguments. The pickle comes from this very process.
        data = dump and _without_importing(dump, True, with_stacks, not with_history)
        data = data or (dump and _without_importing(dump))
        trace = pickle.loads(data) if data else []
        entries += trace if isinstance(trace, list) else trace.get("entries", [])
    by_group: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for entry in entries:
        if "process_group" in entry and "profiling_name" in entry:
            found = by_group.setdefault((entry["process_group"][0], entry["profiling_name"].partition(":")[0]), [])
            if found and found[-1].get("pg_id") != entry.get("pg_id"):
                found.clear()  # those were of a destroyed group of the same name
            found.append(entry)
    return [_collective(entry) for found in by_group.values() for entry in _around_oldest_pending(found)] or None


def _is_done(entry: dict[str, Any]) -> bool:
    return bool(entry.get("retired")) or entry.get("state") == "completed"


def _around_oldest_pending(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """With NCCL the CPU runs far ahead, so the operation that matters is not among the last."""
    oldest = next((index for index, entry in enumerate(entries) if not _is_done(entry)), len(entries))
    return entries[max(0, oldest - _COLLECTIVES_A_GROUP) : oldest + _COLLECTIVES_A_GROUP // 2]


def _collective(entry: dict[str, Any]) -> dict[str, Any]:
    backend, _, operation = entry["profiling_name"].partition(":")
    point_to_point = bool(entry.get("is_p2p")) or operation.startswith(("send", "recv"))
    elements = 0
    for shape in entry.get("input_sizes") or ():
        count = 1
        for extent in shape:
            count *= extent
        elements += count
    frames = entry.get("frames", [])[:_FRAMES_A_COLLECTIVE]
    return {
        "group": str(entry["process_group"][0]),
        "backend": backend,
        "sequence": entry.get("p2p_seq_id" if point_to_point else "collective_seq_id", entry.get("seq_id", 0)),
        "operation": operation,
        "done": _is_done(entry),
        "point_to_point": point_to_point,
        "elements": elements,
        "dtype": next(iter(entry.get("input_dtypes") or ()), None),
        "issued_at": entry["time_created_ns"] / 1e9 if entry.get("time_created_ns") else None,
        "stack": [{"function": frame["name"], "file": frame["filename"], "line": frame["line"]} for frame in frames],
    }
