"""The learning rate at each step."""

import math

from spdlib.training.config import RunConfig


def learning_rates(config: RunConfig, epoch: int, steps: int) -> list[float]:
    """The rate of each of the `steps` steps of an epoch, which is counted from 1.

    It rises linearly over the warm-up. Then it drops tenfold after each milestone, or falls along
    half a cosine that would reach 0 one step after the last.
    """
    recipe, warmup = config.recipe, config.warmup_epochs * steps
    drop = 10 ** sum(milestone < epoch for milestone in recipe.milestones)

    def share(done: int) -> float:
        if done < warmup:
            return (done + 1) / warmup
        if config.schedule == "steps":
            return 1
        return (1 + math.cos(math.pi * (done - warmup) / (recipe.epochs * steps - warmup))) / 2

    first = (epoch - 1) * steps
    return [recipe.learning_rate / drop * share(first + step) for step in range(steps)]
