"""TRL's DDPOTrainer and AlignPropTrainer."""

import random
import time
from pathlib import Path

import torch
import trl
from diffusers.utils import convert_state_dict_to_diffusers
from peft import get_peft_model_state_dict

from benchmarks.race.rewards import PROMPTS
from benchmarks.race.workers.serving import score, serve


def ddpo(settings, guidance_scale, shared):
    config = trl.DDPOConfig(
        sample_batch_size=settings["batch"],
        sample_num_batches_per_epoch=settings["samples"] // settings["batch"],
        train_batch_size=settings["batch"],
        train_cfg=guidance_scale > 1,
        per_prompt_stat_tracking=True,
        **shared,
    )
    return trl.DDPOTrainer, config


def alignprop(settings, guidance_scale, shared):
    config = trl.AlignPropConfig(
        train_batch_size=settings["batch"],
        sample_eta=settings["eta"],
        truncated_backprop_rand=False,
        truncated_backprop_timestep=settings["steps"] - settings["trained_steps"],
        **shared,
    )
    return trl.AlignPropTrainer, config


class Run:
    def __init__(self, job):
        settings, self.folder = job["settings"], Path(job["folder"])
        shared = {
            "seed": job["seed"],
            "mixed_precision": "no",
            "sample_num_steps": settings["steps"],
            "sample_guidance_scale": job["guidance_scale"],
            "train_learning_rate": settings["lr"],
            "train_gradient_accumulation_steps": 1,
            "save_freq": 10**9,
            "project_kwargs": {"project_dir": job["folder"]},
        }
        method = alignprop if "trained_steps" in settings else ddpo
        trainer, config = method(settings, job["guidance_scale"], shared)

        def reward(images, prompts, _metadata):
            return score(job["task"], images, prompts), {}

        self.stable = trl.DefaultDDPOStableDiffusionPipeline(job["model"])
        embedding, _ = self.stable.sd_pipeline.encode_prompt(next(iter(PROMPTS)), "cpu", 1, False)
        torch.testing.assert_close(embedding, torch.load(Path(job["model"], "embedding.pt")), atol=1e-4, rtol=0)
        if job["guidance_scale"] == 1:  # TRL would still join the negative prompt to the batch, and fail
            self.stable.sd_pipeline._encode_prompt = lambda *_, prompt_embeds, **__: prompt_embeds
        self.trainer = trainer(config, reward, lambda: (random.choice(list(PROMPTS)), {}), self.stable)
        self.epoch = self.step = self.seconds = 0

    def train(self, epochs):
        started = time.perf_counter()
        for epoch in range(self.epoch, epochs):
            self.step = self.trainer.step(epoch, self.step)
        self.epoch = epochs
        self.seconds += time.perf_counter() - started
        lora = convert_state_dict_to_diffusers(get_peft_model_state_dict(self.stable.unet))
        self.stable.sd_pipeline.save_lora_weights(self.folder, unet_lora_layers=lora)
        return self.seconds, self.folder


if __name__ == "__main__":
    serve(Run)
