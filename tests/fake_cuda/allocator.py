"""A model of torch's caching allocator, with its default sizes.

It reserves large segments from the driver, and splits them into blocks for tensors. A freed block
is cached for reuse, so reserved memory exceeds allocated memory. The limit applies to reserved
memory, and a segment is released only when all of its blocks are free.
"""

from dataclasses import dataclass

import torch

MIB = 2**20
MAX_SMALL_SIZE = MIB  # tensors up to this size use a separate pool of segments


@dataclass(eq=False)
class Block:
    size: int
    is_small: bool
    previous: "Block | None" = None  # adjacent blocks in the segment
    next: "Block | None" = None


def round_up(size, multiple):
    return size + -size % multiple


def get_segment_size(size):
    if size <= MAX_SMALL_SIZE:
        return 2 * MIB
    if size < 10 * MIB:
        return 20 * MIB
    return round_up(size, 2 * MIB)


class CachingAllocator:
    def __init__(self, total, capacity, spec, stats):
        self.total, self.capacity, self.spec, self.stats = total, capacity, spec, stats
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self.max_allocated = stats.limit = capacity
        self.cached = []  # the free blocks
        self.pending_frees = []  # a tensor can be freed at any time, even within `allocate`

    def allocate(self, size):
        self.process_pending_frees()
        size, stats = round_up(max(size, 1), 512), self.stats
        stats.allocations += 1
        allocation_counts = [0, *stats.updates][self.spec.oom_after_updates :]
        if (
            allocation_counts
            and stats.allocations == allocation_counts[0] + self.spec.oom_at_allocation
        ):
            self.max_allocated = self.allocated
        if self.allocated + size > self.max_allocated:
            self.raise_out_of_memory(size)

        is_small = size <= MAX_SMALL_SIZE
        candidates = [b for b in self.cached if b.size >= size and b.is_small == is_small]
        if candidates:
            block = min(candidates, key=lambda block: block.size)
            self.cached.remove(block)
        else:
            block = self.reserve(get_segment_size(size), is_small)
        if block.size - size > (0 if is_small else MAX_SMALL_SIZE):  # split the block
            remainder = Block(block.size - size, is_small, block, block.next)
            if block.next:
                block.next.previous = remainder
            block.size, block.next = size, remainder
            self.cached.append(remainder)

        self.allocated += block.size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        stats.peak_allocated = max(stats.peak_allocated, self.allocated)
        stats.peak_reserved = max(stats.peak_reserved, self.reserved)
        return block

    def reserve(self, size, is_small):
        if self.reserved + size > self.stats.limit:
            self.empty_cache()
        if self.reserved + size > self.stats.limit:
            self.raise_out_of_memory(size)
        self.reserved += size
        return Block(size, is_small)

    def raise_out_of_memory(self, size):
        self.stats.oom_count += 1
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / MIB:.2f} MiB.")

    def free(self, block):
        self.allocated -= block.size
        self.pending_frees.append(block)

    def process_pending_frees(self):
        """Cache the freed blocks, merging each with adjacent free blocks."""
        while self.pending_frees:
            block = self.pending_frees.pop()
            if block.next in self.cached:
                self.cached.remove(block.next)
                merge_with_next(block)
            if block.previous in self.cached:
                merge_with_next(block.previous)
            else:
                self.cached.append(block)

    def empty_cache(self):
        self.process_pending_frees()
        for block in [b for b in self.cached if not b.previous and not b.next]:
            self.cached.remove(block)
            self.reserved -= block.size

    def set_fraction(self, fraction):
        if not 0 <= fraction <= 1:
            raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
        self.stats.limit = min(self.capacity, int(fraction * self.total))

    def reset_peaks(self):
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved


def merge_with_next(block):
    block.size, block.next = block.size + block.next.size, block.next.next
    if block.next:
        block.next.previous = block
