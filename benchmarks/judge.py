"""Scores either side's LoRA with a stock pipeline, on seeds that neither trained on."""

from contextlib import closing

import numpy as np
import torch
from diffusers import DDIMScheduler, StableDiffusionPipeline
from pydantic import TypeAdapter

from diffusion_rl.config.rewards import RewardConfig
from diffusion_rl.functional.metrics import squared_mmd
from diffusion_rl.rewards.collection import Rewards
from diffusion_rl.vision.loading import load_vision

FEATURES = "facebook/dinov2-small"
IMAGES = 48


class Judge:
    def __init__(self, model, prompts, reward):
        self.model, self.prompts, self.reward = str(model), prompts, reward
        self.asked = [prompts[index % len(prompts)] for index in range(IMAGES)]
        self.pipeline, self.extractor = self._load(), load_vision(FEATURES)
        self.rewards = Rewards([TypeAdapter(RewardConfig).validate_python(reward)], torch.device("cpu"))
        self.start_images = self.draw(None)
        self.start_reward = float(self.score(self.start_images, self.asked).mean())
        self.start_features = self.extractor.features(self.start_images)

    def _load(self):
        pipeline = StableDiffusionPipeline.from_pretrained(self.model, safety_checker=None)
        pipeline.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config, clip_sample=False)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def score(self, images, prompts):
        return self.rewards.score(images, prompts)[:, 0]

    def draw(self, lora):
        """20 deterministic DDIM steps at guidance 5."""
        pipeline = self._load()
        if lora:
            pipeline.load_lora_weights(lora, weight_name="pytorch_lora_weights.safetensors")
            pipeline.fuse_lora()
            pipeline.unload_lora_weights()
        torch.nn.Module.to(pipeline.unet, memory_format=torch.channels_last)
        options = {"num_inference_steps": 20, "guidance_scale": 5.0, "output_type": "pt"}
        return pipeline(self.asked, generator=torch.Generator().manual_seed(10**6), **options).images

    def drift(self, images):
        return squared_mmd(self.start_features, self.extractor.features(images), paired=True)

    def race(self, snapshots, target, patience):
        """Seconds, queries and KID at which the gain first reaches `target`, interpolated between two snapshots.

        A run that has not arrived after `patience` seconds of training gets infinite seconds and queries, with
        the KID and the gain that it ended at.
        """
        curve, before = [{"seconds": 0.0, "queries": 0, "gain": 0.0}], None
        with closing(snapshots):
            for snapshot in snapshots:
                images = self.draw(snapshot.lora)
                gain = float(self.score(images, self.asked).mean()) - self.start_reward
                curve.append({"seconds": snapshot.seconds, "queries": snapshot.queries, "gain": gain})
                if gain >= target:
                    break
                if snapshot.seconds > patience:
                    ended = {"seconds": np.inf, "queries": np.inf, "kid": self.drift(images), "gain": gain}
                    return ended | {"curve": curve}, images
                before = images
        ends = {name: [point[name] for point in curve[-2:]] for name in curve[0]}
        ends["kid"] = [0.0 if before is None else self.drift(before), self.drift(images)]
        crossing = {name: float(np.interp(target, ends["gain"], ends[name])) for name in ("seconds", "queries", "kid")}
        return crossing | {"gain": target, "curve": curve}, images
