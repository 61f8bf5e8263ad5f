import os
import random
import re

import pytest

from data.text.synthetic import BOYS, GIRLS, WORDS, generate_story


def test_story_repeats_hero_and_toy_in_last_sentence():
    rng = random.Random(0)
    stories = [generate_story(rng) for _ in range(1000)]
    assert len(set(stories)) == len(stories)
    for story in stories:
        sentences = re.split(r'[.!?]"?\s', story)
        first, last = (set(re.findall(r"\w+", sentences[index])) for index in (0, -1))
        assert len(first & last & {*GIRLS, *BOYS}) == 1
        assert len(first & last & set(WORDS["toy"])) == 1


def test_story_names_the_color_once():
    rng = random.Random(0)
    for _ in range(200):
        words = re.findall(r"\w+", generate_story(rng))
        assert sum(word in WORDS["color"] for word in words) == 1


def test_sample_is_determined_by_seed(run_data_script, tmp_path):
    def write_sample(seed):
        assert "synthetic" in run_data_script("data_sample.py", "--stories=30", seed).stdout
        return (tmp_path / "data" / "sample" / "train.txt").read_bytes()

    first = write_sample("--seed=1")
    assert first.count(b"<|endoftext|>") == 30
    assert write_sample("--seed=2") != first
    assert write_sample("--seed=1") == first


def test_sample_does_not_overwrite_a_users_file(run_data_script, tmp_path, get_error_line):
    (tmp_path / "train.txt").write_bytes(b"mine")
    assert "train.txt" in get_error_line(run_data_script("data_sample.py", "--out=."))
    assert (tmp_path / "train.txt").read_bytes() == b"mine"


@pytest.mark.parametrize("count", ["0", "-1", "nan", "9" * 30])
def test_sample_rejects_invalid_count(run_data_script, get_error_line, count):
    assert "--stories" in get_error_line(run_data_script("data_sample.py", f"--stories={count}"))


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no such name")
def test_sample_escapes_control_codes_in_directory_name(run_data_script):
    assert "a\\x1b[2J" in run_data_script("data_sample.py", "--stories=1", "--out=a\x1b[2J").stdout
