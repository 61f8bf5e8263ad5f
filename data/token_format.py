"""The file names and data types of a token directory, shared by its writer and its readers."""

import json
from pathlib import Path

# A directory gets the lowest format number that no earlier release would misread.
FORMAT = 1
CHAT_FORMAT = 2  # has chats, or an imported vocabulary
EXTENDED_VOCABULARY_FORMAT = 3  # has several EOS tokens, added tokens or template variables
FORMATS = (FORMAT, CHAT_FORMAT, EXTENDED_VOCABULARY_FORMAT)
FORMAT_2_VOCABULARY_KEYS = {
    "pattern",
    "tokens",
    "end_of_text",
    "start_of_text",
    "special",
    "chat_template",
}

TRAIN_FILE = "train.bin"
VALIDATION_FILE = "val.bin"
META_FILE = "meta.json"
VOCABULARY_FILE = "vocabulary.json"
TOKEN_DTYPE = "<u2"  # little-endian uint16: GPT-2's 50,257 token IDs fit in two bytes
DEFAULT_DIRECTORY = Path("data/tokens")

# If meta.json has "chats": true, each token also has a byte of flags in a mask file.
TRAIN_MASK_FILE = "train.mask"
VALIDATION_MASK_FILE = "val.mask"
MASK_DTYPE = "u1"
LOSS_MASK_BIT = 1  # a loss target: a reply, its closing token, or any token of a plain document
DOCUMENT_START_BIT = 2  # the first token of a chat or a plain document
# The first token of an exchange, which is a user's turn and the replies to it. The tokens before a
# chat's first exchange are its preamble: the BOS token and the system prompt.
EXCHANGE_START_BIT = 4


def select_format(has_chats: bool, vocabulary: str) -> int:
    """Return meta.json's "format". `vocabulary` is the text of vocabulary.json."""
    keys = json.loads(vocabulary).keys()
    if not keys <= FORMAT_2_VOCABULARY_KEYS:
        return EXTENDED_VOCABULARY_FORMAT
    if has_chats or "end_of_text" in keys:
        return CHAT_FORMAT
    return FORMAT
