"""Check the variance shares and the false findings of a comparison of variants against suites whose truth is known.

Run: python benchmarks/variance_simulation.py [ROUNDS]
"""

import sys
from itertools import product

import numpy as np

from replaybox._scores.contrasts import differences
from replaybox._scores.metrics import Tally
from replaybox._scores.scoring import score
from replaybox._scores.variance import variance_shares
from replaybox._scores.variants import as_variant

TASKS = 16
SOURCES = ("task", "model", "prompt", "interactions", "chance")


def suites():
    """Each holds the true pass rates, by task, model and prompt."""
    task = np.linspace(-1, 1, TASKS)[:, None, None]
    model, prompt = np.array([-1, 1])[None, :, None], np.array([-1, 1])[None, None, :]
    flat = np.zeros((TASKS, 2, 2))
    return {
        "nothing matters": flat + 0.6,
        "only the task": flat + 0.5 + 0.45 * task,
        "only the model": flat + 0.6 + 0.25 * model,
        "all three": flat + 0.5 + 0.2 * task + 0.15 * model + 0.1 * prompt,
        "the prompt helps half of the tasks": flat + 0.5 + 0.4 * np.sign(task) * prompt,
    }


def true_shares(rates):
    main = [rates.mean(axis=others).var() for others in ((1, 2), (0, 2), (0, 1))]
    parts = np.array([*main, rates.var() - sum(main), (rates * (1 - rates)).mean()])
    return parts / parts.sum()


def draw(rates, n, random):
    passes, variants = random.binomial(n, rates).tolist(), []
    for model, prompt in product(range(2), repeat=2):
        counts = [each[model][prompt] for each in passes]
        tallies = [Tally(f"t{at}", "regression", n, passed, n - passed) for at, passed in enumerate(counts)]
        variants.append(as_variant(score("s", "replay", tallies), "", {"model": model, "prompt": prompt}, None, None))
    return variants


def estimated_shares(variants):
    shares = variance_shares(variants)
    return [shares.task, *shares.params.values(), shares.interactions, shares.chance]


def measure(rates, n, rounds):
    """Each round's error in each share, and the share of rounds that found any difference."""
    random = np.random.default_rng(0)
    runs = [draw(rates, n, random) for _ in range(rounds)]
    errors = np.array([estimated_shares(each) for each in runs]) - true_shares(rates)
    return errors, np.mean([any(found.significant for found in differences(each, n)) for each in runs])


if __name__ == "__main__":
    rounds = int(sys.argv[1]) if sys.argv[1:] else 200
    print(f"{TASKS} tasks, 2 models, 2 prompts, {rounds} rounds. Shares: {', '.join(SOURCES)}")
    for (name, rates), n in product(suites().items(), (4, 8)):
        errors, found = measure(rates, n, rounds)
        truth = " ".join(f"{share:4.0%}" for share in true_shares(rates))
        bias, spread = np.abs(errors.mean(axis=0)).max(), np.sqrt((errors**2).mean(axis=0)).max()
        print(f"{name:35} n={n}  true {truth}  worst bias {bias:.3f}  worst RMSE {spread:.3f}  any finding {found:.1%}")
