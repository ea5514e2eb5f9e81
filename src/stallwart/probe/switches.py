"""In a trial of `stallwart bisect`: applies a PyTorch switch, and notes whether a switch could take effect.

A note is a line in a file of the trial's directory. A switch's own name says that the job reached what it changes,
whether or not it is on in this trial.
"""

from __future__ import annotations

import os
import sys

from .hooks import ImportWatcher, Spy, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .session import Session

FOLDER_VARIABLE = "STALLWART_BISECT"
SWITCH_VARIABLE = "STALLWART_BISECT_SWITCH"
EXPECTED_VARIABLE = "STALLWART_BISECT_EXPECTS"
"""The switch's variables, each as NAME=VALUE or, if it is unset, as NAME."""
SEPARATOR = "\x1f"
NOTES_FILE = "probe-notes"
LOADED, OVERRIDDEN = "loaded", "overridden"
NO_CUDNN, NO_PINNING, NO_WORKERS = "no-cudnn", "no-pinning", "no-workers"

# DataLoader refuses each of the others without workers.
_WITHOUT_WORKERS = {
    "num_workers": 0, "prefetch_factor": None, "timeout": 0, "persistent_workers": False,
    "multiprocessing_context": None,
}  # fmt: skip


class Switches:
    """Applies the switch of one trial inside PyTorch."""

    def __init__(self, session: Session) -> None:
        self._file = os.path.join(os.environ[FOLDER_VARIABLE], NOTES_FILE)
        self._switch = os.environ.get(SWITCH_VARIABLE)
        self._noted: set[str] = set()
        entries = (entry.partition("=") for entry in os.environ.get(EXPECTED_VARIABLE, "").split(SEPARATOR) if entry)
        self._expected = {name: value if equals else None for name, equals, value in entries}
        self._note(LOADED)
        _count_last_steps(session)
        if self._expected:
            self._watch_environment()
        ImportWatcher({"torch.utils.data.dataloader": self._change_loaders, "torch": self._change_torch})

    def _note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            quietly(self._append, text)

    def _append(self, text: str) -> None:
        with open(self._file, "ab", buffering=0) as file:
            file.write(text.encode() + b"\n")

    def _is_on(self, switch: str) -> bool:
        self._note(switch)
        return self._switch == switch

    def _watch_environment(self) -> None:
        def watched(method: Any) -> Any:
            def change(environment: Any, name: Any, *value: Any) -> None:
                method(environment, name, *value)
                if name in self._expected:
                    quietly(self._check_variable, name)

            return change

        kind: Any = type(os.environ)
        kind.__setitem__, kind.__delitem__ = watched(kind.__setitem__), watched(kind.__delitem__)
        for name in self._expected:
            self._check_variable(name)

    def _check_variable(self, name: str) -> None:
        wanted, found = self._expected[name], os.environ.get(name)
        # A launcher may hand each rank one of the GPUs that it was given.
        shared_out = name == "CUDA_VISIBLE_DEVICES" and wanted and found and {*found.split(",")} <= {*wanted.split(",")}
        if found != wanted and not shared_out:
            self._note(OVERRIDDEN)

    def _change_loaders(self, dataloader: Any) -> None:
        """Attributes, not arguments: subclasses that skip DataLoader's constructor set them too."""
        assign = dataloader.DataLoader.__setattr__

        def assign_switched(loader: Any, name: str, value: Any) -> None:
            if name == "num_workers" and value:
                self._note(NO_WORKERS)
            if name in _WITHOUT_WORKERS and self._switch == NO_WORKERS:
                value = _WITHOUT_WORKERS[name]
            elif name == "pin_memory" and value and self._is_on(NO_PINNING):
                value = False
            assign(loader, name, value)

        dataloader.DataLoader.__setattr__ = assign_switched

    def _change_torch(self, torch: Any) -> None:
        pin = torch.Tensor.pin_memory

        def pin_memory(tensor: Any, *arguments: Any, **keywords: Any) -> Any:
            return tensor.clone() if self._is_on(NO_PINNING) else pin(tensor, *arguments, **keywords)

        torch.Tensor.pin_memory = pin_memory
        if self._switch == NO_CUDNN:
            _hold_cudnn_off(torch)
        self._note(NO_CUDNN)


def _hold_cudnn_off(torch: Any) -> None:
    """Many scripts switch it on themselves, although that is the default."""

    def hold_off(name: str) -> Any:
        setter = getattr(torch._C, name)
        setter(False)
        setattr(torch._C, name, lambda _enabled: setter(False))
        return getattr(torch._C, name)

    vars(type(sys.modules["torch.backends.cudnn"]))["enabled"].setter = hold_off("_set_cudnn_enabled")
    quietly(hold_off, "_set_sdp_use_cudnn")  # attention has a flag of its own, from PyTorch 2.3


def _count_last_steps(session: Session) -> None:
    """Progress is reported twice a second, but a trial that ends well is judged by its exact number of steps."""
    finish = session.failures.on_main_finished

    def report_and_finish() -> None:
        session.report_progress()
        finish()

    session.failures.on_main_finished = report_and_finish  # type: ignore[method-assign]
    Spy(os, "_exit", lambda *_: session.report_progress())
