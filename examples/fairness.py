"""Trades accuracy against dependence on age, with HSIC as the regulariser.

The task is to predict whether a household earns $35,000 or more. Income rises and then falls with age, so a score
can depend on age strongly and still be uncorrelated with it. HSIC sees dependence of any shape.

Data: 944 respondents of the 1996 American National Election Studies (public domain), as shipped with statsmodels.
"""

import argparse

import matplotlib.pyplot as plt
import torch
from statsmodels.datasets import anes96
from torch import nn

import torchkme as kme

FOLDS = 4


def load():
    table = anes96.load_pandas().data
    inputs = torch.tensor(table[["age", "educ", "logpopul", "TVnews", "PID"]].to_numpy(), dtype=torch.float32)
    high_income = torch.tensor((table.income >= 17).to_numpy(), dtype=torch.float32)
    return (inputs - inputs.mean(0)) / inputs.std(0), high_income, inputs[:, 0]


def train(inputs, labels, age, strength, steps):
    model = nn.Sequential(nn.Linear(inputs.shape[1], 16), nn.Tanh(), nn.Linear(16, 1), nn.Flatten(0))
    optimiser = torch.optim.Adam(model.parameters(), 0.02, weight_decay=5e-3)
    dependence = kme.nn.HSICLoss()
    for _ in range(steps):
        scores = model(inputs)
        objective = nn.functional.binary_cross_entropy_with_logits(scores, labels) + strength * dependence(scores, age)
        optimiser.zero_grad()
        objective.backward()
        optimiser.step()
    return model


def held_out_scores(inputs, labels, age, strength, steps):
    """Each row's score from a model that did not see it."""
    torch.manual_seed(0)
    fold, scores = torch.randperm(len(inputs)) % FOLDS, torch.empty(len(inputs))
    for index in range(FOLDS):
        seen = fold != index
        scores[~seen] = train(inputs[seen], labels[seen], age[seen], strength, steps)(inputs[~seen]).detach()
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few steps only")
    parser.add_argument("--output", default="fairness.png", help="where to save the picture")
    arguments = parser.parse_args()

    inputs, labels, age = load()
    strengths, steps = ((0, 30), 10) if arguments.quick else ((0, 1, 3, 10, 30), 300)
    scores = {strength: held_out_scores(inputs, labels, age, strength, steps) for strength in strengths}
    accuracy = [100 * ((score > 0) == labels).float().mean().item() for score in scores.values()]
    dependence = [kme.cka(score, age, unbiased=True).item() for score in scores.values()]

    figure, (trade, by_age) = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
    trade.plot(dependence, accuracy, "o-")
    for strength, x, y in zip(strengths, dependence, accuracy, strict=True):
        print(f"strength {strength:3}: accuracy {y:.1f}%, CKA with age {x:.3f}")
        trade.annotate(strength, (x, y), (-3, 8), textcoords="offset points")
    trade.axhline(100 * max(labels.mean(), 1 - labels.mean()), color="0.5", linestyle="--", label="majority class")
    trade.set(xlabel="CKA of score and age", ylabel="accuracy, %", title="Held-out results, by strength of the penalty")
    trade.margins(0.1)
    trade.legend(loc="center right")
    groups = age.argsort().chunk(8)
    for strength in (strengths[0], strengths[-1]):
        rates = [100 * (scores[strength][group] > 0).float().mean() for group in groups]
        by_age.plot([age[group].mean() for group in groups], rates, "o-", label=f"strength {strength}")
    by_age.set(xlabel="age", ylabel="predicted high income, %", ylim=(0, 100), title="Decisions in eight age groups")
    by_age.legend()
    figure.savefig(arguments.output, dpi=100)


if __name__ == "__main__":
    main()
