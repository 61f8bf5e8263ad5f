"""Model inspection: the top alternatives to each generated token, and attention maps."""

__lazy_modules__ = ["matplotlib.figure", "matplotlib.font_manager"]

import heapq
import unicodedata
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager, get_font
from torch import Tensor

from . import UserError
from .factory import Model
from .fast import copy_with_shared_weights
from .generation.engine import Engine
from .runtime.atomic_write import atomic_write
from .sampling import truncate_to_context
from .storyteller import Story, Storyteller
from .tokenizer import Tokenizer

ALTERNATIVE_COUNT = 5
SEARCH_WIDTH = 4 * ALTERNATIVE_COUNT  # bounds the search for characters of several tokens
TERMINAL_COLUMNS = 80
TOKEN_COLUMNS = 14
MAX_LABEL_CHARACTERS = 16
LAYERS_PER_COLUMN_LABELS = 6  # a tall figure repeats its column labels
Alternative = tuple[str, float]  # the displayed text, and its probability


def group_by_character(tokenizer: Tokenizer, tokens: list[int]) -> Iterator[list[int]]:
    """Split `tokens` at character boundaries: a Chinese character can take three tokens."""
    group: list[int] = []
    for token in tokens:
        group.append(token)
        if is_complete_utf8(tokenizer, group):
            yield group
            group = []


def is_complete_utf8(tokenizer: Tokenizer, tokens: list[int]) -> bool:
    try:
        b"".join(tokenizer.pieces[token] for token in tokens).decode()
    except UnicodeDecodeError as error:  # no further token can complete an invalid sequence
        return error.reason != "unexpected end of data"
    return True


def format_tokens(tokenizer: Tokenizer, tokens: list[int]) -> str:
    """Return the tokens' text on one line, with a dot for a space and control codes escaped."""
    names = tokenizer.special_token_names | {tokenizer.end_of_text: "<end>"}
    encoded = b"".join(tokenizer.pieces[token] or names.get(token, "").encode() for token in tokens)
    text = encoded.decode(errors="backslashreplace").replace(" ", "·")
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class NextTokenDistribution:
    """The model's probabilities after one window, and after short continuations of it."""

    def __init__(self, engine: Engine, window: list[int], context_length: int) -> None:
        self.engine = engine
        self.window = window
        self.context_length = context_length
        self.probs_by_prefix: dict[tuple[int, ...], Tensor] = {}

    def get_probs(self, prefix: tuple[int, ...]) -> Tensor:
        if prefix not in self.probs_by_prefix:
            window = truncate_to_context([*self.window, *prefix], self.context_length)
            self.probs_by_prefix[prefix] = self.engine.compute_next_logits(window).softmax(dim=-1)
        return self.probs_by_prefix[prefix]

    def find_alternatives(self, tokenizer: Tokenizer) -> list[Alternative]:
        """Best-first search for the most probable continuations that are complete characters."""
        heap: list[tuple[float, list[int]]] = [(-1.0, [])]
        alternatives: list[Alternative] = []
        while heap and len(alternatives) < ALTERNATIVE_COUNT:
            negated_probability, tokens = heapq.heappop(heap)
            if tokens and is_complete_utf8(tokenizer, tokens):
                is_eos = len(tokens) == 1 and tokens[0] in tokenizer.eos_token_ids
                if tokenizer.decode(tokens) or is_eos:  # skip invalid bytes
                    alternatives.append((format_tokens(tokenizer, tokens), -negated_probability))
            elif len(self.probs_by_prefix) < SEARCH_WIDTH or tuple(tokens) in self.probs_by_prefix:
                probs, token_ids = self.get_probs(tuple(tokens)).topk(SEARCH_WIDTH)
                for probability, token in zip(probs.tolist(), token_ids.tolist(), strict=True):
                    heapq.heappush(heap, (negated_probability * probability, [*tokens, token]))
        return alternatives


@torch.no_grad()
def get_top_alternatives(
    generator: Storyteller, completion: Story
) -> Iterator[tuple[Alternative, list[Alternative]]]:
    """Yield each generated token, with the most probable alternatives at its position.

    The probabilities are the model's own, before temperature or any filter.
    """
    tokenizer, engine = generator.tokenizer, generator.get_engine()
    context_length = generator.config.context_length
    window = truncate_to_context(generator.encode(completion.prompt), context_length)
    for group in group_by_character(tokenizer, completion.tokens):
        distribution = NextTokenDistribution(engine, window, context_length)
        probability = 1.0
        for index, token in enumerate(group):
            probability *= distribution.get_probs(tuple(group[:index]))[token].item()
            window = truncate_to_context([*window, token], context_length)
        text = format_tokens(tokenizer, group)
        yield (text, probability), distribution.find_alternatives(tokenizer)
    if completion.ended:  # the probability of ending, by any EOS token
        distribution = NextTokenDistribution(engine, window, context_length)
        probability = distribution.get_probs(())[list(tokenizer.eos_token_ids)].sum().item()
        yield ("<end>", probability), distribution.find_alternatives(tokenizer)


def get_display_width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def format_alternatives(generator: Storyteller, completion: Story) -> str:
    lines = [f"{'Token':<{TOKEN_COLUMNS}} Prob | Most probable tokens (· is a space)"]
    for (text, probability), alternatives in get_top_alternatives(generator, completion):
        while get_display_width(text) > TOKEN_COLUMNS:
            text = text[:-2] + "…"
        padding = " " * (TOKEN_COLUMNS - get_display_width(text))
        line = f"{text}{padding} {probability:4.0%} |"
        for alternative_text, alternative_probability in alternatives:
            cell = f" {alternative_text} {alternative_probability:.0%} "
            if get_display_width(line + cell) > TERMINAL_COLUMNS:
                break
            line += cell
        lines.append(line.rstrip())
    return "\n".join(lines)


@torch.no_grad()
def attention_maps(model: Model, tokens: list[int]) -> Tensor:
    """Return the attention weights of every layer and head, (layers, H, T, T).

    `attend` returns weights @ values. So, however it has been edited, it returns its weights when
    the values are the identity matrix.
    """
    maps = []

    def record_weights(
        attend: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        length, head_width = value.shape[-2:]
        identity = torch.eye(length, length + -length % head_width).to(value)
        column_blocks = [
            attend(query, key, columns.expand_as(value), *args, **kwargs)
            for columns in identity.split(head_width, dim=1)
        ]
        maps.append(torch.cat(column_blocks, dim=-1)[0, :, :, :length])
        return attend(query, key, value, *args, **kwargs)

    copy: Any = copy_with_shared_weights(model).eval()
    for block in getattr(copy, "blocks", ()):
        block.attention.attend = partial(record_weights, block.attention.attend)
    copy(torch.tensor([tokens], device=next(model.parameters()).device))
    if not maps:
        raise UserError("This model never calls `attend`, so it has no attention weights.")
    return torch.stack(maps).float().cpu()


def draw_attention(path: str | Path, maps: Tensor, tokenizer: Tokenizer, tokens: list[int]) -> None:
    """Write a PNG with a heatmap for each head of each layer."""
    labels, fonts = select_fonts(build_token_labels(tokenizer, tokens))
    style: Any = {"fontsize": 8, "fontfamily": fonts, "parse_math": False, "usetex": False}

    layer_count, head_count, length, _ = maps.shape
    side_inches = max(1.6, 0.125 * length + 0.3)
    size = (head_count * side_inches + 1.6, layer_count * side_inches + 1.6)
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(
        "Attention weights (darker is higher)\nrows: queries; columns: keys", fontsize=11
    )
    for layer, row in enumerate(figure.subplots(layer_count, head_count, squeeze=False)):
        has_column_labels = (layer_count - 1 - layer) % LAYERS_PER_COLUMN_LABELS == 0
        column_labels = labels if has_column_labels else []
        for head, axes in enumerate(row):
            row_labels = labels if head == 0 else []
            axes.imshow(maps[layer, head].numpy(), cmap="Blues", vmin=0, vmax=1, aspect="auto")
            axes.set_title(f"layer {layer + 1}, head {head + 1}", fontsize=10)
            axes.set_yticks(range(len(row_labels)), row_labels, **style)
            axes.set_xticks(range(len(column_labels)), column_labels, rotation=90, **style)
    with atomic_write(Path(path)) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=100)


def build_token_labels(tokenizer: Tokenizer, tokens: list[int]) -> list[str]:
    """Return a label for each token. The tokens of one character are numbered: 1/3, 2/3, 3/3."""
    labels = []
    for group in group_by_character(tokenizer, tokens):
        text = format_tokens(tokenizer, group)
        if len(group) == 1:
            labels.append(text)
        else:
            labels += [f"{text} {index + 1}/{len(group)}" for index in range(len(group))]
    labels += [format_tokens(tokenizer, [token]) for token in tokens[len(labels) :]]
    return [
        label if len(label) <= MAX_LABEL_CHARACTERS else label[: MAX_LABEL_CHARACTERS - 1] + "…"
        for label in labels
    ]


def select_fonts(labels: list[str]) -> tuple[list[str], list[str]]:
    """Return the labels, and the installed fonts that cover their characters.

    A character with no glyph in any font is replaced by its code point.
    """
    missing_chars, fonts = set("".join(labels)), []
    for font in sorted(fontManager.ttflist, key=lambda font: font.name != "DejaVu Sans"):
        if not missing_chars:
            break
        if "Last" in font.name or not Path(font.fname).exists():  # Last Resort has only boxes
            continue
        face = get_font(font.fname)
        if covered_chars := {char for char in missing_chars if face.get_char_index(ord(char))}:
            missing_chars -= covered_chars
            fonts.append(font.name)
    code_points = {ord(char): f"<{ord(char):04X}>" for char in missing_chars}
    return [label.translate(code_points) for label in labels], fonts
