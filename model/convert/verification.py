"""The check that an export's source files compute the logits of the model that was exported."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from .. import UserError
from ..checkpoint.fingerprint import are_rows_close, build_probe_tokens
from ..factory import Model
from .model_code import MODULE_PREFIX, WEIGHT_PREFIX

# Computes logits from an export's files alone. It omits the wrapper, as `transformers` takes
# seconds to import.
VERIFICATION_SCRIPT = f"""
import json, pathlib, sys, types, safetensors.torch, torch
directory, tensor_path = map(pathlib.Path, sys.argv[1:])
sys.modules["exported"] = types.ModuleType("exported")
sys.modules["exported"].__path__ = [str(directory)]
from exported.{MODULE_PREFIX}model_config import ModelConfig
from exported.{MODULE_PREFIX}model_factory import build_model
config = json.loads((directory / "config.json").read_bytes())
model = build_model(ModelConfig(**config["model_config"])).eval()
weights = safetensors.torch.load_file(directory / "model.safetensors")
weights |= {{alias: weights[name] for alias, name in config["tied_weights"].items()}}
model.load_state_dict({{name.removeprefix("{WEIGHT_PREFIX}"): weights[name] for name in weights}})
with torch.no_grad():
    torch.save(model(torch.load(tensor_path)), tensor_path)
"""


@torch.no_grad()
def verify_model_code(directory: Path, model: Model) -> None:
    """Check that the export just written to `directory` computes `model`'s logits.

    It runs in a new process, where a patch that the exported files do not apply is absent.
    """
    tokens = build_probe_tokens(model.config)
    with tempfile.TemporaryDirectory() as temporary_directory:
        tensor_path = Path(temporary_directory, "tensor.pt")
        torch.save(tokens, tensor_path)
        # -P keeps the working directory off sys.path, and -B writes no __pycache__.
        command = [sys.executable, "-P", "-B", "-c", VERIFICATION_SCRIPT]
        command += [str(directory.resolve()), str(tensor_path)]
        result = subprocess.run(
            command, cwd=temporary_directory, capture_output=True, text=True, errors="replace"
        )
        if result.returncode != 0:
            last_line = result.stderr.strip().rpartition("\n")[2]
            problem = f"fails ({last_line or f'exit status {result.returncode}'})"
        elif not are_rows_close(torch.load(tensor_path, weights_only=True), model(tokens)):
            problem = "computes other logits"
        else:
            return
    raise UserError(
        f"The exported model code {problem} outside MicroLM, so nothing was written. An export "
        "includes model/factory.py and the modules that it imports: move your modification there, "
        "and keep random or file-based state in parameters or persistent buffers."
    )
