"""The FLOPs that a run executes, which depend on how many rows of the head it multiplies by."""

from dataclasses import asdict

from evaluation.flops import estimate_flops_per_token
from model.config import ModelConfig
from model.factory import Model
from training.context import TrainingContext
from training.validation import can_fuse_loss

MAX_CURVE_POINTS = 10
MAX_CURVE_COST = 0.25  # of the training FLOPs; only a very short run reaches it


def estimate_training_flops(config: ModelConfig, head_row_count: int) -> int:
    """Return the FLOPs of one token's forward and backward pass, with a head of this many rows."""
    matmul_weight_count = config.block_parameter_count + head_row_count * config.width
    fields = asdict(config) | {"tied_head": True, "positions": "rope"}  # no weights but matmuls'
    return estimate_flops_per_token(fields, matmul_weight_count)


def count_curve_points(model: Model, context: TrainingContext, head_row_count: int) -> int:
    """Return how many evenly spaced validations the loss curve gets, unless --eval-every is set."""
    if context.runtime_config.eval_every:
        return 0
    config = context.model_config
    validation_tokens = min(
        context.training_config.validation_tokens, len(context.data.corpus.validation)
    )
    validation_row_count = config.vocab_size
    if can_fuse_loss(model, context):
        validation_row_count = context.unique_head_row_count
    forward_flops = estimate_training_flops(config, validation_row_count) / 3
    training_flops = context.total_tokens * estimate_training_flops(config, head_row_count)
    affordable_count = MAX_CURVE_COST * training_flops / (validation_tokens * forward_flops)
    return min(MAX_CURVE_POINTS, int(affordable_count))
