"""Generate text with a trained model, or chat with it."""

from __future__ import annotations

__lazy_modules__ = ["model.chat", "model.explain", "model.sampling", "model.storyteller"]

import argparse
import gc
import io
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import chain, repeat
from pathlib import Path

import cli
from model import UserError
from model.chat import Chat
from model.explain import attention_maps, draw_attention, format_alternatives
from model.sampling import truncate_to_context
from model.settings import Sampling
from model.storyteller import Story, Storyteller

EXPLAIN_MAX_TOKENS = 20
ATTENTION_MAX_TOKENS = 32
SAMPLING_HELP = {
    "repetition_penalty": "repetition penalty: above 1 lowers the logits of tokens already seen",
    "temperature": "softmax temperature: lower is less random, and 0 is greedy decoding",
    "top_k": "top-k sampling: keep the N most probable tokens; 0 keeps all",
    "top_p": "nucleus sampling: keep the most probable tokens whose probabilities sum to X",
    "min_p": "min-p sampling: keep the tokens with at least X times the highest probability",
}


def parse_args() -> argparse.Namespace:
    parser = cli.ArgumentParser(
        __doc__, 'python generate.py --prompt "Once upon a time" --top-p 0.95'
    )
    add, defaults = parser.add_argument, Sampling()
    add(
        "--checkpoint",
        type=Path,
        default=cli.BEST_CHECKPOINT,
        metavar="PATH",
        help="checkpoint file, run directory, Hugging Face directory or hf:OWNER/NAME",
    )
    cli.add_ignore_code_changes_option(add)

    add_input = parser.add_mutually_exclusive_group().add_argument
    add_input("--prompt", default="", metavar="TEXT", help="prompt to continue (default: none)")
    add_input("--prompts", type=Path, metavar="FILE", help="UTF-8 file with one prompt per line")
    add_input("--interactive", action="store_true", help="read prompts from stdin, one per line")
    add_input("--chat", action="store_true", help="multi-turn chat, with one message per line")
    add("--system", metavar="TEXT", help="system prompt for --chat")

    add("--words", nargs="+", metavar="WORD", help="required words that each completion contains")
    add("--stop", nargs="+", metavar="TEXT", help="stop strings: a completion ends before any one")
    add(
        "--num-samples",
        type=cli.build_range_parser(int, 1, 10**9),
        default=1,
        metavar="N",
        help="number of completions per prompt",
    )
    add(
        "--max-tokens",
        type=int,
        metavar="N",
        help="maximum new tokens per completion "
        f"(default: {defaults.max_tokens}; {EXPLAIN_MAX_TOKENS} with --explain)",
    )
    for name, help_text in SAMPLING_HELP.items():
        default = getattr(defaults, name)
        flag = "--" + name.replace("_", "-")
        metavar = "N" if isinstance(default, int) else "X"
        add(flag, type=type(default), default=default, metavar=metavar, help=help_text)
    add("--seed", type=int, metavar="N", help="random seed for sampling (default: random)")

    add("--quantize", choices=["int8"], help="weight-only quantization, which is faster on a CPU")
    add("--plain", action="store_true", help="eager mode: run the model's own code, no fast path")
    cli.add_device_options(add)

    add_output = parser.add_mutually_exclusive_group().add_argument
    add_output("--json", action="store_true", help="JSON Lines output, one object per completion")
    add_output("--explain", action="store_true", help="print each token's top alternatives")
    add("--attention", type=Path, metavar="FILE.png", help="plot the attention map of each head")

    args = parser.parse_args()
    if args.attention and (args.attention.suffix.lower() != ".png" or args.attention.is_dir()):
        parser.error(f"--attention needs a file name that ends in .png, not {args.attention}")
    if args.system is not None and not args.chat:
        parser.error("--system needs --chat")
    if args.chat and (args.explain or args.attention or args.num_samples > 1):
        parser.error("--explain, --attention and --num-samples need a prompt, not --chat")
    if args.explain and args.max_tokens is None:
        args.max_tokens = EXPLAIN_MAX_TOKENS
    return args


def read_prompts(path: Path) -> list[str]:
    encoding_error = UserError(f"--prompts {path} is not UTF-8 text. Save it as UTF-8.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise encoding_error from None
    if "\0" in text:  # UTF-16 without a byte-order mark can be valid UTF-8
        raise encoding_error
    prompts = [line for line in text.split("\n") if line.strip()]
    if not prompts:
        raise UserError(f"--prompts {path} has no prompts. Put one on each line.")
    return prompts


def read_stdin_lines(instruction: str) -> Iterator[str]:
    cli.log_message(f"{instruction}\nCtrl-C stops the generation. At the prompt, it exits.")
    is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if is_terminal:
        with suppress(ImportError):  # Windows has no readline; its console edits lines by itself
            import readline  # noqa: F401  (importing it gives `input` line editing and a history)
    elif isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", newline=None)  # a file, in any locale
    try:
        while True:
            if is_terminal:
                print()  # not part of the prompt, which libedit redraws as the line is edited
            elif sys.stdin.isatty():
                print("\n> ", end="", file=sys.stderr, flush=True)
            yield input("> " if is_terminal else "")
    except UnicodeDecodeError:
        raise UserError("The input is not UTF-8 text. Save it as UTF-8.") from None
    except (EOFError, KeyboardInterrupt):
        cli.log_message("")


def write_stdout(text: str) -> None:
    print(cli.escape_control_codes(text), end="", flush=True)


def load_generator(args: argparse.Namespace) -> Storyteller:
    path = args.checkpoint
    if path.name == "best.pt" and not path.exists() and path.with_name("last.pt").exists():
        path = path.parent  # a run that stopped before its first validation: this selects last.pt

    gc.disable()  # importing torch leaves no garbage, and collecting takes a fifth of the import
    try:
        # By default this runs the fused model in model/fast/, not model/transformer.py. With
        # --plain, or after any edit, it runs the model's own `forward` under `sampling.generate`.
        generator = Storyteller.load(
            path,
            device=args.device,
            dtype=args.dtype,
            quantize=args.quantize,
            plain=args.plain,
            ignore_code_changes=args.ignore_code_changes,
        )
        gc.freeze()
    finally:
        gc.enable()

    if args.attention and (generator.config.kind == "bigram" or not generator.config.layers):
        raise UserError("This model has no attention layers. Remove --attention.")
    for note in generator.notes:
        cli.log_message(note)
    if generator.metadata.synthetic:
        cli.log_message("This model was trained on synthetic stories from data/data_sample.py.")
    if args.chat and not generator.metadata.chats:
        cli.log_message("This model was not trained on chats. See docs/fine-tuning.md.")
    return generator


def print_completions(
    generator: Storyteller, prompts: list[str], config: Sampling, args: argparse.Namespace
) -> None:
    for prompt in prompts:
        token_ids = generator.encode(prompt)
        window = truncate_to_context(token_ids, generator.config.context_length)
        if len(window) < len(token_ids):
            length = len(token_ids) - 1 if generator.metadata.has_endings else len(token_ids)
            cli.log_message(
                f"A prompt of {length:,} tokens is truncated: "
                f"the model sees its last {len(window)}."
            )

    stream = None if args.json else write_stdout
    if stream:  # the first completion is streamed; the others are printed when complete
        stream(generator.strip_trailing_spaces(prompts[0]))
    repeated_prompts = chain.from_iterable(repeat(prompt, args.num_samples) for prompt in prompts)
    completions = generator.stories(repeated_prompts, config, args.seed, stream)
    first_completion = next(completions)
    for completion in chain([first_completion], completions):
        if args.json:
            write_stdout(json.dumps(asdict(completion)) + "\n")
        elif completion is first_completion:
            write_stdout("\n")
        else:
            write_stdout(f"\n---\n\n{completion.prompt}{completion.text}\n")
        if args.explain:
            if config.stop:  # a stop string ends a completion without an EOS token
                completion = replace(completion, ended=False)
            write_stdout(f"\n{format_alternatives(generator, completion)}\n")
    if args.attention:
        plot_attention(args.attention, generator, first_completion)


def plot_attention(path: Path, generator: Storyteller, completion: Story) -> None:
    context_length = generator.config.context_length
    prompt_tokens = truncate_to_context(generator.encode(completion.prompt), context_length)
    tokens = prompt_tokens + completion.tokens
    tokens = tokens[: min(ATTENTION_MAX_TOKENS, context_length)]
    draw_attention(path, attention_maps(generator.eager_model, tokens), generator.tokenizer, tokens)
    cli.log_message(f"Wrote the attention maps of the first {len(tokens)} tokens to {path}")


def print_reply(chat: Chat, message: str, config: Sampling, args: argparse.Namespace) -> None:
    expected_message_count = len(chat.messages) + 2
    reply = chat.reply(message, config, args.seed, None if args.json else write_stdout)
    write_stdout(json.dumps(asdict(reply)) + "\n" if args.json else "\n")
    if len(chat.prompt) > chat.generator.config.context_length:
        cli.log_message("That message exceeds the context length, so the model saw only its end.")
    elif len(chat.messages) < expected_message_count:
        cli.log_message("The context is full, so the oldest turns were dropped.")


def run_interactive_loop(
    generator: Storyteller, config: Sampling, args: argparse.Namespace
) -> None:
    chat = Chat(generator, args.system) if args.chat else None
    instruction = "Type a message." if chat else "Type a prompt, or press Enter for none."
    for line in read_stdin_lines(instruction):
        try:
            if chat is None:
                print_completions(generator, [line], config, args)
            elif line.strip():
                print_reply(chat, line, config, args)
        except KeyboardInterrupt:
            print()
        except cli.USER_ERRORS as error:
            if chat and not sys.stdin.isatty():  # the later messages would lack this turn
                raise
            cli.log_message(str(error))


def main() -> None:
    args = parse_args()
    config = Sampling(**cli.get_overrides(args, Sampling))
    prompts = read_prompts(args.prompts) if args.prompts else [args.prompt]
    cli.configure_malloc()
    generator = load_generator(args)
    if args.interactive or args.chat:
        run_interactive_loop(generator, config, args)
    else:
        print_completions(generator, prompts, config, args)


if __name__ == "__main__":
    cli.run_script(main)
