"""Shares memory between tensors that are never needed at the same time."""

from collections.abc import Iterable, Sequence

from kernwright.graph.passes.places import Storage


def shared_memory(uses: Sequence[Iterable[Storage]]) -> tuple[list[int], dict[Storage, int]]:
    """Given what each step touches, the bytes of each block of memory, and the block of each scratch storage.

    The largest are placed first, so that no block has to grow.
    """
    lives: dict[Storage, range] = {}
    for at, storages in enumerate(uses):
        for storage in storages:
            if storage.role == "scratch":
                lives[storage] = range(lives[storage].start if storage in lives else at, at + 1)
    sizes: list[int] = []
    #: For each block, one bit for each step at which it is taken.
    taken: list[int] = []
    blocks = {}
    for storage in sorted(lives, key=lambda storage: -storage.spec.nbytes):
        steps = ((1 << len(lives[storage])) - 1) << lives[storage].start
        block = next((block for block, busy in enumerate(taken) if not busy & steps), len(taken))
        if block == len(taken):
            sizes.append(storage.spec.nbytes)
            taken.append(0)
        taken[block] |= steps
        blocks[storage] = block
    return sizes, blocks
