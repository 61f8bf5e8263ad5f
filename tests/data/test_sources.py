import sys

import pytest

from data.text.sources import CorpusManifest, find_sources


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return [directory / name for name in names]


def test_directory_gives_its_text_files_in_order(tmp_path):
    expected = create_files(tmp_path, "a/z.jsonl", "b.TXT", "c.parquet", "d.jl.gz")
    create_files(
        tmp_path, "cover.png", ".git/x.txt", ".hidden.txt", "tokens/meta.json", "tokens/train.bin"
    )
    [validation] = create_files(tmp_path, "valid.txt")
    sources = find_sources(tmp_path, validation)
    assert (sources.train, sources.validation, sources.synthetic) == (expected, [validation], False)
    assert "1, such as 'cover.png'" in sources.notes[0]


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
def test_symbolic_links_are_followed_once(tmp_path):
    create_files(tmp_path, "in/a.txt", "far/b.txt", "stranger.txt")
    links = {"in/far": "../far", "far/back": "../in", "in/up": "..", "in/z.txt": "a.txt"}
    for name, target in (links | {"in/broken.txt": "gone", "in/self": "self"}).items():
        (tmp_path / name).symlink_to(target)
    sources = find_sources(tmp_path / "in")
    assert sources.train == [tmp_path / "in/a.txt", tmp_path / "in/far/b.txt"]
    assert "2, such as 'broken.txt'" in sources.notes[0]


def test_manifest_supplies_validation_split(tmp_path):
    train, validation, other = create_files(tmp_path, "t.txt", "v.txt", "other.txt")
    CorpusManifest("a corpus", False, "t.txt", "v.txt").write_manifest(tmp_path)
    sources = find_sources(tmp_path)
    assert (sources.train, sources.validation) == ([train], [validation])
    assert find_sources(tmp_path, other).validation == [other]


def test_sample_is_synthetic_by_any_path(tmp_path):
    train, _, user_file = create_files(tmp_path, "sample/t.txt", "sample/v.txt", "sample/own.txt")
    CorpusManifest("a sample", True, "t.txt", "v.txt").write_manifest(tmp_path / "sample")
    for path in (tmp_path, tmp_path / "sample", train):
        assert find_sources(path).synthetic
    assert not find_sources(user_file).synthetic


@pytest.mark.parametrize(("name", "message"), [("missing", "not a file"), (".", "has no .txt")])
def test_missing_or_empty_input_is_rejected(tmp_path, name, message):
    with pytest.raises(ValueError, match=message):
        find_sources(tmp_path / name)


@pytest.mark.parametrize(
    ("train", "validation", "left_out"),
    [
        ("data/train-0.parquet data/train-1.parquet", "data/test-0.parquet", "README.md"),
        ("train.txt", "valid.txt", "test.txt"),
        ("wiki.train.txt", "wiki.dev.txt", "LICENSE.txt README.md dataset_infos.json"),
        ("Training/a.txt Training/test-notes.txt", "val/b.txt", "test/c.txt"),
        ("data/train-0.parquet", "", "README.md"),
        ("train.txt", "test.txt", "a.txt b.txt c.txt"),
        ("data/0000.parquet", "", "README.md"),
        ("README.md usage.md", "", ""),
        ("latest.txt trains.txt valley.txt", "", ""),
        ("a.txt b.txt c.txt night_train.txt the_test.txt", "", ""),
        ("a.txt night_train.txt", "", ""),
    ],
)
def test_directory_keeps_its_named_splits(tmp_path, train, validation, left_out):
    expected = [create_files(tmp_path, *names.split()) for names in (train, validation, left_out)]
    sources = find_sources(tmp_path)
    assert [sources.train, sources.validation] == expected[:2]
    assert all(file.name in "".join(sources.notes) for file in expected[2])


def test_validation_option_overrides_named_splits_and_test_stays_out(tmp_path):
    names = "train.txt", "validation.txt", "test.txt"
    train, validation, test = create_files(tmp_path / "corpus", *names)
    [other] = create_files(tmp_path, "other.txt")
    for given, expected in ((other, other), (test, test), (tmp_path / "corpus", validation)):
        sources = find_sources(tmp_path / "corpus", given)
        assert (sources.train, sources.validation) == ([train], [expected])
