"""The initial weights: a random initialization, or those of a checkpoint."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from model import UserError
from model.config import ModelConfig
from model.factory import Model, build_model

NORMAL_INIT_STD = 0.02  # as in GPT-2 and Llama
# The unigram prior:
STD_SAMPLE_ROWS = 999  # enough rows to estimate an embedding's standard deviation
CONSTANT_FEATURE_STDS = 3  # large enough to be nearly constant after RMSNorm
PROBE_TOKENS = 16
COUNT_SMOOTHING = 0.1  # gives an unused token ID a finite logit
MAX_PRIOR_LOGIT = 7  # roughly centers the logits, which keeps the head's first column small


def initialize_model(
    config: ModelConfig,
    method: str,
    seed: int,
    token_counts: np.ndarray,
    weights: dict[str, Tensor] | None = None,
) -> Model:
    """Return a model on the CPU that has `weights`, or else is initialized by `method`."""
    torch.manual_seed(seed)  # the same in every process
    model = build_model(config)
    if weights is not None:
        load_weights(model, weights)
    elif method == "normal":
        init_normal(model)
    elif get_effective_method(model, method) == "unigram":
        init_unigram_prior(model, token_counts)
    return model


def get_effective_method(model: Model, method: str) -> str:
    """The unigram prior needs a head with a weight of its own, so a tied head goes without it."""
    if method == "unigram" and "lm_head.weight" not in dict(model.named_parameters()):
        return "constructor"
    return method


def load_weights(model: Model, weights: dict[str, Tensor]) -> None:
    """Load `weights`, adapting a learned position embedding to the model's positions."""
    weights = dict(weights)
    position_embedding = weights.pop("position_embedding.weight", None)
    if position_embedding is not None and model.config.positions == "rope":
        mean_position = position_embedding.mean(0)  # the component that all positions share
        weights["token_embedding.weight"] = weights["token_embedding.weight"] + mean_position
    elif position_embedding is not None:
        weights["position_embedding.weight"] = position_embedding[: model.config.context_length]

    stored_shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    expected_shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    for name in sorted(stored_shapes.keys() | expected_shapes.keys()):
        if stored_shapes.get(name) != expected_shapes.get(name):
            raise UserError(
                f"Parameter {name} has shape {stored_shapes.get(name)} in the checkpoint, but the "
                f"model expects {expected_shapes.get(name)}. Remove the options that change it."
            )
    model.load_state_dict(weights)


def init_normal(model: Model) -> None:
    """Draw every linear and embedding weight from a normal distribution, and zero the biases."""
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=NORMAL_INIT_STD)
        if isinstance(module, nn.Linear) and module.bias is not None:
            nn.init.zeros_(module.bias)
    if model.config.tied_head:  # then the constructor zeroes the final norm
        nn.init.ones_(model.get_parameter("norm.weight"))


@torch.no_grad()
def init_unigram_prior(model: Model, token_counts: np.ndarray) -> None:
    """Make a new model predict each token's frequency, which would take hundreds of steps to learn.

    The head has no bias to hold the prior. Instead, feature 0 of every embedding is a constant,
    and column 0 of the head maps it to the logarithm of each token's count.
    """
    weights = dict(model.named_parameters())
    embeddings = [weight for name, weight in weights.items() if name.endswith("_embedding.weight")]
    std = math.hypot(*(embedding[:STD_SAMPLE_ROWS].std() for embedding in embeddings))
    for embedding in embeddings:
        embedding[:, 0] = CONSTANT_FEATURE_STDS * std / len(embeddings)
    # With ones in that column, the logits equal feature 0 at the head's input.
    head = weights["lm_head.weight"]
    head[:, 0] = 1
    tokens = torch.arange(min(PROBE_TOKENS, model.config.context_length))[None]
    feature = model.eval()(tokens).mean(dim=-1)
    model.train()
    least_squares_scale = (feature.mean() / feature.square().mean()).nan_to_num()
    log_frequencies = np.log((token_counts + COUNT_SMOOTHING) / token_counts.max())
    head[:, 0] = torch.from_numpy(log_frequencies + MAX_PRIOR_LOGIT) * least_squares_scale
