"""AdamW that also accepts sparse gradients, for which it updates only the rows that they index.

A step uses few of an embedding's 50,257 rows, and updating all of them would double its time.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from training.eager_optimizer import EagerOptimizer


class SparseAdamW(EagerOptimizer, torch.optim.AdamW):
    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    self.update_rows(parameter, parameter.grad.coalesce(), group)
                    parameter.grad = None
        inspect.unwrap(torch.optim.AdamW.step)(self)  # undecorated, as in EagerOptimizer

    def update_rows(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        """Gather the rows, apply torch's AdamW step to them, and scatter them back."""
        state, row_indices = self.state[parameter], gradient.indices()[0]
        if not state:
            state["step"] = parameter.new_zeros((), dtype=torch.float32)
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        weights = parameter.index_select(0, row_indices)
        exp_avg = state["exp_avg"].index_select(0, row_indices)
        exp_avg_sq = state["exp_avg_sq"].index_select(0, row_indices)
        adamw(
            params=[weights],
            grads=[gradient.values()],
            exp_avgs=[exp_avg],
            exp_avg_sqs=[exp_avg_sq],
            max_exp_avg_sqs=[],
            state_steps=[state["step"]],
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            maximize=group["maximize"],
            amsgrad=False,
            fused=True,
        )
        parameter.index_copy_(0, row_indices, weights)
        state["exp_avg"].index_copy_(0, row_indices, exp_avg)
        state["exp_avg_sq"].index_copy_(0, row_indices, exp_avg_sq)
