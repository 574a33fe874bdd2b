"""Rewards -> advantages: how much better each token was than expected. Tensors are [answers, tokens]."""

import torch
from torch import Tensor


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """A_t = delta_t + gamma * lam * A_(t+1), where delta_t = r_t + gamma * V_(t+1) - V_t and V is 0 past the end.

    Returns the advantages, and the returns A_t + V_t that the critic is trained towards.
    """
    values = values.where(mask, 0.0)
    next_values = torch.cat([values[:, 1:], torch.zeros_like(values[:, :1])], dim=1)
    advantages = (rewards + gamma * next_values - values).where(mask, 0.0)
    for t in reversed(range(rewards.shape[1] - 1)):
        advantages[:, t] += gamma * lam * advantages[:, t + 1]
    return advantages, advantages + values


def whiten(advantages: Tensor, mask: Tensor, population: Tensor) -> Tensor:
    """(A - mean) / deviation. `population` is every real token's advantage in this step, on all ranks."""
    count = max(len(population), 1)
    mean = population.sum() / count
    variance = (population - mean).square().sum() / count
    return ((advantages - mean) * torch.rsqrt(variance + 1e-8)).where(mask, 0.0)


def rloo(rewards: Tensor, mask: Tensor, group_size: int) -> Tensor:
    """Every token gets its answer's total reward, less the mean total of the other answers to the same prompt."""
    return (_centred_totals(rewards, group_size) * group_size / (group_size - 1)).view(-1, 1) * mask


def grpo(rewards: Tensor, mask: Tensor, group_size: int) -> Tensor:
    """Every token gets (total - mean) / deviation within its group. With --kl_ctl at 0, a total is the score."""
    centred = _centred_totals(rewards, group_size)
    return (centred / (centred.std(dim=1, keepdim=True) + 1e-6)).view(-1, 1) * mask


def _centred_totals(rewards: Tensor, group_size: int) -> Tensor:
    totals = rewards.sum(dim=1).view(-1, group_size)
    totals = totals - totals[:, :1]  # equal totals become exact zeros; their mean alone would leave a residue
    return totals - totals.mean(dim=1, keepdim=True)
