"""Generation speed against `transformers`, and against llama.cpp if llama-bench is found.

Each round times every sampler once, so that load on the machine affects them equally.
"""

__lazy_modules__ = [
    "benchmarks.baseline",
    "model.checkpoint",
    "model.convert.hf_tokenizer",
    "model.factory",
    "model.storyteller",
    "model.tokenizer",
    "torch",
    "transformers",
]

import argparse
import base64
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import cli
from benchmarks.baseline import build_llama
from benchmarks.harness import (
    ROOT,
    USED_TOKEN_ID_COUNT,
    describe_hardware,
    format_table,
    print_row,
    time_command,
    time_script,
)
from model.checkpoint import load_checkpoint, save
from model.config import DTYPES, PRESETS
from model.convert.hf_tokenizer import GPT2_PATTERN
from model.factory import build_model
from model.settings import Sampling
from model.storyteller import Storyteller
from model.tokenizer import Tokenizer

PROMPT = "Once"
Measurement = Callable[[], float]  # generates once, and returns tokens/s


def write_random_model(path: Path, preset: str) -> None:
    """Speed depends on the shape and on the number of distinct head rows, not on training."""
    torch.manual_seed(0)
    model = build_model(replace(PRESETS[preset], positions="rope"))
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data.normal_(std=weight.shape[1] ** -0.5)
    model.lm_head.weight.data[USED_TOKEN_ID_COUNT - 2 : -1] = 0
    pairs = islice(product(range(256), repeat=2), model.config.vocab_size - 257)
    token_bytes = [bytes([byte]) for byte in range(256)] + [bytes(pair) for pair in pairs]
    tokens = [base64.b64encode(token).decode() for token in token_bytes]
    save(path, model, Tokenizer(json.dumps({"pattern": GPT2_PATTERN, "tokens": tokens})))


def measure_microlm(generator: Storyteller, batch_size: int, config: Sampling) -> float:
    start_time = time.perf_counter()
    list(generator.stories([PROMPT] * batch_size, config))
    return batch_size * config.max_tokens / (time.perf_counter() - start_time)


def measure_transformers(model: Any, prompts: list[list[int]], config: Sampling) -> float:
    start_time = time.perf_counter()
    model.generate(
        torch.tensor(prompts, device=model.device),
        max_new_tokens=config.max_tokens,
        do_sample=True,
        temperature=config.temperature,
        top_k=0,
    ).tolist()
    return len(prompts) * config.max_tokens / (time.perf_counter() - start_time)


def measure_llama_cpp(args: argparse.Namespace) -> float:
    command = [args.llama_bench, "-m", args.gguf, "-p", 0, "-n", args.tokens, "-r", 1]
    command += ["-t", torch.get_num_threads(), "-o", "json"]
    return json.loads(time_command(command).stdout)[0]["avg_ts"]


def build_measurements(
    args: argparse.Namespace, hf_directory: Path | None, batch_size: int
) -> dict[str, Measurement]:
    config = Sampling(max_tokens=args.tokens, stop_at_end=False)
    generator = Storyteller.load(args.checkpoint)
    generators = {"MicroLM default": generator}
    if generator.device.type == "cpu":
        generators["MicroLM int8"] = Storyteller.load(args.checkpoint, quantize="int8")
    measurements: dict[str, Measurement] = {}
    for name, loaded in generators.items():
        for note in loaded.notes:
            cli.log_message(note)
        measurements[name] = partial(measure_microlm, loaded, batch_size, config)

    if generator.config.kind == "bigram":  # transformers has no counterpart
        return measurements
    prompts = [generator.encode(PROMPT)] * batch_size
    for dtype in args.peer_dtypes:
        baseline: Any
        if hf_directory:
            baseline = AutoModelForCausalLM.from_pretrained(hf_directory, dtype=dtype)
        else:  # a model with learned positions is not a Llama, so only its shape is matched
            baseline = build_llama(generator.config).to(getattr(torch, dtype)).eval()
        baseline.to(generator.device)
        baseline.generation_config.eos_token_id = None  # so that it also generates every token
        baseline.generation_config.max_length = None
        measurement = partial(measure_transformers, baseline, prompts, config)
        measurements[f"transformers {dtype}"] = measurement

    if args.gguf and batch_size == 1:
        measurements["llama.cpp"] = partial(measure_llama_cpp, args)
    return measurements


def compare_samplers(measurements: dict[str, Measurement], batch_size: int, rounds: int) -> None:
    speeds: dict[str, list[float]] = {name: [] for name in measurements}
    for _ in range(rounds):
        for name, measure in measurements.items():
            speeds[name].append(measure())
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    transformers_speeds = [speed for name, speed in medians.items() if "transformers" in name]
    baseline_speeds = [max(transformers_speeds, default=None), medians.get("llama.cpp")]
    for name, speed in medians.items():
        ratios = [f"{speed / baseline:.2f}" if baseline else "" for baseline in baseline_speeds]
        print_row(batch_size, name, f"{speed:,.0f}", f"{speeds[name][0]:,.0f}", *ratios)


def measure_time_to_output(rounds: int, *arguments: object) -> float:
    """The median seconds from starting Python to its first byte on stdout."""
    command = [sys.executable, *map(str, arguments)]
    seconds = []
    for _ in range(rounds):
        start_time = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            process.stdout.read(1)
            seconds.append(time.perf_counter() - start_time)
            process.kill()
    return statistics.median(seconds)


def parse_args() -> argparse.Namespace:
    parser = cli.ArgumentParser(__doc__, "python -m benchmarks.sampling --stories 1 64")
    add = parser.add_argument
    parse_count = cli.build_range_parser(int, 1, 10**6)
    add("--checkpoint", type=Path, help="checkpoint or hf:OWNER/NAME (default: random weights)")
    add("--preset", choices=list(PRESETS), default="microlm", help="shape of the random model")
    add("--stories", type=parse_count, nargs="+", default=[1, 16], help="batch sizes")
    add("--tokens", type=parse_count, default=256, help="new tokens in each sequence")
    add("--rounds", type=parse_count, default=3, help="repetitions; the median is reported")
    add("--peer-dtypes", choices=DTYPES, nargs="*", default=DTYPES, help="transformers' dtypes")
    add("--gguf", type=Path, help="GGUF file of the same model (default: a new Q8_0 export)")
    add("--llama-bench", default="llama-bench", help="path of llama.cpp's benchmark program")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    cli.configure_malloc()
    with tempfile.TemporaryDirectory() as directory:
        if args.checkpoint is None:
            args.checkpoint = Path(directory, "random.pt")
            write_random_model(args.checkpoint, args.preset)
        checkpoint_option = ["--checkpoint", args.checkpoint]
        hf_directory = None
        config = load_checkpoint(args.checkpoint).model.config
        if config.positions == "rope" and config.kind != "bigram":
            hf_directory = Path(directory, "llama")
            time_script("export.py", *checkpoint_option, "--out", hf_directory)
            if args.gguf is None and shutil.which(args.llama_bench):
                args.gguf = Path(directory, "model.gguf")
                gguf_options = ["--out", args.gguf, "--format", "gguf", "--gguf-type", "q8_0"]
                time_script("export.py", *checkpoint_option, *gguf_options)

        print(f"{describe_hardware()}\n")
        column_names = ["Batch size", "Sampler", "Tokens/s", "First round"]
        print(format_table([*column_names, "× fastest transformers", "× llama.cpp"]))
        for batch_size in args.stories:
            measurements = build_measurements(args, hf_directory, batch_size)
            compare_samplers(measurements, batch_size, args.rounds)

        import_seconds = measure_time_to_output(args.rounds, "-uc", "import torch; print()")
        seconds = measure_time_to_output(args.rounds, ROOT / "generate.py", *checkpoint_option)
        print(
            f"\nTime to first token: {seconds:.2f} s, with {import_seconds:.2f} s to import torch."
        )


if __name__ == "__main__":
    cli.run_script(main)
