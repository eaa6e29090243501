"""The two miniature models, and running a starter config on one."""

from functools import reduce
from pathlib import Path

import torch
from diffusers import DiffusionPipeline

import diffusion_rl
from benchmarks import mini_sd, mini_sd3
from diffusion_rl.config.parsing import read_json
from diffusion_rl.config.stage import merge
from diffusion_rl.config.starters import STARTER_CONFIGS
from diffusion_rl.runs.folder import RunFolder

FOLDER = Path("runs/bench")


class Miniature:
    def __init__(self, name):
        self.name, self.path = name, FOLDER / f"mini-{name}"
        if not (FOLDER / "mini-sd").exists():
            mini_sd.make(FOLDER / "mini-sd")
        if not self.path.exists():
            mini_sd3.make(self.path, FOLDER / "mini-sd")
        self.is_flow = name == "sd3"
        self.section = {"pretrained": str(self.path)} | ({"t5_tokens": mini_sd3.FEW_T5_TOKENS} if self.is_flow else {})

    def draw(self, prompts, export=None, guidance_scale=1.0, seed=10**6, steps=20):
        """Deterministic steps of a stock pipeline."""
        absent = {"text_encoder_3": None, "tokenizer_3": None} if self.is_flow else {}
        pipeline = DiffusionPipeline.from_pretrained(self.path, **absent)
        pipeline.set_progress_bar_config(disable=True)
        if export:
            pipeline.load_lora_weights(export, weight_name="pytorch_lora_weights.safetensors")
            pipeline.fuse_lora()
            pipeline.unload_lora_weights()
        if not self.is_flow:
            torch.nn.Module.to(pipeline.unet, memory_format=torch.channels_last)
        options = {"num_inference_steps": steps, "guidance_scale": guidance_scale, "output_type": "pt"}
        if self.is_flow:
            options["max_sequence_length"] = mini_sd3.FEW_T5_TOKENS
        source = torch.Generator().manual_seed(seed)
        batches = [prompts[start : start + 60] for start in range(0, len(prompts), 60)]
        return torch.cat([pipeline(batch, generator=source, **options).images for batch in batches])


def starter_config(starter, miniature, *changes):
    task = {
        "output_dir": str(FOLDER / f"{starter}-{miniature.name}"),
        "model": miniature.section,
        "sample": {"guidance_scale": 1.0, "previews": 0},
        "train": {"precision": "fp32", "preview_every_steps": None},
        "evaluate": None,
    }
    raw = reduce(merge, [task, *changes], read_json(STARTER_CONFIGS / f"{starter}.json"))
    del raw["$schema"]
    return raw


def train(starter, miniature, changes):
    export = diffusion_rl.train(starter_config(starter, miniature, changes), overwrite=True)
    return export, RunFolder(export.parent).read_metrics()
