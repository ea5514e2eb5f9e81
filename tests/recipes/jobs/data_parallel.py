"""One process on two GPUs, which never returns from setting NCCL up."""

import ctypes

import cards

nccl = ctypes.CDLL("./libnccl.so.2")


def replicate():
    nccl.ncclCommInitAll()


cards.use(0, 1, utilisation=0, watts=60)
replicate()
