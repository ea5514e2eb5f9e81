"""Tells a state that has diverged from one that holds infinities on purpose."""

from collections.abc import Mapping

import torch

from stallwart.checkpoint import inspection
from stallwart.checkpoint.capture import Piece, is_ordinary
from stallwart.checkpoint.holder import Holder
from stallwart.checkpoint.notices import Warnings


class Divergence:
    """What is not finite before any training, such as an attention mask, is excused for good."""

    def __init__(self, holders: Mapping[str, Holder]) -> None:
        live = {(name, *path): t for name, holder in holders.items() for path, t in holder.live_tensors().items()}
        paths = [path for path, tensor in live.items() if is_ordinary(tensor)]
        with torch.no_grad():
            self._excused = {paths[at] for at in inspection.non_finite([live[path] for path in paths])}
        self._were_finite = set(paths) - self._excused
        self._warnings = Warnings()

    def allows(self, pieces: list[Piece], step: int) -> bool:
        pieces = [piece for piece in pieces if piece.path not in self._excused]
        found = inspection.non_finite([piece.local for piece in pieces])
        for at, kind in found.items():
            piece = pieces[at]
            # Outside the model and the optimizer, one infinite number is more likely the best loss so far.
            if kind == "NaN" or piece.trained or (piece.path in self._were_finite and piece.local.numel() > 1):
                self._warnings.give(
                    "finite",
                    f"{piece.name} holds {kind} at step {step}. Nothing is saved while that lasts, so the last "
                    "good checkpoint stays. If such values are intended, pass check_finite=False",
                )
                return False
        self._were_finite = {piece.path for at, piece in enumerate(pieces) if not (piece.trained or at in found)}
        self._warnings.withdraw("finite", f"the state is finite again at step {step}")
        return True
