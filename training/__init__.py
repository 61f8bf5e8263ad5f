"""The components of train.py: configuration, optimizers, schedule, checkpoints and logging."""

from model import UserError


class DivergenceError(UserError):
    """The loss, the gradients or the weights are no longer finite."""
