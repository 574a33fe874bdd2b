"""Step 3's losses, token by token. Every tensor is [answers, tokens] in fp32; a mask is True at real tokens."""

import torch
from torch import Tensor

EXP_BOUND = 10.0


def policy_loss(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor, clip: float
) -> tuple[Tensor, Tensor]:
    """Sum of -min(ratio * A, clip(ratio, 1 - clip, 1 + clip) * A), where ratio = pi / pi_old.

    Also returns the number of tokens at which the clip holds, and so stops the gradient.
    """
    ratio = bounded_exp((log_probs - old_log_probs).where(mask, 0.0))
    advantages = advantages.where(mask, 0.0)
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip)
    return torch.maximum(free, clipped).sum(), (clipped > free).sum()


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, mask: Tensor, clip: float) -> Tensor:
    """Sum of max((V - R)^2, (clip(V, V_old - clip, V_old + clip) - R)^2) / 2."""
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    errors = [(estimate - returns).where(mask, 0.0).square() for estimate in (values, clipped)]
    return torch.maximum(*errors).sum() / 2


def kl_loss(log_probs: Tensor, reference_log_probs: Tensor, mask: Tensor, kind: str) -> Tensor:
    """GRPO's KL term. With d = log(pi / pi_ref), the sum of k2 = d^2 / 2 or of k3 = exp(-d) + d - 1."""
    d = (log_probs.float() - reference_log_probs.float()).where(mask, 0.0)
    return (d.square() / 2 if kind == "k2" else bounded_exp(-d) + d - 1).sum()


def bounded_exp(x: Tensor) -> Tensor:
    """exp(x), continued along its tangent past a bound. A plain clamp would zero the gradient or flip its sign."""
    x = x.float()
    inside = x.clamp(max=EXP_BOUND)
    return inside.exp() * (1 + (x - inside))
