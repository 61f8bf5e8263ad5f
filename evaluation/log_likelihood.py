"""The log-likelihood of continuations given their contexts, on which most benchmarks are scored."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import batched, groupby

import torch
from torch import Tensor, nn

from evaluation.fused_loss import remove_head
from evaluation.prefix_tree import build_prefix_trees, forward_tree
from model.factory import Model

LOGIT_CHUNK_SIZE = 512  # positions whose log-probabilities over the vocabulary are held at once
TokenIds = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """A model input. Its last `len(targets)` positions predict the targets."""

    inputs: TokenIds
    targets: TokenIds


@dataclass(frozen=True)
class WindowScore:
    window: Window
    log_likelihood: float
    is_greedy: bool  # whether every target is the argmax at its position


def split_into_windows(
    context: list[int], continuation: list[int], context_length: int
) -> list[Window]:
    """Return windows that predict each token of `continuation` once, from the latest tokens."""
    tokens, windows = (*context, *continuation), []
    for start in range(len(context), len(tokens), context_length):
        end = min(start + context_length, len(tokens))
        inputs = tokens[max(0, end - 1 - context_length) : end - 1]
        windows.append(Window(inputs, targets=tokens[start:end]))
    return windows


def group_by_inputs(windows: list[Window]) -> dict[TokenIds, list[Window]]:
    """Single-token choices have the same inputs, so they need only one forward pass."""
    groups = defaultdict(list)
    for window in dict.fromkeys(windows):
        groups[window.inputs].append(window)
    return groups


@torch.no_grad()
def score_windows(
    model: Model, windows: list[Window], device: torch.device, batch_size: int
) -> Iterator[WindowScore]:
    """Score each distinct window by a plain `model(inputs)`, with no cache and no padding."""
    groups = group_by_inputs(windows)
    for length, same_length_inputs in groupby(sorted(groups, key=len), key=len):
        for batch in batched(same_length_inputs, batch_size):
            logits = model(torch.tensor(batch, device=device)).flatten(0, 1)
            rows_by_window = {
                window: list(range(index * length, (index + 1) * length))
                for index, inputs in enumerate(batch)
                for window in groups[inputs]
            }
            yield from score_targets(logits, nn.Identity(), rows_by_window)


@torch.no_grad()
def score_windows_with_prefix_sharing(
    model: Model, windows: list[Window], device: torch.device
) -> Iterator[WindowScore]:
    """As `score_windows`, for an unmodified model. Only the targets' positions get logits."""
    groups, backbone = group_by_inputs(windows), remove_head(model)
    for tree in build_prefix_trees(map(list, sorted(groups))):
        hidden_states = forward_tree(backbone, tree, device)
        rows_by_window = {
            window: path
            for path in tree.paths
            for window in groups[tuple(tree.tokens[node] for node in path)]
        }
        yield from score_targets(hidden_states, model.lm_head, rows_by_window)


def score_targets(
    outputs: Tensor, head: Callable[[Tensor], Tensor], rows_by_window: dict[Window, list[int]]
) -> Iterator[WindowScore]:
    """Score windows from the rows of `outputs` that belong to their inputs.

    `head` maps rows of `outputs` to logits, and is called once for each row that has a target.
    """
    target_rows: list[int] = []
    target_ids: list[int] = []
    for window, rows in rows_by_window.items():
        target_rows += rows[-len(window.targets) :]
        target_ids += window.targets
    unique_rows, row_indices = torch.tensor(target_rows).unique(return_inverse=True)
    targets = torch.tensor(target_ids)

    log_probabilities = torch.empty(len(targets), dtype=torch.float64)
    is_argmax = torch.empty(len(targets), dtype=torch.bool)
    for chunk_index, chunk_rows in enumerate(unique_rows.split(LOGIT_CHUNK_SIZE)):
        logits = head(outputs[chunk_rows]).float()
        in_chunk = row_indices // LOGIT_CHUNK_SIZE == chunk_index
        offsets, chunk_targets = row_indices[in_chunk] % LOGIT_CHUNK_SIZE, targets[in_chunk]
        log_probabilities[in_chunk] = logits.log_softmax(-1)[offsets, chunk_targets].cpu().double()
        is_argmax[in_chunk] = logits.argmax(dim=-1).cpu()[offsets] == chunk_targets

    start = 0
    for window in rows_by_window:
        end = start + len(window.targets)
        log_likelihood = log_probabilities[start:end].sum().item()
        yield WindowScore(window, log_likelihood, is_greedy=bool(is_argmax[start:end].all()))
        start = end
