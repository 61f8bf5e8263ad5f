"""The record of what ran: run.json for plot.py, config.toml to repeat the run, and code/."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from cli import log_message
from data.token_format import META_FILE
from evaluation.flops import estimate_flops_per_token
from evaluation.runs import RECORD_FILE
from model.factory import Model
from model.runtime.atomic_write import atomic_write
from training.config_file import CONFIG_FILE, format_config_file
from training.context import TrainingContext
from training.fast_paths import FastPaths
from training.initialization import get_effective_method
from training.memory import MemoryPlan
from training.option_names import LENGTH_OPTIONS, MODEL_OPTIONS
from training.schedule import TrainState
from training.soft_tying import get_lr_ratio
from training.source_snapshot import hash_source


def count_parameters(model: Model) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def get_effective_settings(
    context: TrainingContext, model: Model, optimizers: list[Optimizer], fast_paths: FastPaths
) -> dict[str, Any]:
    """Return the techniques in effect, which can differ from those requested in modified code."""
    config = context.training_config
    initialization = "checkpoint" if context.init_from else get_effective_method(model, config.init)
    return {
        "softmax": "sampled" if fast_paths.sampled_vocab_size else "full",
        "sampled_vocab_size": fast_paths.sampled_vocab_size,
        "sparse_updates": fast_paths.has_sparse_updates,
        "initialization": initialization,
        "soft_tying": config.soft_tying if get_lr_ratio(model, optimizers) else 0,
        "ema": bool(config.ema),
        "early_stopping": not config.overfit,
        "eval_every": context.runtime_config.eval_every,
        "device": context.hardware.device.type,
        "dtype": context.hardware.dtype_name,
    }


def get_length(settings: dict[str, Any]) -> dict[str, float]:
    return {name: settings[name] for name in LENGTH_OPTIONS if settings.get(name)}


class RunRecord:
    """One invocation's view of the record. Each invocation appends an entry to "history"."""

    def __init__(
        self,
        args: argparse.Namespace,
        context: TrainingContext,
        state: TrainState,
        plan: MemoryPlan,
        model: Model,
        optimizers: list[Optimizer],
        fast_paths: FastPaths,
        sources: dict[str, bytes],
        is_main_process: bool,
    ) -> None:
        self.directory, self.context, self.state, self.plan = args.out, context, state, plan
        self.model, self.optimizers = model, optimizers
        self.fast_paths, self.sources = fast_paths, sources
        self.is_main_process, self.start_step = is_main_process, state.step
        self.ignore_code_changes = args.ignore_code_changes
        previous_record = read_record(args.out / RECORD_FILE) if args.resume else {}
        self.previous_history = previous_record.get("history", [])
        self.schedules = previous_record.get("schedules", {})  # options, by each one's first step
        if state.first_step > 0:
            self.schedules.setdefault("0", {"steps": state.first_step})
        self.corpus_metadata = json.loads((context.data.corpus.directory / META_FILE).read_bytes())

        self.code_hashes = {name: hash_source(source) for name, source in sources.items()}
        self.code_directory = f"code/resume-{len(self.previous_history)}"
        self.has_saved_code = False
        if not self.previous_history:
            if not args.resume or not (args.out / "code").exists():
                self.code_directory = "code"
        elif self.previous_history[-1]["code"] == self.code_hashes:
            self.code_directory = self.previous_history[-1]["code_directory"]
            self.has_saved_code = True

    def write_files(self) -> None:
        """Write the current record. A failure is reported, and does not end the run."""
        if not self.is_main_process:
            return
        self.schedules[str(max(0, self.state.first_step))] = self.get_schedule_options()
        files = {
            RECORD_FILE: json.dumps(self.build_record(), indent=1) + "\n",
            CONFIG_FILE: self.format_config(),
        }
        try:
            if not self.has_saved_code:
                self.save_code()
            for name, text in files.items():
                with atomic_write(self.directory / name) as temporary_path:
                    temporary_path.write_text(text, encoding="utf-8", errors="replace")
        except OSError as error:
            log_message(f"The run's record in {self.directory} was not saved ({error.strerror}).")

    def save_code(self) -> None:
        for name, source in self.sources.items():
            # The suffix keeps Python from importing the copy.
            path = self.directory / self.code_directory / f"{name}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(source)
        self.has_saved_code = True

    def build_record(self) -> dict[str, Any]:
        context, parameter_count = self.context, count_parameters(self.model)
        model_config = asdict(context.model_config)
        training_config = asdict(context.training_config)
        effective_settings = get_effective_settings(
            context, self.model, self.optimizers, self.fast_paths
        )
        history_entry = {
            "step": self.start_step,
            "length": get_length(training_config),
            "effective": effective_settings,
            "code": self.code_hashes,
            "code_directory": self.code_directory,
        }
        return {
            "finished": self.state.finished,
            "given": context.user_overrides,
            "config": model_config,
            "recipe": training_config,
            "effective": effective_settings,
            "parameters": parameter_count,
            "flops_per_token": estimate_flops_per_token(model_config, parameter_count),
            "init_from": context.init_from,
            "tokens": context.data.checksums,
            "corpus": self.corpus_metadata,
            "synthetic": context.metadata.synthetic,
            "device": context.hardware.device.type,
            "dtype": context.hardware.dtype_name,
            "code": self.code_hashes,
            "history": [*self.previous_history, history_entry],
            "schedules": self.schedules,
        }

    def get_schedule_options(self) -> dict[str, Any]:
        """Return the resolved options that an extension of the run can change."""
        state, config = self.state, self.context.training_config
        length: dict[str, float] = {"steps": state.last_step}
        if config.minutes and state.finished:
            # After early stopping, this is the length that gives the same learning rates.
            schedule_steps = round((state.step - state.first_step) / state.progress)
            length = {"steps": state.first_step + schedule_steps}
        elif config.minutes:
            length = {"minutes": config.minutes}
        return length | {
            "ema": config.ema,
            "overfit": config.overfit,
            "eval_every": self.context.runtime_config.eval_every,
            "dtype": self.context.hardware.dtype_name,
            "compile": self.plan.use_compile,
            "sequences_per_pass": self.plan.micro_batch_size,
            "recomputed_blocks": self.plan.checkpointed_blocks,
        }

    def format_config(self) -> str:
        """Return config.toml, which gives every setting a value and leaves none to a rule."""
        context = self.context
        options: dict[str, Any] = {"data": str(context.data.corpus.directory.resolve())}
        if context.init_from and Path(context.init_from).exists():
            options["init_from"] = str(Path(context.init_from).resolve())
        else:
            options["init_from"] = context.init_from
        if self.ignore_code_changes:
            options["ignore_code_changes"] = True

        model_fields = asdict(context.model_config)
        del model_fields["vocab_size"]  # the data determines it
        options["model"] = model_fields.pop("kind")
        for name in MODEL_OPTIONS:
            if name in model_fields and (name != "layers" or model_fields[name]):
                options[name] = model_fields.pop(name)  # --layers does not accept a bigram's 0

        config = context.training_config
        options |= asdict(config) | dict.fromkeys(LENGTH_OPTIONS)
        if config.all_rows or config.plain:
            options["softmax_rows"] = None
        if context.init_from:
            options["init"] = None
        options["device"] = context.hardware.device.type
        options |= asdict(context.runtime_config)
        first_schedule, *extensions = (
            self.schedules[key] for key in sorted(self.schedules, key=int)
        )
        return format_config_file(options | first_schedule, model_fields, extensions)


def read_record(path: Path) -> dict[str, Any]:
    """Return the previous run.json, or {} if it is missing or damaged."""
    try:
        record = json.loads(path.read_bytes())
        if "history" not in record:  # it is from a release that kept only the latest invocation
            entry = {"step": 0, "length": get_length(record["recipe"]), "effective": {}}
            record["history"] = [entry | {"code": record["code"], "code_directory": "code"}]
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    return record
