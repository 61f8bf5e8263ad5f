"""The train/validation split, in whole segments: documents, chats, or chunks of a long text.

It is made before tokenization, so every vocabulary gets the same split, and a newly trained one
never sees validation text.
"""

from dataclasses import dataclass, field

import numpy as np

from .. import UserError
from .deduplication import MAX_OVERLAP, Comparison
from .holdout import MIN_UNSEEN_FRACTION, HoldoutSelector, is_usable
from .segments import CHUNK_BYTES, Segments, TextSpans
from .split_statistics import SplitStatistics

# A document is split into chunks if it exceeds both limits of any (fraction of the corpus, bytes).
LONG_DOCUMENT_BYTES = 32_000
LONG_DOCUMENT_LIMITS = ((0.01, LONG_DOCUMENT_BYTES), (0.2, 4_000), (0.5, 0))
MAX_CHUNK_BYTES = 4 * CHUNK_BYTES


@dataclass
class Split:
    text: TextSpans
    statistics: SplitStatistics = field(default_factory=SplitStatistics)

    def keep_segments(
        self, segments: Segments, is_kept: np.ndarray, is_removed: np.ndarray
    ) -> None:
        """Keep only some segments, and count those that deduplication removed."""
        self.text = segments.select_text(is_kept)
        self.statistics.stories = int(segments.starts_document[is_kept].sum())
        self.statistics.bytes = int(segments.sizes[is_kept].sum()) - self.statistics.stories
        self.statistics.duplicates_removed = int(segments.is_document[is_removed].sum())
        self.statistics.shared_bytes_removed = int(segments.sizes[is_removed].sum())


@dataclass
class SplitCorpus:
    train: Split
    validation: Split
    method: str  # meta.json's "split": "given", "stories" (whole documents) or "position" (chunks)
    overlap: float | None = None  # the fraction of validation text that is in training, if measured
    notes: list[str] = field(default_factory=list)  # for the user

    @property
    def has_chats(self) -> bool:
        return self.train.statistics.has_chats or self.validation.statistics.has_chats


def decontaminate(train: Split, validation: Split, exact_only: bool = False) -> SplitCorpus:
    """Remove from a given validation split its duplicates of training text."""
    queries = Segments(validation.text.path, LONG_DOCUMENT_BYTES)
    # Smaller training segments, so that boilerplate is recognized even within one short text.
    corpus = Segments(train.text.path, MAX_CHUNK_BYTES)
    comparison = Comparison(queries, np.arange(len(queries)), corpus, corpus.unique_indices)
    is_duplicate = comparison.is_duplicate & (not exact_only)
    if is_duplicate.any():
        compute_overlaps, is_template = comparison.index.compute_overlaps, comparison.is_template
        template_overlaps = compute_overlaps(is_template)
        if (
            np.average(template_overlaps, weights=queries.sizes) > MAX_OVERLAP
            and np.average(template_overlaps == 0, weights=queries.sizes) < MIN_UNSEEN_FRACTION
        ):
            # A split with templates throughout (logs, form letters, class labels) cannot be made
            # unseen. It loses only the segments that are mostly copies, boilerplate aside.
            copy_overlaps = compute_overlaps(comparison.is_seen & ~is_template)
            is_duplicate &= copy_overlaps > (1 - compute_overlaps(comparison.is_boilerplate)) / 2
    is_duplicate |= np.isin(queries.hashes, corpus.hashes)
    validation.keep_segments(queries, ~is_duplicate, is_duplicate)
    return SplitCorpus(train, validation, "given", comparison.measure_overlap(~is_duplicate))


def select_given_split(train: Split, validation: Split, exact_only: bool = False) -> SplitCorpus:
    """Decontaminate a given validation split. If too little of it is left, hold out another."""
    corpus = decontaminate(train, validation, exact_only)
    removed_bytes = validation.statistics.shared_bytes_removed
    given_bytes = validation.statistics.bytes + removed_bytes
    if is_usable(validation.statistics.bytes, given_bytes):
        return corpus
    corpus = split_train_validation(train, deduplicate=True)
    corpus.notes.append(
        f"The given validation split was left out, because {removed_bytes / given_bytes:.0%} of it "
        "duplicates training text. Part of the training text was held out instead. To validate on "
        "the given split as it is, pass --verbatim."
    )
    return corpus


def index_segments(split: Split) -> Segments:
    total_bytes = split.text.path.stat().st_size
    limits = (max(fraction * total_bytes, size) for fraction, size in LONG_DOCUMENT_LIMITS)
    # A large text has about 1,000 chunks or more, and a small one at least 40.
    chunk_bytes = min(max(total_bytes // 1000, CHUNK_BYTES), MAX_CHUNK_BYTES)
    chunk_bytes = min(chunk_bytes, max(total_bytes // 40, 4))
    return Segments(split.text.path, min(limits), chunk_bytes)


def split_train_validation(train: Split, deduplicate: bool) -> SplitCorpus:
    """Hold out part of `train`. Exact duplicates always end on the same side."""
    segments = index_segments(train)
    selector = HoldoutSelector(segments)
    if deduplicate:
        is_held_out, is_validated, overlap = selector.select_unseen_holdout()
    else:
        is_held_out = is_validated = selector.select_segments(selector.draw_candidates())
        overlap = None
    if not is_validated.any():
        raise UserError(
            "the text is too short, or repeats itself too much, to both train and validate on. "
            "Add other text, or give some with --validation."
        )

    is_validated = is_validated[segments.first_occurrence]
    is_held_out = is_held_out[segments.first_occurrence]
    validation = Split(train.text)
    validation.keep_segments(segments, is_validated, is_removed=np.zeros_like(is_validated))
    train.keep_segments(segments, ~is_held_out, is_removed=is_held_out & ~is_validated)
    method = "stories" if segments.is_document[is_validated].all() else "position"
    return SplitCorpus(train, validation, method, overlap)
