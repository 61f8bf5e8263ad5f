"""Choosing the segments to hold out, for a corpus that has no validation split of its own."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .deduplication import MAX_COPY_COUNT, MAX_OVERLAP, Comparison
from .segments import Segments

VALIDATION_FRACTION = 0.05
MAX_VALIDATION_FRACTION = 0.1  # for a small corpus, to reach MIN_VALIDATION_BYTES
MIN_VALIDATION_BYTES = 8_000  # about 2,000 tokens
MAX_VALIDATION_BYTES = 20_000_000  # these two are about the size of TinyStories' validation split
MAX_VALIDATION_SEGMENTS = 20_000
EXTRA_CANDIDATE_COUNT = 20  # for the segments that are too large to fit
GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # 2**64 / phi: its multiples are evenly spread

CANDIDATE_RATIO = 3  # candidates for each segment needed, so that duplicates can be skipped
MIN_SIMILARITY = 1 / 3  # of two near-duplicates
MAX_GROUP_FRACTION = 0.3  # of the corpus: enough for one answer out of four
MIN_UNSEEN_FRACTION = 0.1  # a smaller part of a validation split does not represent it


def is_usable(unseen_bytes: float, validation_bytes: float) -> bool:
    """Return whether the unseen part of a validation split can be used instead of all of it."""
    return unseen_bytes >= min(MIN_UNSEEN_FRACTION * validation_bytes, MIN_VALIDATION_BYTES / 2)


class Holdout(NamedTuple):
    """The arrays have an entry for each segment, but only first occurrences are marked."""

    is_held_out: np.ndarray  # validated on, or removed
    is_validated: np.ndarray
    overlap: float


class HoldoutSelector:
    """Holds out segments, in a pseudorandom order, until they reach `target_bytes`."""

    def __init__(self, segments: Segments) -> None:
        self.segments = segments
        self.total_bytes = segments.sizes.sum()
        # Exact duplicates always stay together, so a segment costs the bytes of all its copies.
        self.costs = np.bincount(segments.first_occurrence, segments.sizes, len(segments))
        # A document's sort key is its hash, so the order of the input does not matter. Chunks are
        # drawn evenly from all over their text.
        indices = segments.unique_indices
        even_keys = np.arange(1, len(indices) + 1, dtype=np.uint64) * GOLDEN_RATIO
        sort_keys = np.where(segments.is_document[indices], segments.hashes[indices], even_keys)
        self.draw_order = indices[sort_keys.argsort()]

        self.max_bytes = MAX_VALIDATION_FRACTION * self.total_bytes
        self.min_bytes = min(MIN_VALIDATION_BYTES, self.max_bytes)
        self.target_bytes = min(
            max(VALIDATION_FRACTION * self.total_bytes, self.min_bytes), MAX_VALIDATION_BYTES
        )
        # A corpus that is mostly one repeated record must keep its other records for training.
        self.max_distinct_bytes = MAX_VALIDATION_FRACTION * segments.sizes[indices].sum()

    def draw_candidates(self, ratio: int = 1) -> np.ndarray:
        """Return `ratio` times as many segments as the validation split needs."""
        indices = self.draw_order[: ratio * MAX_VALIDATION_SEGMENTS]
        costs = self.costs[indices].clip(max=self.target_bytes / 4)  # a large one may not fit
        count = costs.cumsum().searchsorted(ratio * self.target_bytes)
        return indices[: count + EXTRA_CANDIDATE_COUNT]

    def is_enough(self, byte_count: float) -> bool:
        return is_usable(byte_count, min(self.target_bytes, self.max_distinct_bytes))

    def select_groups(self, groups: list[np.ndarray], target_bytes: float) -> np.ndarray:
        """Hold out each group that fits, in order. Return whether each segment is held out."""
        is_held_out = np.zeros(len(self.segments), bool)
        distinct_bytes = held_out_bytes = 0
        # Each pass has a goal for distinct bytes and a budget for held-out bytes. The later ones
        # apply only if validation is still far too small.
        passes = (
            (target_bytes, 1.1 * target_bytes),
            (self.min_bytes / 2, 0.2 * self.total_bytes),
            (1, 0.75 * self.total_bytes),
        )
        for goal_bytes, budget_bytes in passes:
            goal_bytes = min(goal_bytes, self.max_distinct_bytes)
            for group in groups[:MAX_VALIDATION_SEGMENTS]:
                if distinct_bytes >= goal_bytes and self.is_enough(held_out_bytes):
                    break
                added = group[~is_held_out[group]]
                cost = self.costs[added].sum()
                if held_out_bytes + cost <= budget_bytes:
                    is_held_out[added] = True
                    distinct_bytes += self.segments.sizes[added].sum()
                    held_out_bytes += cost
        return is_held_out

    def select_segments(self, indices: np.ndarray) -> np.ndarray:
        return self.select_groups(list(indices[:, None]), self.target_bytes)

    def hold_out_groups(self, groups: list[np.ndarray], target_bytes: float) -> Holdout | None:
        """Hold out some of `groups`, or return None if none fits. Remove the members that still
        duplicate training text only if that brings the overlap down to MAX_OVERLAP."""
        segments, costs = self.segments, self.costs
        groups = [  # a large group is held out only if it is one text, not a template's instances
            group
            for group in groups
            if costs[group].sum() <= MAX_GROUP_FRACTION * self.total_bytes
            or len(set(segments.content_hashes[group])) <= MAX_COPY_COUNT
        ]
        is_held_out = self.select_groups(groups, target_bytes)
        held_out = np.flatnonzero(is_held_out)
        if len(held_out) == 0:
            return None
        remainder = np.setdiff1d(segments.unique_indices, held_out)
        comparison = Comparison(segments, held_out, segments, remainder)
        overlap = comparison.measure_overlap(is_held_out[held_out])
        is_validated = is_held_out.copy()
        is_validated[held_out] = ~comparison.is_duplicate
        reduced_overlap = comparison.measure_overlap(is_validated[held_out])
        if (
            reduced_overlap <= MAX_OVERLAP < overlap
            and self.is_enough(costs[is_validated].sum())
            and costs[is_held_out & ~is_validated].sum() <= self.max_bytes
        ):
            return Holdout(is_held_out, is_validated, reduced_overlap)
        return Holdout(is_held_out, is_held_out, overlap)

    def iter_attempts(self, comparison: Comparison) -> Iterator[Holdout | None]:
        """Yield holdouts of the candidates in `comparison`, the least disruptive first."""
        candidates = comparison.query_indices
        unseen = candidates[~comparison.is_duplicate]
        if len(unseen) >= len(candidates) / CANDIDATE_RATIO:
            yield self.hold_out_candidates(comparison, unseen)
        else:
            # Near-duplicates go to validation together.
            groups = comparison.find_groups(comparison.is_seen, MIN_SIMILARITY)
            yield self.hold_out_groups(groups, self.target_bytes)
            # A text that is assembled from many others takes all of them out of training. Few of
            # those are unseen themselves, so more is held out.
            groups = comparison.find_groups(comparison.is_seen & ~comparison.is_template, 0)
            yield self.hold_out_groups(groups, min(2 * self.target_bytes, self.max_bytes / 1.1))
        yield self.hold_out_candidates(comparison, candidates)

    def hold_out_candidates(self, comparison: Comparison, indices: np.ndarray) -> Holdout:
        is_held_out = self.select_segments(indices)
        overlap = comparison.measure_overlap(is_held_out[comparison.query_indices])
        return Holdout(is_held_out, is_held_out, overlap)

    def select_unseen_holdout(self) -> Holdout:
        """Return the first attempt with at most MAX_OVERLAP, or else the one with the least."""
        segments, candidates = self.segments, self.draw_candidates(CANDIDATE_RATIO)
        comparison = Comparison(segments, candidates, segments, segments.unique_indices)
        attempts = []
        for holdout in filter(None, self.iter_attempts(comparison)):
            attempts.append(holdout)
            if holdout.is_validated.any() and holdout.overlap <= MAX_OVERLAP:
                break
        # Of equal ones the last is taken, which is the plain draw.
        return min(reversed(attempts), key=lambda item: (not item.is_validated.any(), item.overlap))
