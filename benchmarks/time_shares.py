"""Where the time of `rl_small` goes on each miniature. Nothing else may run meanwhile.

python -m benchmarks.time_shares
"""

import logging
import time
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import torch

from benchmarks.miniatures import Miniature, train
from benchmarks.race.rewards import PROMPTS
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.rewards.collection import Scoring
from diffusion_rl.training.budget import DriftBudget
from diffusion_rl.training.environment import keep_freed_memory
from diffusion_rl.training.loop import Loop
from diffusion_rl.training.optimizer import Optimizer

# Rewards run beside sampling, so what counts is the time spent waiting for them.
PARTS = {
    "Forward": (DiffusionModel, "forward"),
    "Backward": (torch.Tensor, "backward"),
    "VAE": (DiffusionModel, "decode"),
    "Drift budget": (DriftBudget, "hold"),
    "Optimiser": (Optimizer, "step"),
    "Reward": (Scoring, "gather"),
}
UPDATE = "update"


def time_shares(miniature):
    """A part counts only where an update calls it directly, so the budget's share includes its own passes."""
    spent, callers = Counter(), []

    def timed(part, function):
        def call(*arguments, **options):
            started = time.perf_counter()
            callers.append(part)
            result = function(*arguments, **options)
            callers.pop()
            if callers == [UPDATE]:
                spent[part] += time.perf_counter() - started
            return result

        return call

    changes = {"watch": False, "data": {"prompts": list(PROMPTS)}, "train": {"max_steps": 20, "export_best": None}}
    with ExitStack() as patches:
        for part, (owner, name) in (PARTS | {UPDATE: (Loop, "_update")}).items():
            patches.enter_context(patch.object(owner, name, timed(part, getattr(owner, name))))
        _, rows = train("rl_small", miniature, changes)
    shares = {part: spent[part] / rows[-1]["seconds"] for part in PARTS}
    return shares | {"The rest": 1 - sum(shares.values())}


def main():
    logging.getLogger("diffusion_rl").addHandler(logging.NullHandler())
    keep_freed_memory()
    for name in ("sd", "sd3"):
        shares = time_shares(Miniature(name))
        print(f"mini-{name}:", "; ".join(f"{part} {share:.0%}" for part, share in shares.items()))


if __name__ == "__main__":
    main()
