"""The commands and code that the manual shows, in its order, at a small size."""

import random
import re
import shlex
import shutil

import pytest

from tests import support
from tests.support import ROOT, SMALL_MODEL_ARGUMENTS, run_script, start_script, wait_for_script

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SIZE_OVERRIDES = {
    "data/data_sample.py": ["--stories", 60],
    "train.py": [
        *SMALL_MODEL_ARGUMENTS[2:],
        "--tokens-per-step",
        64,
        "--validation-tokens",
        64,
        "--steps",
        3,
    ],
    "generate.py": ["--max-tokens", 4, "--seed", 0],
    "evaluate.py": ["--samples", 1],
}
for name in ("train.py", "generate.py", "evaluate.py"):
    SIZE_OVERRIDES[name] += ["--device", "cpu"]


def run_commands(page, directory):
    """Run the page's script commands in `directory`, and return the stdout of each."""
    outputs = []
    for line in re.findall(r"^python ([\w/]+\.py.*)", (ROOT / page).read_text("utf-8"), re.M):
        script, *options = shlex.split(
            re.sub(r"--(minutes|epochs|steps) \S+", "", line), comments=True
        )
        if "hf:" in line:  # a pretrained model has its own tests, which need the hub
            continue
        if script == "data/data_download.py":  # tested against a local hub in tests/data
            shutil.rmtree(directory / "data/raw", ignore_errors=True)
            offline_result = wait_for_script(
                start_script(script, *options, cwd=directory, env={"HF_HUB_OFFLINE": "1"})
            )
            assert "cannot download" in offline_result.stderr
            run_script("data/data_sample.py", "--stories", 60, "--out", "data/raw", cwd=directory)
            continue
        result = wait_for_script(
            start_script(script, *options, *SIZE_OVERRIDES.get(script, []), cwd=directory)
        )
        if "cannot fetch GPT-2's tokenizer" in result.stderr:
            pytest.skip("needs GPT-2's tokenizer")
        assert result.returncode == 0, f"{line}: {result.stderr}"
        assert result.stdout or "This run is complete" in result.stderr
        outputs.append(result.stdout)
    return outputs


def run_python_blocks(page, directory):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    preamble = f"import sys; sys.path[0] = {str(ROOT)!r}; sys.stdout.reconfigure(encoding='utf-8')"
    return run_script("-c", "\n".join([preamble, *blocks]), cwd=directory).stdout


def test_readme_examples_run(tmp_path):
    assert len(run_commands("README.md", tmp_path)) >= 10
    assert run_python_blocks("README.md", tmp_path)


def test_own_text_page_examples_run(tmp_path):
    rng, letters = random.Random(0), "абвгдежзиклмнопрстуфхцчшэюя"
    words = ["".join(rng.choices(letters, k=6)) for _ in range(3000)]
    lines = [" ".join(rng.choices(words, k=12)) for _ in range(1500)]
    (tmp_path / "russian.txt").write_text("<|endoftext|>".join(lines), "utf-8")
    for name, count in (("train", 200), ("validation", 10)):
        lines = [" ".join(rng.choices(words, k=4)) for _ in range(count)]
        (tmp_path / f"{name}.txt").write_text("\n".join(lines), "utf-8")
    outputs = "".join(run_commands("docs/own-text.md", tmp_path))
    assert "ROMEO:" in outputs
    assert "Жизнь" in outputs


def test_python_page_examples_run(tmp_path):
    tokens = support.write_tokens(tmp_path / "data/tokens")
    support.train_in_process(
        "--data",
        tokens,
        *support.SMALL_RUN_ARGUMENTS,
        "--steps",
        3,
        "--out",
        tmp_path / "checkpoints",
    )
    assert (
        len(re.findall(r"^\d \d\.\d+$", run_python_blocks("docs/python.md", tmp_path), re.M)) == 3
    )
    before, after = (
        support.load_weights(tmp_path / "checkpoints" / n) for n in ("best.pt", "mine.pt")
    )
    assert not after["lm_head.weight"].equal(before["lm_head.weight"])
    assert run_script("generate.py", "--checkpoint", tmp_path / "checkpoints/mine.pt").stdout


def read_prose(page):
    """Return the page without its code blocks, where `#` starts a comment and not a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page).lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_relative_links_and_anchors_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)]*)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    paths = [page.relative_to(ROOT).as_posix() for page in PAGES]
    assert [path for path in paths if f"]({path})" not in readme] == ["README.md"]
