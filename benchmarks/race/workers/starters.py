"""This package, trained from a config."""

import json
import logging
from functools import lru_cache
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

import diffusion_rl
from benchmarks.race.workers.serving import costs, score, serve
from diffusion_rl import train
from diffusion_rl.config.stage import merge
from diffusion_rl.critic.features import Features

EPOCHS_OF_THE_CRITICS_RECIPE = 12


class Run:
    task = None

    def __init__(self, job):
        Run.task = job["task"]
        self.config = job["settings"]
        if self.config["trainer"]["type"] == "reward_backprop":
            diffusion_rl.reward(differentiable=True)(reward)

    def train(self, epochs):
        """An extended run gets an unbroken one's weights. But the critic trains last, so it restarts."""
        restarts = self.config["trainer"]["type"] == "critic"
        config = merge(self.config, {"train": {"max_steps": epochs}})
        if restarts:
            costs.clear()
            config = merge(config, _scaled_recipe(self.config, epochs / EPOCHS_OF_THE_CRITICS_RECIPE))
        export = train(diffusion_rl.Config.model_validate(config), resume=not restarts, overwrite=restarts)
        rows = Path(self.config["output_dir"], "metrics.jsonl").read_text().splitlines()
        return json.loads(rows[-1])["seconds"], export


def _scaled_recipe(config, share):
    """The critic's recipe with this share of its scores and of its updates."""
    sizes = {name: round(share * config["trainer"][name]) for name in ("first_scores", "samples_per_epoch")}
    return {"trainer": sizes, "train": {"max_steps": round(share * config["train"]["max_steps"])}}


def _count_partial_passes():
    """A pass that stops at the critic's last features, or goes back from there, counts as its share of a whole one."""
    of_pictures, of_pass = Features.of_pictures, Features.of_pass

    @lru_cache(1)
    @torch.no_grad()
    def share(features):
        x, t, condition = features.model.made_up_inputs()
        with FlopCounterMode(display=False) as part:
            of_pictures(features, x, condition, [torch.Generator()])
        with FlopCounterMode(display=False) as whole:
            features.model.own_forward(x, t, condition)
        costs["forward"] -= 1  # which was only for this measurement
        return part.get_total_flops() / whole.get_total_flops()

    def counted_forward(features, x, *arguments):
        costs.update(forward=len(x) * share(features))
        return of_pictures(features, x, *arguments)

    def counted_backward(features, x, *arguments):
        costs.update(backward=len(x) * share(features))
        return of_pass(features, x, *arguments)

    Features.of_pictures, Features.of_pass = counted_forward, counted_backward


@diffusion_rl.reward
def reward(images, prompts):
    return score(Run.task, images, prompts)


if __name__ == "__main__":
    logging.getLogger("diffusion_rl").addHandler(logging.NullHandler())
    _count_partial_passes()
    serve(Run)
