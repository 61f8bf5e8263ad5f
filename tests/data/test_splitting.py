from collections import Counter
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data.text import segments
from tests.data.corpora import count_bytes, generate_book, generate_words, hold_out

DOCUMENTS = st.lists(st.text("ab я", min_size=1, max_size=6), min_size=1, max_size=40)


@given(DOCUMENTS, st.integers(1, 30))
def test_split_keeps_documents_whole_ordered_and_with_their_duplicates(
    module_directory, documents, block_bytes
):
    documents = [*documents, "the end", "the very end", "and no more"]
    with patch.object(segments, "BLOCK_BYTES", block_bytes):
        train, validation, corpus = hold_out(module_directory, documents)
    assert train and validation and corpus.method == "stories"
    assert validation == [document for document in documents if document in validation]
    assert train == [document for document in documents if document not in validation]


def test_split_holds_out_the_same_five_percent_in_any_order(tmp_path):
    documents = [f"{number:03} {generate_words(number, 40)}" for number in range(1000)]
    validation = hold_out(tmp_path, documents)[1]
    assert count_bytes(validation) == pytest.approx(count_bytes(documents) / 20, rel=0.03)
    assert hold_out(tmp_path, documents[::-1])[1] == validation[::-1]
    assert min(validation) < "250" and max(validation) > "750"


def test_split_holds_out_ten_percent_of_a_small_corpus(tmp_path):
    assert len(hold_out(tmp_path, [f"Story {number}." for number in range(10, 60)])[1]) == 5


def test_split_holds_out_one_of_two_documents(tmp_path):
    assert hold_out(tmp_path, ["abc", "d"])[:2] == (["abc"], ["d"])


@pytest.mark.parametrize("deduplicate", [True, False])
def test_split_trains_on_the_other_documents_beside_a_repeated_record(tmp_path, deduplicate):
    repeated, *others = (generate_words(number, 60) for number in range(101))
    train, validation, _ = hold_out(tmp_path, [repeated] * 1900 + others, deduplicate)
    assert repeated not in validation
    assert 5 <= len(validation) <= 11
    assert sorted(set(train + validation)) == sorted([repeated, *others])


@pytest.mark.parametrize("preface", [[], ["A preface."]])
def test_split_draws_a_books_paragraphs_from_all_over(tmp_path, preface):
    text = generate_book(0, 900) + "\n\n" + generate_book(1, 100, "ABCDEFGH")
    train, validation, corpus = hold_out(tmp_path, [*preface, text])
    assert corpus.method == "position"
    assert count_bytes(validation) == pytest.approx(len(text) / 20, rel=0.12)
    quarters = {4 * text.index(chunk) // len(text) for chunk in validation if chunk in text}
    assert quarters == {0, 1, 2, 3}
    assert count_bytes(filter(str.isupper, validation)) < count_bytes(validation) / 4
    chunks = sorted((chunk for chunk in train + validation if chunk not in preface), key=text.index)
    assert "".join(chunks) == text
    assert all(chunk.endswith("\n\n") for chunk in chunks[:-1])


@given(
    st.sampled_from(["abcdefgh", "абвгд", "日本語の本"]),
    st.sampled_from([" ", "\n", ""]),
    st.integers(1, 30),
)
def test_chunking_falls_back_to_lines_words_and_characters(
    module_directory, alphabet, separator, seed
):
    text = generate_words(seed, 40 * seed, alphabet).replace(" ", separator)
    train, validation, _ = hold_out(module_directory, [text], deduplicate=False)
    assert Counter("".join(train + validation)) == Counter(text)
    assert all(chunk in text for chunk in train + validation)
    if separator and seed > 10:
        assert Counter(" ".join(train + validation).split()) == Counter(text.split())


def test_split_rejects_a_corpus_of_one_repeated_document(tmp_path):
    with pytest.raises(ValueError, match="repeats itself.*--validation"):
        hold_out(tmp_path, ["Again and again."] * 50)
