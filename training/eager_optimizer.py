"""A base class for optimizers that are never called from compiled code."""

import inspect

from torch.optim import Optimizer


class EagerOptimizer(Optimizer):
    """torch decorates these methods to hide them from torch.compile, and the decorator imports the
    compiler at its first call. Without it, an uncompiled run is 2 seconds shorter."""

    add_param_group = inspect.unwrap(Optimizer.add_param_group)
    state_dict = inspect.unwrap(Optimizer.state_dict)
    load_state_dict = inspect.unwrap(Optimizer.load_state_dict)
