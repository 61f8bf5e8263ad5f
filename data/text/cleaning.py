"""Text cleaning before tokenization, with a count of each change."""

import re
from collections.abc import Iterable, Iterator
from functools import partial

from . import DOCUMENT_SEPARATOR, TARGET_MARKER
from .chats import serialize_chat
from .readers import TextChunk
from .split_statistics import SplitStatistics


def to_mojibake(character: str) -> str:
    """Decode the character's UTF-8 as Windows-1252, which drops the bytes that it lacks."""
    return character.encode("utf-8").decode("cp1252", errors="ignore")


# Only sequences that are valid in no language. A general repair would damage „Fuß“ or «IRMÃ».
REPAIRABLE_CHARACTERS = "“”‘’„‚–—…•\u200a\u200báäçèéêíïñóôöúü"
MOJIBAKE_REPAIRS = {to_mojibake(character): character for character in REPAIRABLE_CHARACTERS}
MOJIBAKE_REPAIRS["â€\x9d"] = "”"  # the closing quote, where its last byte was not dropped
MOJIBAKE = re.compile("|".join(sorted(MOJIBAKE_REPAIRS, key=len, reverse=True)))
LONE_SURROGATE = re.compile("[\ud800-\udfff]")  # valid in JSON, but not in UTF-8


def encode_utf8(text: str, statistics: SplitStatistics, repair: bool) -> bytes:
    """Encode `text`, replacing lone surrogates and, if `repair` is set, mojibake."""
    if text.isascii():
        return text.encode()
    if repair and ("â" in text or "Ã" in text):
        text, repair_count = MOJIBAKE.subn(lambda match: MOJIBAKE_REPAIRS[match.group()], text)
        statistics.characters_repaired += repair_count
    try:
        return text.encode()
    except UnicodeEncodeError:
        text, replacement_count = LONE_SURROGATE.subn("\ufffd", text)
        statistics.surrogates_replaced += replacement_count
        return text.encode()


def clean_text(
    chunks: Iterable[TextChunk], statistics: SplitStatistics, *, repair: bool
) -> Iterator[bytes]:
    """Strip each document, drop the empty ones, and yield the rest as a split's file has them."""
    encode_chat_text = partial(encode_utf8, statistics=statistics, repair=repair)
    starts_document = True
    for content, ends_document in chunks:
        statistics.records_read += ends_document
        if isinstance(content, str):
            if starts_document:
                content = content.lstrip()
            if ends_document:
                content = content.rstrip()
            if starts_document and not content:
                statistics.empty_dropped += 1
                continue
            encoded = encode_utf8(content, statistics, repair)
            statistics.bytes += len(encoded)
            starts_document = ends_document
        else:
            serialized = serialize_chat(content, statistics, encode_chat_text)
            if serialized is None:
                continue
            encoded = serialized
            statistics.bytes += len(encoded) - encoded.count(TARGET_MARKER)
        if ends_document:
            statistics.stories += 1
            encoded += DOCUMENT_SEPARATOR
        yield encoded
