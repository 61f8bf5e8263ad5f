"""Random texts for the tests of splitting and deduplication, and helpers that split them."""

import random

from data.text import DOCUMENT_SEPARATOR, TARGET_MARKER, TURN_SEPARATOR
from data.text.segments import TextSpans
from data.text.splitting import Split, decontaminate, split_train_validation

ALPHABET = "abcdefghijklmnop"


def generate_words(seed, word_count, alphabet=ALPHABET):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices(alphabet, k=rng.randint(1, 7))) for _ in range(word_count))


def generate_book(seed, paragraph_count, alphabet=ALPHABET):
    return "\n\n".join(
        generate_words(f"{seed} {index}", 20 + index % 50, alphabet)
        for index in range(paragraph_count)
    )


def replace_words(text, seed, one_in):
    rng = random.Random(seed)
    return " ".join("xyz" if rng.randrange(one_in) == 0 else word for word in text.split(" "))


def format_chat(*contents, system=None):
    """In these texts, "|" stands for TURN_SEPARATOR and "^" for TARGET_MARKER."""
    headers = "|user\n", "|assistant\n^"
    turns = "".join(headers[index % 2] + content for index, content in enumerate(contents))
    return f"|system\n{system}{turns}" if system else turns


def write_split(path, documents):
    text = b"".join(document.encode() + DOCUMENT_SEPARATOR for document in documents)
    path.write_bytes(text.replace(b"|", TURN_SEPARATOR).replace(b"^", TARGET_MARKER))
    return Split(TextSpans(path))


def read_split(split):
    text = b"".join(split.text).replace(TURN_SEPARATOR, b"|").replace(TARGET_MARKER, b"^")
    return [document.decode() for document in text.split(DOCUMENT_SEPARATOR)[:-1]]


def hold_out(directory, documents, deduplicate=True):
    """Return the training documents, the validation documents and the SplitCorpus."""
    corpus = split_train_validation(write_split(directory / "input", documents), deduplicate)
    return read_split(corpus.train), read_split(corpus.validation), corpus


def filter_validation(directory, train, validation):
    """Return the validation documents that deduplication keeps, and the SplitCorpus."""
    corpus = decontaminate(
        write_split(directory / "train", train), write_split(directory / "validation", validation)
    )
    return read_split(corpus.validation), corpus


def count_bytes(documents):
    return sum(len(document.replace("^", "").encode()) for document in documents)


def compute_ngram_overlap(train, validation):
    """The reference: the fraction of validation's target 8-grams of words that training has."""

    def iter_ngrams(documents):
        for document in documents:
            turns = [document]
            if document.startswith("|"):
                turns = document.split("^")[1:]
            for turn in turns:
                words = turn.partition("|")[0].lower().split()
                yield from (tuple(words[start : start + 8]) for start in range(len(words) - 7))

    seen, ngrams = set(iter_ngrams(train)), list(iter_ngrams(validation))
    return sum(ngram in seen for ngram in ngrams) / len(ngrams)
