"""This package, or its first release, trained from a config."""

import json
import logging
import time
from functools import lru_cache
from importlib import import_module
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

import diffusion_rl
from benchmarks.race.workers.serving import costs, score, serve
from diffusion_rl import train

IS_FIRST_RELEASE = "first-release" in diffusion_rl.__file__


class Run:
    task = None
    budget_seconds = 0.0

    def __init__(self, job):
        Run.task = job["task"]
        Run.budget_seconds = 0.0
        self.config = job["settings"]
        if IS_FIRST_RELEASE and "t5_tokens" in self.config["model"]:  # which had no key for it
            import_module("diffusion_rl.models.sd3")._T5_TOKENS = self.config["model"].pop("t5_tokens")
        if self.config["trainer"]["type"] == "reward_backprop":
            diffusion_rl.reward(differentiable=True)(reward)

    def train(self, epochs):
        """An extended run gets an unbroken one's weights. But the critic's rate follows its length, so it restarts."""
        restarts = self.config["trainer"]["type"] == "critic"
        if restarts:
            costs.clear()
        self.config["train"]["max_steps"] = epochs
        export = train(diffusion_rl.Config.model_validate(self.config), resume=not restarts, overwrite=restarts)
        rows = Path(self.config["output_dir"], "metrics.jsonl").read_text().splitlines()
        return json.loads(rows[-1])["seconds"] + Run.budget_seconds, export


def _time_budget_start():
    """A drift budget draws its seeds before the first update, which a run's own clock leaves out."""
    budget = import_module("diffusion_rl.training.budget").DriftBudget
    start = budget.__init__

    def timed(*arguments):
        started = time.perf_counter()
        start(*arguments)
        Run.budget_seconds = time.perf_counter() - started

    budget.__init__ = timed


def _count_partial_passes():
    """The critic's passes stop after its last features, and count as their share of a whole pass's arithmetic."""
    kind = import_module("diffusion_rl.models.model").DiffusionModel
    feature_maps = kind.feature_maps

    @lru_cache(1)
    @torch.no_grad()
    def share(model):
        operations = []
        for run in (feature_maps, kind.own_forward):
            with FlopCounterMode(display=False) as counter:
                run(model, *model.made_up_inputs())
            operations.append(counter.get_total_flops())
        costs["forward"] -= 1  # which was only for this measurement
        return operations[0] / operations[1]

    def counted(model, x, *arguments):
        passes = len(x) * share(model)
        costs.update(forward=passes, backward=passes if x.requires_grad else 0)
        return feature_maps(model, x, *arguments)

    kind.feature_maps = counted


@diffusion_rl.reward
def reward(images, prompts):
    return score(Run.task, images, prompts)


if __name__ == "__main__":
    logging.getLogger("diffusion_rl").addHandler(logging.NullHandler())
    if not IS_FIRST_RELEASE:
        _time_budget_start()
        _count_partial_passes()
    serve(Run)
