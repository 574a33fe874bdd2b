"""Draws score against KL for the models that evaluate.py has compared, beside what sampling the reference can reach.

    python scripts/evaluate.py --models output/ppo output/dpo --best_of --samples 64 --max_eval_rows 8 --output f.json
    python scripts/frontier.py f.json frontier.png

The best policy weighs each of the reference's answers by exp(score / beta). Doing that to its samples estimates the
best possible curve, though only while the weight is spread over several of them: up to about log(samples) - 1 nats.
"""

import json
import math
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor


def tilted(scores: Tensor) -> tuple[Tensor, Tensor]:
    """scores: [prompts, samples]. Returns each curve point's KL, and its weights: [points, prompts, samples]."""
    weights = (scores / torch.logspace(1.5, -2, 80)[:, None, None]).softmax(-1)
    kl = torch.xlogy(weights, weights * scores.shape[1]).sum(-1).mean(-1)
    trusted = kl < math.log(scores.shape[1]) - 1
    return kl[trusted], weights[trusted]


def best_of(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The same for best-of-n. The sample of rank i from below is the best of n in comb(i, n - 1) of all draws."""
    samples, ranks = scores.shape[1], scores.argsort(-1).argsort(-1)
    sizes = [2**power for power in range(samples.bit_length())]
    shares = torch.tensor([[math.comb(i, n - 1) / math.comb(samples, n) for i in range(samples)] for n in sizes])
    return torch.tensor([math.log(n) - (n - 1) / n for n in sizes]), shares[:, ranks]


def main(source: str, target: str) -> None:
    result = json.loads(Path(source).read_text("utf-8"))
    reference, *models = (row for row in result["models"] if not row["kl_is_bound"])
    keys = {"scores": "score, which was trained for"} | ({"verdicts": "the judge's output"} if result["judge"] else {})
    scores, figure = (
        torch.tensor(reference["scores"]).view(-1, result["samples"]),
        Figure((10, 3.8), layout="constrained"),
    )
    for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
        for name, (kl, weights) in ("best possible, estimated", tilted(scores)), ("best of n", best_of(scores)):
            axes.plot(kl, (weights * torch.tensor(reference[key]).view_as(scores)).sum(-1).mean(-1), label=name)
        for row in models:
            by_prompt = torch.tensor(row[key]).view_as(scores).mean(1)
            error = 1.96 * by_prompt.std() / math.sqrt(len(by_prompt))
            axes.errorbar(row["kl"], by_prompt.mean(), error, fmt="o", label=row["model"].removesuffix("/actor"))
        axes.set(xlabel="KL, nats", title=keys[key])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", fontsize=8)
    figure.savefig(target, dpi=80)
    print(f"wrote {target}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
