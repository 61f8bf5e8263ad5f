"""Deduplication: finding the validation text that also occurs in the training split.

The rule: a segment is a duplicate if over a tenth of its shingles occur in the training text, not
counting boilerplate, which is text that most segments have.
"""

from functools import cached_property

import numpy as np

from .segments import Segments
from .shingles import ShingleIndex

MAX_OVERLAP = 0.1
MAX_COPY_COUNT = 5  # text in more distinct segments is a template, not a copy


class Comparison:
    """Compares some segments of `queries` with the segments of `corpus` at `corpus_indices`. The
    two may be one file, and the queries may be among those segments."""

    def __init__(
        self,
        queries: Segments,
        query_indices: np.ndarray,
        corpus: Segments,
        corpus_indices: np.ndarray,
    ) -> None:
        self.query_indices, self.corpus, self.corpus_indices = query_indices, corpus, corpus_indices
        self.queries_are_in_corpus = queries is corpus and query_indices[0] in corpus_indices
        self.index = ShingleIndex(queries, query_indices, corpus.sizes[corpus_indices].sum())
        self.frequencies = self.index.count_segments(corpus, corpus_indices)

        self.is_boilerplate = self.frequencies > len(corpus_indices) / 2
        if self.is_boilerplate.any():  # `is_template` takes a pass over the corpus
            self.is_boilerplate &= self.is_template
        self.is_seen = self.frequencies > int(self.queries_are_in_corpus)
        self.is_seen &= ~self.is_boilerplate
        self.is_duplicate = self.index.compute_overlaps(self.is_seen) > MAX_OVERLAP

    @cached_property
    def is_template(self) -> np.ndarray:
        """Whether each shingle is in over MAX_COPY_COUNT distinct segments."""
        content_hashes = self.corpus.content_hashes[self.corpus_indices]
        repeats = np.delete(self.corpus_indices, np.unique(content_hashes, return_index=True)[1])
        return self.frequencies - self.index.count_segments(self.corpus, repeats) > MAX_COPY_COUNT

    def measure_overlap(self, is_validated: np.ndarray) -> float:
        """Return the overlap of the validated queries, boilerplate included, with the corpus once
        they have been removed from it."""
        frequencies = self.frequencies
        if self.queries_are_in_corpus:
            validated = np.sort(self.query_indices[is_validated])
            frequencies = frequencies - self.index.count_segments(self.corpus, validated)
        overlaps = self.index.compute_overlaps(frequencies > 0)
        sizes = self.index.sizes[is_validated]
        return float(overlaps[is_validated] @ sizes / max(sizes.sum(), 1))

    def find_groups(self, is_link: np.ndarray, min_similarity: float) -> list[np.ndarray]:
        """Return groups of segment indices, in the order of the queries. A group is a query and, if
        that is a duplicate, each segment with which it shares enough of the shingles that `is_link`
        marks: over `min_similarity` of the query's marked ones, or of all the segment's."""
        index, query_count = self.index, len(self.query_indices)
        # A shingle stands for the first duplicate that has it, so no inverted index is needed.
        is_shared = is_link[index.ids] & self.is_duplicate[index.queries]
        first_queries = np.full(len(index.hashes), query_count)
        np.minimum.at(first_queries, index.ids[is_shared], index.queries[is_shared])
        seen_counts = np.bincount(index.queries[is_shared], minlength=query_count)

        batch_pairs = []  # a pair is `query * len(self.corpus) + segment index`
        for segments, ids, window_counts in index.search_corpus(self.corpus, self.corpus_indices):
            is_shared = first_queries[ids] < query_count
            pairs = (first_queries[ids] * len(self.corpus) + segments)[is_shared]
            pairs, rows, shared_counts = np.unique(pairs, return_index=True, return_counts=True)
            counts = np.minimum(
                seen_counts[pairs // len(self.corpus)], window_counts[is_shared][rows]
            )
            batch_pairs.append(pairs[shared_counts > min_similarity * counts])
        queries, segments = np.divmod(np.sort(np.concat(batch_pairs)), len(self.corpus))
        similar_segments = np.split(segments, queries.searchsorted(np.arange(1, query_count)))

        groups, is_grouped = [], np.zeros(len(self.corpus), bool)
        for segment, similar in zip(self.query_indices, similar_segments, strict=True):
            if not is_grouped[segment]:
                groups.append(np.append(segment, similar[similar != segment]))
                is_grouped[similar] = True
        return groups
