import json
import os
import shutil
import struct
import zipfile
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from data.dataset import Corpus, iter_windows
from evaluation.loss import compute_mean_loss
from model import load, save, transformer
from model.checkpoint import Checkpoint, fingerprint, load_checkpoint
from model.metadata import ModelMetadata
from model.storyteller import Storyteller
from model.tokenizer import Tokenizer
from tests.model.llamas import write_llama
from tests.support import (
    EOS_TOKEN_ID,
    VOCABULARY,
    build_random_model,
    read_metrics_log,
    run_expecting_error,
    save_model,
    train_in_process,
)

FORMAT_3 = Path(__file__).parent / "format_3"
FORMAT_2 = Path(__file__).parent / "format_2"
FORMAT_1 = Path(__file__).parent / "format_1"  # never regenerated: every release must open these


@pytest.mark.parametrize("run", [FORMAT_1 / "run", FORMAT_2, FORMAT_3], ids=["1", "2", "3"])
def test_released_checkpoint_reproduces_logged_loss(run):
    generator = Storyteller.load(run / "last.pt", "cpu", "float32")
    tokens = Corpus.open(FORMAT_1 / "tokens").validation
    if run.parent == FORMAT_1:
        tokens = tokens[:193]  # format 1's runs evaluated only complete windows
    loss = compute_mean_loss(generator.model, iter_windows(tokens, 32), torch.device("cpu"))
    assert loss == pytest.approx(read_metrics_log(run)[-1]["validation_loss"], abs=1e-4)
    assert "“Hi,” said" in generator.tell("Bob met a dog", temperature=0)


@pytest.mark.parametrize("run", [FORMAT_1 / "run", FORMAT_2, FORMAT_3], ids=["1", "2", "3"])
def test_released_run_resumes_with_format_1_tokens(tmp_path, run):
    output_directory = shutil.copytree(run, tmp_path / "run")
    step = load_checkpoint(output_directory / "last.pt").step
    first_step = read_metrics_log(output_directory)[0]["step"]
    train_in_process(
        "--resume", "--out", output_directory, "--data", FORMAT_1 / "tokens", "--steps", step + 3
    )
    assert [record["step"] for record in read_metrics_log(output_directory)] == list(
        range(first_step, step + 4)
    )
    assert read_metrics_log(output_directory)[-1]["validation_loss"] < 0.5


def test_save_and_load_round_trip_trainable_model(tmp_path):
    original, tokens = build_random_model(), torch.randint(200, (1, 9))
    save(str(tmp_path / "new/best.pt"), original, Tokenizer(VOCABULARY))
    model, tokenizer = load(str(tmp_path / "new"))
    torch.testing.assert_close(model(tokens), original(tokens), atol=0, rtol=0)
    model(tokens).sum().backward()
    assert all(weight.grad.any() for weight in model.parameters())
    assert tokenizer.decode(tokenizer.encode("the cat")) == "the cat"
    with pytest.raises(ValueError, match="vocab_size=300"):
        save(tmp_path / "m.pt", build_random_model(vocab_size=300), tokenizer)


def test_load_rejects_flipped_bit_in_any_member(trained, tmp_path):
    original_bytes, path = (trained / "last.pt").read_bytes(), tmp_path / "m.pt"
    for member in zipfile.ZipFile(trained / "last.pt").infolist():
        header = struct.unpack_from("<HH", original_bytes, member.header_offset + 26)
        damaged = bytearray(original_bytes)
        damaged[member.header_offset + 30 + sum(header) + member.file_size // 2] ^= 4
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            load_checkpoint(path)
    for script in ("generate.py", "evaluate.py", "export.py"):
        assert "damaged" in run_expecting_error(script, "--checkpoint", path, cwd=tmp_path)


def test_load_rejects_code_with_different_logits(tmp_path, monkeypatch):
    def attend_in_window(query, key, value):  # too wide for a short probe to detect
        window_mask = torch.ones(query.shape[2], key.shape[2]).tril().triu(-24).bool()
        return F.scaled_dot_product_attention(query, key, value, window_mask)

    for owner, name, replacement in (
        (F, "silu", F.gelu),
        (transformer, "attend", attend_in_window),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, replacement)
            path = save_model(build_random_model(), tmp_path / "m.pt")
            assert load(path)
        with pytest.raises(ValueError, match="other code.*different logits"):
            load(path)


@pytest.mark.parametrize(
    ("config", "pattern", "message"),
    [
        ({"layers": 10**9}, ".", "damaged"),
        ({"layers": 256, "width": 16_384, "ffn_width": 65_536}, ".", "damaged"),
        ({}, "(", "damaged"),
        ({"layers": 3}, ".", "other code.*blocks.2"),
    ],
)
def test_load_rejects_corrupt_config(tmp_path, config, pattern, message):
    contents = torch.load(save_model(build_random_model(), tmp_path / "m.pt"))
    contents["config"] |= config
    contents["vocabulary"] = json.dumps(json.loads(VOCABULARY) | {"pattern": pattern})
    torch.save(contents, tmp_path / "m.pt")
    with pytest.raises(ValueError, match=message):
        load_checkpoint(tmp_path / "m.pt")


def test_best_checkpoint_stores_no_path(trained, tokens_directory):
    assert tokens_directory.name.encode() in (trained / "last.pt").read_bytes()
    assert tokens_directory.parent.name.encode() not in (trained / "best.pt").read_bytes()


class MakesDirectoryWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_load_executes_no_pickled_code(tmp_path):
    torch.save(
        {"microlm_format": 1, "config": MakesDirectoryWhenUnpickled(tmp_path / "ran")},
        tmp_path / "m.pt",
    )
    with pytest.raises(ValueError, match="not a MicroLM checkpoint"):
        load_checkpoint(tmp_path / "m.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("fraction", [0, 0.001, 0.5, 0.999])
def test_load_rejects_truncated_file(tmp_path, fraction):
    path = save_model(build_random_model(), tmp_path / "m.pt")
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(ValueError, match="truncated"):
        load_checkpoint(path)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"weight": torch.ones(2)}, "not a MicroLM"),
        (torch.ones(2), "not a MicroLM"),
        ({"microlm_format": 1}, "not a MicroLM"),
        ({"microlm_format": 5}, "Update MicroLM"),
    ],
)
def test_load_rejects_foreign_or_newer_file(tmp_path, contents, message):
    torch.save(contents, tmp_path / "m.pt")
    with pytest.raises(ValueError, match=message):
        load_checkpoint(tmp_path / "m.pt")


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads /proc/self/maps")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_storyteller_unmaps_checkpoint_file(trained, tmp_path, dtype):
    path = shutil.copy(trained / "last.pt", tmp_path)
    checkpoint = load_checkpoint(Path(path))
    assert path in Path("/proc/self/maps").read_text()  # mapped, so unused parts are never read
    del checkpoint
    generator = Storyteller.load(path, "cpu", dtype)
    assert generator.tell(seed=0)
    assert path not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(("context", "window"), [(32, 16), (1500, 1400)])
def test_fingerprint_detects_sliding_window_in_last_layer(tmp_path, context, window):
    def attend_in_window(query, key, value):
        window_mask = torch.ones(query.shape[2], key.shape[2]).tril().triu(1 - window).bool()
        return F.scaled_dot_product_attention(query, key, value, window_mask)

    model = build_random_model(layers=4, context_length=context)
    model.blocks[3].attention.attend = attend_in_window
    with pytest.raises(ValueError, match="different logits.*--ignore-code-changes"):
        load(save_model(model, tmp_path / "m.pt"))
    loaded_model, _ = load(tmp_path / "m.pt", ignore_code_changes=True)
    torch.testing.assert_close(loaded_model.state_dict(), model.state_dict())


def test_removed_config_field_is_rejected_only_if_logits_differ(tmp_path):
    for gain, path in ((1, tmp_path / "off.pt"), (2, tmp_path / "on.pt")):
        model = build_random_model()
        model.norm.register_forward_hook(lambda _, __, output, gain=gain: gain * output)
        contents = torch.load(save_model(model, path))
        contents["config"]["gain"] = gain
        torch.save(contents, path)
    assert load(tmp_path / "off.pt")
    with pytest.raises(ValueError, match="other code.*no field 'gain'"):
        load(tmp_path / "on.pt")


def test_format_2_and_hf_llama_are_rejected_only_by_different_code(tmp_path, monkeypatch):
    write_llama(tmp_path / "llama")
    for path in (FORMAT_2 / "last.pt", tmp_path / "llama"):
        monkeypatch.setattr(F, "silu", lambda x: x * x.sigmoid())
        assert load(path)
        with monkeypatch.context() as patch:
            patch.setattr(transformer.SwiGLU, "forward", lambda self, x: self.w2(self.w1(x)))
            with pytest.raises(ValueError, match="different logits"):
                load(path)
            assert load(path, ignore_code_changes=True)


def test_unmodified_model_saves_and_loads_without_fingerprint(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "build_probe_tokens", None)
    assert load(save_model(build_random_model(), tmp_path / "m.pt"))


def test_save_accepts_compiled_bfloat16_model_and_directory(tmp_path):
    model = build_random_model(positions="rope").bfloat16()
    save(tmp_path, torch.compile(model), Tokenizer(VOCABULARY))
    loaded_model, _ = load(tmp_path / "best.pt")
    assert model.training and model.norm.weight.dtype == torch.bfloat16
    torch.testing.assert_close(
        loaded_model.state_dict(), model.float().state_dict(), atol=0, rtol=0
    )


def test_safetensors_file_error_suggests_directory(tmp_path):
    write_llama(tmp_path / "llama")
    with pytest.raises(ValueError, match="for other programs.*directory"):
        load(tmp_path / "llama/model.safetensors")


def test_load_then_save_keeps_metadata_unless_overridden(tmp_path):
    metadata = ModelMetadata(synthetic=True, has_endings=False, chats=True, published=True)
    save(tmp_path / "a.pt", build_random_model(), Tokenizer(VOCABULARY), **asdict(metadata))
    save(tmp_path / "b.pt", *load(tmp_path / "a.pt"))
    assert load_checkpoint(tmp_path / "b.pt").metadata == metadata
    save(tmp_path / "c.pt", *load(tmp_path / "a.pt"), chats=False)
    assert asdict(load_checkpoint(tmp_path / "c.pt").metadata) == asdict(metadata) | {
        "chats": False
    }


def test_save_uses_format_4_only_for_extended_vocabulary(tmp_path):
    extended = json.dumps(json.loads(VOCABULARY) | {"eos_token_ids": [EOS_TOKEN_ID]})
    for vocabulary, expected_format in ((VOCABULARY, 3), (extended, 4)):
        path = save_model(build_random_model(), tmp_path / "m.pt", vocabulary)
        assert torch.load(path)["microlm_format"] == expected_format
        assert load(path)[1].vocabulary == vocabulary


def test_run_directory_falls_back_to_last_checkpoint_with_note(tmp_path):
    save_model(build_random_model(), tmp_path / "last.pt")
    (note,) = load_checkpoint(tmp_path).notes
    assert "no best.pt" in note and "last.pt" in note
    assert load_checkpoint(tmp_path / "last.pt").notes == ()
    with pytest.raises(ValueError, match="use .*last.pt"):
        load(tmp_path / "best.pt")
    save(tmp_path, *load(tmp_path))
    assert (tmp_path / "best.pt").exists() and load_checkpoint(tmp_path).notes == ()


@pytest.mark.parametrize(
    ("path", "fix"),
    [
        ("Qwen/Qwen2.5-0.5B", "Add hf: .* hf:Qwen/Qwen2.5-0.5B"),
        ("runs/missing", "Train one"),
        ("missing/best.pt", "Train one"),
    ],
)
def test_missing_checkpoint_error_suggests_hf_prefix_for_hub_name(tmp_path, monkeypatch, path, fix):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    with pytest.raises(ValueError, match=fix):
        load(path)


@pytest.mark.parametrize(
    "overrides",
    [
        {"positions": "learned"},
        {"positions": "rope", "heads": 4, "kv_heads": 2, "tied_head": True, "rope_base": 50},
        {"positions": "rope", "context_length": 4096, "layers": 1, "norm_epsilon": 0.1},
        {"layers": 0},
        {"kind": "bigram"},
    ],
)
def test_reference_fingerprint_matches_unmodified_model(overrides):
    model = build_random_model(**overrides)
    reference = fingerprint.compute_reference_fingerprint(model.config, model.state_dict())
    actual = fingerprint.compute_fingerprint(model)
    assert fingerprint.are_rows_close(actual, reference, fingerprint.TOLERANCE / 4)


def test_fingerprint_comes_from_saved_model_and_not_from_rebuilt_one(tmp_path):
    model = build_random_model(positions="rope").train()
    model.rotary.sin.mul_(0.5)  # non-persistent, so a rebuilt model lacks this change
    Checkpoint(model, Tokenizer(VOCABULARY)).write(tmp_path / "m.pt")
    assert model.training
    with pytest.raises(ValueError, match="different logits"):
        load(tmp_path / "m.pt")
