import operator
import random
import textwrap
from collections import Counter
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data.text import segments, shingles
from data.text.splitting import decontaminate, select_given_split
from data.text.synthetic import generate_story
from tests.data.corpora import (
    compute_ngram_overlap,
    count_bytes,
    filter_validation,
    format_chat,
    generate_book,
    generate_words,
    hold_out,
    read_split,
    replace_words,
    write_split,
)

DOCUMENTS = st.lists(st.text("aB я", min_size=1, max_size=6), min_size=1, max_size=40)
BOOK = generate_book(0, 400)
PARAGRAPHS = BOOK.split("\n\n")
POSTS = [generate_words(number, 12) for number in range(800)]
RUSSIAN = [generate_words(number, 40, "абвгдежз") for number in range(200)]

DUPLICATED_CORPORA = {
    "twice": [BOOK, BOOK],
    "two editions": [BOOK, f"Second edition. {BOOK}"],
    "one word in twelve changed": [BOOK, replace_words(BOOK, 0, 12)],
    "in one file": [f"{BOOK}\n\n{replace_words(BOOK, 0, 40)}"],
    "rewrapped": [BOOK, "\n\n".join(map(textwrap.fill, PARAGRAPHS))],
    "two short drafts": [BOOK[:20_000], replace_words(BOOK[:20_000], 0, 40)],
    "five drafts": [replace_words(BOOK, seed, 50) for seed in range(5)],
    "forty times in one file": [BOOK[:20_000] * 40],
    "different openings": [
        f"{opening} {generate_words(number, 80)}"
        for number in range(90)
        for opening in ("So", "Now")
    ],
    "one answer to many questions": [
        format_chat(POSTS[20 * answer + question], generate_words(answer, 200))
        for answer in range(25)
        for question in range(20)
    ],
    "a third of each document shared with one other": [
        f"{generate_words(number // 2, 50)} {generate_words(f'own {number}', 90)}"
        for number in range(200)
    ],
    "dialogue prefixes": [
        format_chat(*POSTS[start : start + length])
        for start in range(0, 480, 40)
        for length in range(2, 41, 2)
    ],
    "two system prompts": [
        format_chat(POSTS[number], POSTS[-number], system=system)
        for number in range(300)
        for system in ("Be brief.", "Be kind.")
    ],
    "reposts": [*POSTS, *(f"RT {post}" for post in POSTS)],
    "uppercased": [*PARAGRAPHS, *map(str.upper, PARAGRAPHS)],
    "uppercased, not ASCII": [*RUSSIAN, *(text.upper().replace(" ", "\xa0") for text in RUSSIAN)],
    "indented": [*PARAGRAPHS, *(textwrap.fill(p, 30, subsequent_indent="  ") for p in PARAGRAPHS)],
    "shuffled paragraphs": ["\n\n".join(PARAGRAPHS + random.Random(0).sample(PARAGRAPHS, 400))],
}


@pytest.mark.parametrize("name", DUPLICATED_CORPORA)
def test_split_does_not_train_on_near_duplicates_of_validation(tmp_path, name):
    documents = DUPLICATED_CORPORA[name]
    train, validation, corpus = hold_out(tmp_path, documents)
    total_bytes = count_bytes(documents)
    assert compute_ngram_overlap(train, validation) < 0.1
    assert corpus.overlap < 0.1
    assert count_bytes(validation) > 1500
    assert count_bytes(train) > 0.8 * total_bytes
    removed_bytes = corpus.train.statistics.shared_bytes_removed
    assert count_bytes(train + validation) + removed_bytes == pytest.approx(total_bytes, abs=20)


@pytest.mark.parametrize("name", ["one word in twelve changed", "reposts", "shuffled paragraphs"])
def test_split_finds_near_duplicates_at_a_large_corpus_sampling_rate(tmp_path, monkeypatch, name):
    monkeypatch.setattr(shingles, "MIN_CORPUS_SHINGLES", 0)
    assert compute_ngram_overlap(*hold_out(tmp_path, DUPLICATED_CORPORA[name])[:2]) < 0.1


def test_split_keeps_each_of_four_edited_answers_on_one_side(tmp_path):
    chats = [
        format_chat(POSTS[number], opening + generate_words(number % 4, 100))
        for number in range(80)
        for opening in ("", "Sure. ", "Yes. ")
    ]
    train, validation, _ = hold_out(tmp_path, chats)
    assert compute_ngram_overlap(train, validation) == 0
    assert (len(train), len(validation)) == (180, 60)


def test_split_finds_near_duplicates_across_blocks(tmp_path):
    with patch.object(segments, "BLOCK_BYTES", 9000):
        train, validation, _ = hold_out(tmp_path, DUPLICATED_CORPORA["in one file"])
    assert compute_ngram_overlap(train, validation) < 0.1


def test_split_without_deduplication_keeps_near_duplicates(tmp_path):
    documents = DUPLICATED_CORPORA["in one file"]
    train, validation, corpus = hold_out(tmp_path, documents, deduplicate=False)
    assert compute_ngram_overlap(train, validation) > 0.5
    assert corpus.train.statistics.shared_bytes_removed == 0
    assert corpus.overlap is None


@pytest.mark.parametrize("story_count", [60, 300])
def test_split_removes_at_most_a_tenth_of_a_formulaic_corpus(tmp_path, story_count):
    rng = random.Random(0)
    stories = [generate_story(rng) for _ in range(story_count)]
    train, validation, _ = hold_out(tmp_path, stories)
    assert count_bytes(train + validation) > 0.9 * count_bytes(stories)


def test_split_compares_a_short_reply_together_with_its_prompt(tmp_path):
    chats = [
        format_chat(question, str(number % 10), system=system)
        for number, question in enumerate(POSTS[:400])
        for system in ("Be brief.", "Be kind.")
    ]
    splits = hold_out(tmp_path, chats)[:2]
    train, validation = ({chat.partition("|user")[2] for chat in split} for split in splits)
    assert not train & validation
    assert len({exchange[-1] for exchange in train}) == 10
    assert len({exchange[-1] for exchange in validation}) > 5


def generate_chat(system, seed):
    return format_chat(generate_words(seed, 10), generate_words(-seed, 10), system=system)


def generate_song(seed):
    chorus = generate_words(seed, 40)
    return "\n\n".join(f"{generate_words(f'{seed} {verse}', 30)}\n\n{chorus}" for verse in range(3))


STACK_TRACE = "Traceback:\n" + "".join(f"  File {generate_words(n, 12)}\n" for n in range(8))
LOG_ENTRIES = [
    f"{number} {generate_words(number, 12)}\n{STACK_TRACE if number % 10 == 0 else ''}"
    for number in range(2000)
]
BOILERPLATE_CORPORA = {
    "a system prompt": [generate_chat(BOOK[:900], n) for n in range(1, 200)],
    "a system prompt for each three chats": [
        generate_chat(generate_words(n // 3, 200), n) for n in range(3, 99)
    ],
    "a notice in each document": [f"{generate_words(n, 20)} {BOOK[:900]}" for n in range(60)],
    "a notice in each of a few": [f"{generate_words(n, 20)} {BOOK[:900]}" for n in range(8)],
    "three form letters": [f"Dear {n}, {PARAGRAPHS[40 + n % 3]} No. {n}" for n in range(300)],
    "two class labels": [format_chat(POSTS[n], POSTS[n % 2]) for n in range(200)],
    "songs": [generate_song(n) for n in range(60)],
    "songs in one text": ["\n\n".join(generate_song(n) for n in range(150))],
    "a log": ["".join(LOG_ENTRIES)],
}


def count_lines(documents):
    return Counter(filter(None, "\n".join(documents).split("\n")))


@pytest.mark.parametrize("name", BOILERPLATE_CORPORA)
def test_split_keeps_all_of_a_corpus_with_boilerplate(tmp_path, name):
    documents = BOILERPLATE_CORPORA[name]
    train, validation, _ = hold_out(tmp_path, documents)
    assert count_bytes(train) > 0.87 * count_bytes(documents)
    assert count_bytes(validation) > 0.04 * count_bytes(documents)
    assert count_lines(train + validation) == count_lines(documents)
    if len(documents) > 1:
        assert sorted(train + validation) == sorted(documents)
        assert filter_validation(tmp_path, train, validation)[0] == validation


@pytest.mark.parametrize("name", ["a notice in each document", "a log", "a system prompt"])
def test_overlap_includes_boilerplate_and_agrees_with_ngrams(tmp_path, name):
    train, validation, corpus = hold_out(tmp_path, BOILERPLATE_CORPORA[name])
    assert corpus.overlap == pytest.approx(compute_ngram_overlap(train, validation), abs=0.1)


@pytest.mark.parametrize("word_count", [8, 100], ids=["log lines", "form letters"])
def test_decontaminate_keeps_new_instances_of_twelve_templates(tmp_path, word_count):
    documents = [
        f"{generate_words(f'slot {number}', 3)} template {generate_words(number % 12, word_count)}"
        for number in range(660)
    ]
    train, validation = documents[:600], documents[600:]
    kept, corpus = filter_validation(tmp_path, train, [*validation, train[0].upper()])
    assert kept == validation
    assert corpus.overlap == pytest.approx(compute_ngram_overlap(train, kept), abs=0.15)


def test_decontaminate_removes_an_edited_copy_of_a_frequent_answer(tmp_path):
    answers = [generate_words(number, 100) for number in range(4)]
    train = [format_chat(POSTS[number], answers[number % 3]) for number in range(150)]
    validation = [format_chat("Why?", f"Sure. {answer}") for answer in answers]
    assert filter_validation(tmp_path, train, validation)[0] == validation[3:]


def test_decontaminate_removes_a_document_quoted_from_many_sources(tmp_path):
    quotations = " ".join(POSTS[:100])
    assert filter_validation(tmp_path, POSTS[:200], [quotations, POSTS[200]])[0] == [POSTS[200]]


def test_decontaminate_finds_a_duplicate_beside_boilerplate(tmp_path):
    train = [f"{BOOK[:900]} {generate_words(number, 40)}" for number in range(60)]
    novel = f"{BOOK[:900]} {generate_words(60, 40)}"
    assert filter_validation(tmp_path, train, [f"{train[7]} Again.", novel])[0] == [novel]


@given(DOCUMENTS, DOCUMENTS, st.integers(1, 30))
def test_decontaminate_removes_short_documents_only_if_equal(
    module_directory, train, validation, block_bytes
):
    seen = {document.lower().replace(" ", "") for document in train}
    expected = [text for text in validation if text.lower().replace(" ", "") not in seen]
    with patch.object(segments, "BLOCK_BYTES", block_bytes):
        kept, corpus = filter_validation(module_directory, train, [*validation, "new"])
    assert kept == [*expected, "new"]
    assert corpus.validation.statistics.duplicates_removed == len(validation) - len(expected)


@given(st.integers(0, 10**6), st.sampled_from(["abcdefgh", "абвгдежз", "日本語の本を読む"]))
def test_decontaminate_removes_a_whole_document_that_is_a_copy(module_directory, seed, alphabet):
    text, novel = generate_words(seed, 600, alphabet), generate_words(seed + 1, 300, alphabet)
    quoting, copy = novel + text[100:180], novel[:100] + text[700:2000]
    kept, corpus = filter_validation(module_directory, [text], ["First.", quoting, copy, "Last."])
    assert kept == ["First.", quoting, "Last."]
    assert corpus.validation.statistics.shared_bytes_removed == len(copy.encode()) + 1


def test_decontaminate_removes_short_quotations(tmp_path):
    quotations = [BOOK[length * 500 :][:length] for length in range(25, 100)]
    assert filter_validation(tmp_path, [BOOK], [*quotations, POSTS[0]])[0] == POSTS[:1]


def test_deduplication_keeps_formulaic_stories(tmp_path):
    rng = random.Random(0)
    stories = [generate_story(rng) for _ in range(5200)]
    assert len(filter_validation(tmp_path, stories[200:], stories[:200])[0]) > 180
    train, validation, corpus = hold_out(tmp_path, stories[:1000])
    assert len(train + validation) == 1000
    assert len(validation) > 40
    assert corpus.overlap == pytest.approx(compute_ngram_overlap(train, validation), abs=0.15)


def test_decontaminate_keeps_a_log_with_known_stack_traces(tmp_path):
    train = "".join(f"{number} failed\n{STACK_TRACE}" for number in range(50))
    validation = "".join(f"{number} failed\n{STACK_TRACE}" for number in (98, 99))
    assert filter_validation(tmp_path, [train], [validation])[0] == [validation]


def test_decontaminate_removes_only_the_seen_chunks_of_a_book(tmp_path):
    novel = generate_book(1, 300)
    kept, _ = filter_validation(tmp_path, [BOOK], [f"{novel}\n\n{BOOK[:30_000]}"])
    assert count_bytes(kept) == pytest.approx(len(novel), abs=1500)
    assert compute_ngram_overlap([BOOK], kept) < 0.02


@pytest.mark.parametrize("train", [BOOK, BOOK[:6000]], ids=["a little of it", "most of it"])
@pytest.mark.parametrize("edit", [str, lambda text: replace_words(text, 0, 12)], ids=["", "edited"])
def test_given_split_taken_from_training_is_replaced(tmp_path, train, edit):
    corpus = select_given_split(
        write_split(tmp_path / "train", [train]),
        write_split(tmp_path / "validation", [edit(BOOK[999:5000]), "Yes."]),
    )
    splits = read_split(corpus.train), read_split(corpus.validation)
    assert "".join(sorted(splits[0] + splits[1], key=train.index)) == train
    assert compute_ngram_overlap(*splits) == 0
    assert corpus.method == "position"
    assert "given validation split was left out, because 100%" in corpus.notes[0]


def generate_faq(answers, question_count, is_chat):
    pairs = [
        (f"About {generate_words(f'{answer} {number}', 4)}?", answer)
        for answer in answers
        for number in range(question_count)
    ]
    return [format_chat(*pair) if is_chat else "\n".join(pair) for pair in pairs]


@pytest.mark.parametrize("word_count", [14, 120], ids=["short", "long"])
@pytest.mark.parametrize(
    ("answer_count", "is_chat"), [(2, True), (4, True), (4, False), (12, False), (50, True)]
)
def test_split_keeps_each_answer_on_one_side(tmp_path, answer_count, is_chat, word_count):
    answers = [generate_words(number, word_count) for number in range(answer_count)]
    documents = generate_faq(answers, 400 // answer_count, is_chat)
    train, validation, corpus = hold_out(tmp_path, documents)
    assert sorted(train + validation) == sorted(documents)
    assert not any(answer in "".join(train) and answer in "".join(validation) for answer in answers)
    assert corpus.overlap < 0.02


def test_split_validates_on_both_labels_if_one_is_in_most_chats(tmp_path):
    labels = [generate_words(number, 9) for number in (0, 0, 1)]
    chats = [format_chat(PARAGRAPHS[number], labels[number % 3]) for number in range(300)]
    train, validation, corpus = hold_out(tmp_path, chats)
    for split in (train, validation):
        assert {chat.partition("^")[2] for chat in split} == set(labels)
    assert corpus.overlap == 1


def test_split_of_distinct_documents_is_the_plain_draw(tmp_path):
    documents = [f"{PARAGRAPHS[n % 5][:45]} {generate_words(f'own {n}', 100)}" for n in range(400)]
    assert hold_out(tmp_path, documents)[:2] == hold_out(tmp_path, documents, False)[:2]


@pytest.mark.parametrize("word_count", [14, 120], ids=["short", "long"])
def test_decontaminate_removes_a_frequent_answer_in_plain_text(tmp_path, word_count):
    answers = [generate_words(number, word_count) for number in range(8)]
    train = generate_faq(answers[:6], 50, is_chat=False)
    validation = [f"Why?\n{answer}" for answer in answers]
    assert filter_validation(tmp_path, train, validation)[0] == validation[6:]


@pytest.mark.parametrize("quoted_word_count", [30, 60])
def test_decontaminate_removes_a_document_that_is_partly_quoted(tmp_path, quoted_word_count):
    novel = [generate_words(f"novel {number}", 100) for number in range(20)]
    train = [generate_words(number, 100) for number in range(20)]
    quoting = [
        " ".join([text, *source.split()[:quoted_word_count]])
        for text, source in zip(novel[:10], train, strict=False)
    ]
    assert filter_validation(tmp_path, train, quoting + novel[10:])[0] == novel[10:]


TEMPLATED_CORPORA = {
    "thirty form letters": [f"Dear {n}, {PARAGRAPHS[n % 30]} No. {n}" for n in range(540)],
    "eight sentences as labels": [format_chat(PARAGRAPHS[n], POSTS[n % 8]) for n in range(400)],
}


@pytest.mark.parametrize("name", TEMPLATED_CORPORA)
def test_given_split_of_templates_is_kept_and_its_overlap_measured(tmp_path, name):
    train, validation = TEMPLATED_CORPORA[name][60:], TEMPLATED_CORPORA[name][:60]
    corpus = select_given_split(
        write_split(tmp_path / "train", train), write_split(tmp_path / "validation", validation)
    )
    assert (read_split(corpus.train), read_split(corpus.validation)) == (train, validation)
    assert (corpus.method, corpus.notes) == ("given", [])
    assert corpus.overlap > 0.8


@given(st.integers(0, 10**6), st.integers(1, 3000))
def test_decontaminate_agrees_with_substring_search(module_directory, seed, block_bytes):
    def normalize(text):
        return "".join(text.lower().split())

    def compute_overlap(document):
        text = normalize(document)
        if text in sources:
            return 1
        width = 32 if len(text) >= 43 else 24 if len(text) >= 32 else 16
        windows = [text[start : start + width] for start in range(len(text) - width + 1)]
        seen_count = sum(any(window in source for source in sources) for window in windows)
        return seen_count / (len(windows) + 1)  # the whole text is a shingle too

    rng = random.Random(seed)
    train = [generate_words(rng.random(), rng.randint(1, 60)) for _ in range(5)]
    validation = [
        generate_words(rng.random(), rng.choice([0, 3, 60]))
        + rng.choice([str, str.upper, textwrap.fill])(rng.choice(train)[: rng.randint(1, 120)])
        for _ in range(8)
    ]
    sources = list(map(normalize, train))
    expected = [document for document in validation if compute_overlap(document) <= 0.1]
    sizes = [len(normalize(document)) for document in expected]
    seen_bytes = sum(map(operator.mul, map(compute_overlap, expected), sizes))
    with patch.object(segments, "BLOCK_BYTES", block_bytes):
        corpus = decontaminate(
            write_split(module_directory / "train", train),
            write_split(module_directory / "validation", validation),
        )
    assert corpus.validation.statistics.stories == len(expected)
    assert corpus.overlap == pytest.approx(seen_bytes / max(sum(sizes), 1))
    if expected:
        assert read_split(corpus.validation) == expected
