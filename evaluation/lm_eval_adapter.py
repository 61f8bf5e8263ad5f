"""A checkpoint as a language model of lm-evaluation-harness (`lm-eval`).

The harness sends three types of request: `loglikelihood` (multiple choice and cloze tasks),
`loglikelihood_rolling` (perplexity of whole documents) and `generate_until`. Tokenization and
truncation follow the harness's own `hf` model, so that scores are comparable with published ones.
"""

import math
import sys
from functools import cached_property
from itertools import groupby
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs

import cli
from evaluation.evaluator import Evaluator
from evaluation.log_likelihood import split_into_windows
from model import UserError
from model.settings import Sampling
from model.storyteller import Storyteller

TokenizedRequest = tuple[tuple[str, str], list[int], list[int]]  # texts, context, continuation


class LMEvalAdapter(TemplateLM):
    def __init__(self, evaluator: Evaluator, context_length: int, seed: int = 0) -> None:
        super().__init__()
        self.evaluator, self.context_length, self.seed = evaluator, context_length, seed
        self.checkpoint = evaluator.checkpoint
        self.truncated_request_count = 0  # whose context lost its oldest tokens
        self.progress_file = sys.stderr  # which is redirected while the harness runs

    @property
    def eot_token_id(self) -> int:
        return self.checkpoint.tokenizer.end_of_text

    @property
    def prefix_token_id(self) -> int:
        """The context of a continuation that has none."""
        return self.checkpoint.tokenizer.bos_token_id

    @cached_property
    def generator(self) -> Storyteller:
        return self.evaluator.load_generator()

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_kwargs: Any
    ) -> list[int]:
        """A model whose training documents each followed an EOS token gets one first."""
        tokens = self.checkpoint.tokenizer.encode(string)
        needs_eos = self.checkpoint.metadata.has_endings and tokens[:1] != [self.eot_token_id]
        if needs_eos and add_special_tokens is not False:
            return [self.eot_token_id, *tokens]
        return tokens

    def _loglikelihood_tokens(
        self, requests: list[TokenizedRequest], **_kwargs: Any
    ) -> list[tuple[float, bool]]:
        """`TemplateLM.loglikelihood` tokenizes its requests, and passes them here."""
        pairs = []
        for (_, continuation_text), context, continuation in requests:
            if not continuation:  # it merged into the context's last token
                continuation = self.tok_encode(continuation_text, add_special_tokens=False)
            pairs.append((context or [self.prefix_token_id], continuation))
            if len(context) + len(continuation) - 1 > self.context_length:
                self.truncated_request_count += 1
        return self.score_continuations(pairs)

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        pairs = [
            ([self.prefix_token_id], self.tok_encode(request.args[0], add_special_tokens=False))
            for request in requests
        ]
        return [log_likelihood for log_likelihood, _ in self.score_continuations(pairs)]

    def score_continuations(
        self, pairs: list[tuple[list[int], list[int]]]
    ) -> list[tuple[float, bool]]:
        """Return the log-likelihood of each (context, continuation), and whether it is greedy."""
        windows_by_pair = [split_into_windows(*pair, self.context_length) for pair in pairs]
        windows = list(dict.fromkeys(window for group in windows_by_pair for window in group))
        progress_bar = cli.create_progress_bar(
            iterable=self.evaluator.score_windows(windows),
            total=len(windows),
            file=self.progress_file,
        )
        scores = {score.window: score for score in progress_bar}
        results = []
        for pair_windows in windows_by_pair:
            log_likelihood = sum(scores[window].log_likelihood for window in pair_windows)
            if math.isnan(log_likelihood):  # the harness's argmax would take the first choice
                raise UserError(
                    f"The model's logits are NaN with --dtype {self.evaluator.dtype}. Use float32, "
                    "or a checkpoint whose weights are finite."
                )
            is_greedy = all(scores[window].is_greedy for window in pair_windows)
            results.append((log_likelihood, is_greedy))
        return results

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        texts: list[str] = []
        with cli.create_progress_bar(total=len(requests), file=self.progress_file) as progress_bar:
            for generation_kwargs, group in groupby(requests, key=lambda request: request.args[1]):
                config = build_generation_config(generation_kwargs)
                prompts = [self.encode_prompt(request.args[0], config) for request in group]
                for result in self.generator.stories(prompts, config, self.seed + len(texts)):
                    texts.append(result.text)
                    progress_bar.update()
        return texts

    def encode_prompt(self, text: str, generation_config: Sampling) -> list[int]:
        """Return the latest tokens of `text` that leave room for the generated ones."""
        max_length = self.context_length - generation_config.max_tokens
        if max_length <= 0:  # the window will have to slide in any case
            max_length = max(1, self.context_length // 2)
        tokens = self.tok_encode(text) or [self.prefix_token_id]
        if len(tokens) > max_length:
            self.truncated_request_count += 1
        return tokens[-max_length:]


def build_generation_config(generation_kwargs: dict[str, Any]) -> Sampling:
    """Translate a task's `generation_kwargs`. Decoding is greedy unless they ask for sampling."""
    settings = normalize_gen_kwargs(generation_kwargs)
    return Sampling(
        max_tokens=settings["max_gen_toks"],
        temperature=settings.get("temperature", 1.0) if settings["do_sample"] else 0.0,
        top_k=settings.get("top_k") or 0,
        top_p=settings.get("top_p") or 1.0,
        min_p=settings.get("min_p") or 0.0,
        repetition_penalty=settings.get("repetition_penalty") or 1.0,
        stop=[text for text in settings["until"] if text],
    )
