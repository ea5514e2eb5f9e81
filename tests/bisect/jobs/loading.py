"""A job whose dataset uses a handle that does not survive a fork."""

import os

from torch.utils.data import DataLoader


class Records:
    owner = os.getpid()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if os.getpid() != self.owner:
            raise OSError("the handle belongs to another process")
        return index


loader = DataLoader(Records(), num_workers=1, prefetch_factor=4, timeout=100, multiprocessing_context="fork")
assert [int(batch) for batch in loader] == [0, 1, 2, 3]
