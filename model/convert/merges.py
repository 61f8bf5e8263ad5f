"""BPE merge lists. tiktoken has none: it merges the adjacent pair that forms the lowest token ID.

tokenizer.json and GGUF need the list. They write each byte of a token as a printable character,
which this package calls the token's byte-level text.
"""

from itertools import pairwise

from gguf.vocab import bytes_to_unicode

from ..tokenizer import Tokenizer

BYTE_TO_CHARACTER = bytes_to_unicode()
CHARACTER_TO_BYTE = {ord(character): byte for byte, character in BYTE_TO_CHARACTER.items()}


def encode_byte_level(token_bytes: bytes) -> str:
    return token_bytes.decode("latin-1").translate(BYTE_TO_CHARACTER)


def decode_byte_level(text: str) -> bytes:
    return text.translate(CHARACTER_TO_BYTE).encode("latin-1")


def filter_reachable(tokenizer: Tokenizer, texts: list[str]) -> list[str]:
    """Drop each byte-level text that contains an added token. Added tokens are matched before
    BPE runs, so no merge can produce such a text."""
    for added_token in tokenizer.added_tokens:
        added_text = encode_byte_level(added_token.encode())
        texts = [text for text in texts if added_text not in text]
    return texts


def list_merged_tokens(tokenizer: Tokenizer) -> list[str]:
    """Return the byte-level text of each token that a merge produces, in the order of their IDs."""
    texts = [encode_byte_level(piece) for piece in tokenizer.pieces if len(piece) > 1]
    return filter_reachable(tokenizer, texts)


def compute_merges(tokenizer: Tokenizer) -> list[list[str]]:
    """Return the pair that forms each token: run BPE on its bytes until two parts remain."""
    ranks = {text: rank for rank, text in enumerate(list_merged_tokens(tokenizer))}
    merges = []
    for text in ranks:
        parts = list(text)
        while len(parts) > 2:
            pair_ranks = [ranks.get(left + right, len(ranks)) for left, right in pairwise(parts)]
            index = pair_ranks.index(min(pair_ranks))
            parts[index : index + 2] = [parts[index] + parts[index + 1]]
        merges.append(parts)
    return merges


def matches_merges(tokenizer: Tokenizer, merges: list[list[str]]) -> bool:
    """Return whether `compute_merges` gives `merges`, in less time than computing them takes."""
    reachable = set(filter_reachable(tokenizer, [left + right for left, right in merges]))
    merges = [[left, right] for left, right in merges if left + right in reachable]
    merged_tokens = [left + right for left, right in merges]
    if merged_tokens != list_merged_tokens(tokenizer):
        return False
    ranks = dict.fromkeys(BYTE_TO_CHARACTER.values(), -1)
    ranks.update({text: rank for rank, text in enumerate(merged_tokens)})
    for rank, (left, right) in enumerate(merges):
        if ranks[left] > rank or ranks[right] > rank:
            return False
        # Undo the merges on both sides of the pair's boundary, highest rank first. At no stage may
        # a merge of lower rank span the boundary, since BPE would apply that one instead.
        while len(left + right) > 2:
            if ranks[left] > ranks[right]:
                rank_limit = ranks[left]
                left = merges[ranks[left]][1]
            else:
                rank_limit = ranks[right] + 1  # at equal rank, BPE merges the leftmost pair first
                right = merges[ranks[right]][0]
            if ranks.get(left + right, rank_limit) < rank_limit:
                return False
    return True
