"""Turn TinyStories into chats that ask for a story with three given words.

docs/fine-tuning.md fine-tunes SmolLM2-135M on the result. The three words are the rarest of the
story's first two sentences: the model cannot guess them, so it must learn to copy them.
"""

import argparse
import json
import random
import re
from collections import Counter
from pathlib import Path

import pyarrow.parquet

WORD_COUNT = 3
STEM_LENGTH = 4  # words that share this many first letters count as forms of one word
MAX_OPENING_CHARACTERS = 150
# A story in this range is a reply as a whole. Of a longer one, only the opening is.
MIN_STORY_CHARACTERS, MAX_STORY_CHARACTERS = 300, 620
CHAT_COUNT = 500
# An opening gives the same practice with the words as a story, for a third of the tokens.
OPENINGS_PER_CHAT = 4

Message = dict[str, str]


def get_opening(story: str) -> str:
    """Return the first two sentences."""
    return " ".join(re.split(r"(?<=[.!?])\s+", story)[:2])


def select_words(story: str, word_counts: Counter[str]) -> list[str]:
    """Return the rarest words of the opening, in the story's order."""
    words = re.findall(r"\b[a-z]{3,}(?=[ .,!])", get_opening(story))
    distinct_words = list({word[:STEM_LENGTH]: word for word in words}.values())
    rarest_words = sorted(distinct_words, key=lambda word: word_counts[word])[:WORD_COUNT]
    return [word for word in distinct_words if word in rarest_words]


def build_exchange(verb: str, reply: str, word_counts: Counter[str]) -> list[Message]:
    first, second, third = select_words(reply, word_counts)
    prompt = f"{verb} a story with the words {first}, {second} and {third}."
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def build_chats(stories: list[str]) -> list[list[Message]]:
    """Each chat has several exchanges, which teaches the model to answer the latest request."""
    word_counts = Counter(re.findall(r"\w+", " ".join(stories)))

    def is_usable(story: str) -> bool:
        opening = get_opening(story)
        has_words = len(select_words(story, word_counts)) == WORD_COUNT
        return has_words and len(opening) < MAX_OPENING_CHARACTERS and '"' not in opening

    def get_max_word_count(story: str) -> int:
        return max(word_counts[word] for word in select_words(story, word_counts))

    stories = sorted(filter(is_usable, stories), key=get_max_word_count)
    short_stories = [s for s in stories if MIN_STORY_CHARACTERS < len(s) < MAX_STORY_CHARACTERS]
    long_stories = [story for story in stories if len(story) >= MAX_STORY_CHARACTERS]
    openings = [get_opening(story) for story in long_stories[: CHAT_COUNT * OPENINGS_PER_CHAT]]

    rng = random.Random(0)
    chats = []
    for index, story in enumerate(short_stories[:CHAT_COUNT]):
        exchanges = [build_exchange("Write", story, word_counts)]
        for opening in openings[index::CHAT_COUNT]:
            exchanges.append(build_exchange("Begin", opening, word_counts))
        rng.shuffle(exchanges)
        chats.append([message for exchange in exchanges for message in exchange])
    return chats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--input",
        type=Path,
        default=Path("data/raw/train.parquet"),
        help="parquet file with the stories in its 'text' column (default: %(default)s)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("chats.jsonl"),
        help="output file, in JSON Lines (default: %(default)s)",
    )
    args = parser.parse_args()

    try:
        texts = pyarrow.parquet.read_table(args.input)["text"].to_pylist()
    except (OSError, ValueError, KeyError):
        raise SystemExit(
            f"error: --input {args.input} is not a parquet file with a 'text' column. "
            "Run python data/data_download.py --limit 16000."
        ) from None
    chats = build_chats(sorted({text.strip() for text in texts if text}))
    if not chats:
        raise SystemExit(f"error: --input {args.input} has no usable story. Download more stories.")
    args.out.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats), "utf-8")
    print(f"Wrote {len(chats):,} chats to {args.out}")


if __name__ == "__main__":
    main()
