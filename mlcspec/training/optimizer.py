"""Adam in the eigenbasis of each matrix's inputs: a one-sided form of SOAP (Vyas et al., 2024).

A model's states are strongly correlated, and plain Adam spends a short run on their few largest
directions. This costs two matrix products a step, where orthogonalizing the update costs fifteen.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

BETAS = (0.9, 0.99)
WEIGHT_DECAY = 0.1
_COVARIANCE_EVERY, _COVARIANCE_KEPT = 3, 0.9
_BASIS_EVERY = 48


class Optimizer:
    def __init__(self, parameters: Mapping[str, Tensor], block: int, dtype: torch.dtype) -> None:
        """A matrix's inputs are rotated `block` at a time."""
        self._parameters, self._block, self._dtype = parameters, block, dtype
        self.state: dict[str, dict[str, Tensor]] = {name: {} for name in parameters}

    @torch.no_grad()
    def step(self, number: int, rate: float) -> None:
        """`number` counts from 1."""
        for name, parameter in self._parameters.items():
            if (gradient := parameter.grad) is None:
                continue
            state, parameter.grad = self.state[name], None
            if parameter.ndim == 1:
                parameter.sub_(_adam(state, gradient, number), alpha=rate)
                continue
            blocks = self._blocks(gradient).to(self._dtype)
            _follow_inputs(state, blocks, number)
            update = _adam(state, (blocks @ state["basis"]).float(), number).to(self._dtype)
            parameter.mul_(1 - rate * WEIGHT_DECAY)
            self._blocks(parameter).sub_(update @ state["basis"].mT, alpha=rate)

    def restore(self, state: dict[str, dict[str, Tensor]]) -> None:
        """The run may have moved to hardware with another float type."""
        self.state = state
        for each in state.values():
            if "basis" in each:
                each["basis"] = each["basis"].to(self._dtype)

    def _blocks(self, matrix: Tensor) -> Tensor:
        return matrix.view(len(matrix), -1, self._block).transpose(0, 1)


def _adam(state: dict[str, Tensor], gradient: Tensor, number: int) -> Tensor:
    if "mean" not in state:
        state["mean"], state["square"] = torch.zeros_like(gradient), torch.zeros_like(gradient)
    mean = state["mean"].lerp_(gradient, (1 - BETAS[0]) / (1 - BETAS[0] ** number))
    square = state["square"].lerp_(gradient.square_(), (1 - BETAS[1]) / (1 - BETAS[1] ** number))
    return torch.add(square, 1e-20, out=gradient).rsqrt_().mul_(mean)


def _follow_inputs(state: dict[str, Tensor], blocks: Tensor, number: int) -> None:
    """Track the covariance of the gradient's rows, and now and then turn to its eigenvectors."""
    if "basis" not in state:
        count, _, size = blocks.shape
        state["covariance"] = blocks.new_zeros(count, size, size, dtype=torch.float32)
        state["basis"] = torch.eye(size).to(blocks).repeat(count, 1, 1)
    if number % _COVARIANCE_EVERY == 0 or number < _BASIS_EVERY:
        state["covariance"].lerp_((blocks.mT @ blocks).float(), 1 - _COVARIANCE_KEPT)
    if number % _BASIS_EVERY and number not in (3, 8, 20):
        return
    covariance = state["covariance"]
    basis = torch.linalg.eigh(covariance / (covariance.amax((1, 2), True) + 1e-30)).eigenvectors
    basis = basis.to(blocks.dtype).contiguous()
    if "mean" in state:
        turn = state["basis"].mT @ basis
        state["mean"] = (state["mean"].to(turn) @ turn).float()
        state["square"] = (state["square"].to(turn) @ turn.square()).float()
    state["basis"] = basis
