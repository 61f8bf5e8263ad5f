import pytest

from data.text import DOCUMENT_SEPARATOR
from data.text.cleaning import clean_text
from data.text.split_statistics import SplitStatistics


def clean_document(text, repair=True):
    statistics = SplitStatistics()
    [result] = clean_text([(text, True)], statistics, repair=repair)
    return result.removesuffix(DOCUMENT_SEPARATOR).decode("utf-8"), statistics


@pytest.mark.parametrize(
    ("mojibake", "expected", "count"),
    [
        ("â€œHi,â€ she said.", "“Hi,” she said.", 2),
        ("â€œNoâ€\x9d", "“No”", 2),
        ("â€˜Itâ€™s â€“ well â€” fineâ€¦â€™â€", "‘It’s – well — fine…’”", 7),
        ("a cafÃ© and a piÃ±ata", "a café and a piñata", 2),
        ("“Right” and â€œwrongâ€.", "“Right” and “wrong”.", 2),
    ],
)
def test_cleaning_repairs_and_counts_mojibake(mojibake, expected, count):
    text, statistics = clean_document(mojibake)
    assert (text, statistics.characters_repaired) == (expected, count)
    assert clean_document(mojibake, repair=False)[0] == mojibake


@pytest.mark.parametrize("text", ["Un gâteau à 5 €", "„Fuß“", "«IRMÃ» “MAÇÃ”", "â € † 🙂 日本"])
def test_cleaning_leaves_correct_text_unchanged(text):
    assert clean_document(text) == (
        text,
        SplitStatistics(stories=1, records_read=1, bytes=len(text.encode())),
    )


def test_cleaning_replaces_lone_surrogates_without_repair():
    text, statistics = clean_document("a\ud83d b\ude42", repair=False)
    assert (text, statistics.surrogates_replaced) == ("a\ufffd b\ufffd", 2)


def test_cleaning_strips_only_the_ends_of_a_long_document():
    statistics = SplitStatistics()
    chunks = [(" \n", True), (" a", False), (" b", False), ("\n", True), (" c ", True)]
    expected = [b"a", b" b", DOCUMENT_SEPARATOR, b"c" + DOCUMENT_SEPARATOR]
    assert list(clean_text(chunks, statistics, repair=True)) == expected
    assert statistics == SplitStatistics(stories=2, bytes=4, records_read=3, empty_dropped=1)
