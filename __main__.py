"""The `microlm` entry point that `pip install` creates. Each command runs one of the scripts."""

import os
import signal
import subprocess
import sys
from pathlib import Path

# command: (script, description)
COMMANDS = {
    "download": ("data/data_download.py", "download TinyStories or another hub data set"),
    "sample-data": ("data/data_sample.py", "generate synthetic stories, with no download"),
    "prepare": ("data/data_preprocessing.py", "clean, deduplicate, split and tokenize text"),
    "train": ("train.py", "train or fine-tune a model"),
    "generate": ("generate.py", "generate text, or chat"),
    "evaluate": ("evaluate.py", "evaluate checkpoints: loss, generation metrics and benchmarks"),
    "export": ("export.py", "export a model for transformers or llama.cpp"),
    "plot": ("plot.py", "compare runs in a table and a plot"),
}


def print_help() -> None:
    print("usage: microlm COMMAND [options]\n")
    for command, (_, description) in COMMANDS.items():
        print(f"  {command:<12} {description}")
    print("\nexample:\n  microlm train --help")


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        print_help()
        return
    if command not in COMMANDS:
        sys.exit(f"error: unknown command {command!r}. Choose from {', '.join(COMMANDS)}.")

    # A new interpreter has the script's directory on sys.path, so `data`, `model` and `training`
    # need not be installed as top-level packages. cli.rewrite_commands reads MICROLM_COMMANDS.
    script, _ = COMMANDS[command]
    argv = [sys.executable, str(Path(__file__).parent / script), *arguments]
    pairs = [f"{path}={name}" for name, (path, _) in COMMANDS.items()]
    os.environ["MICROLM_COMMANDS"] = ",".join(pairs)
    if os.name != "nt":
        os.execv(sys.executable, argv)  # replace this process, so that signals reach the script
    signal.signal(signal.SIGINT, lambda *_: None)  # Windows sends Ctrl-C to the child as well
    sys.exit(subprocess.call(argv))


if __name__ == "__main__":
    main()
