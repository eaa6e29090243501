"""Samples a second of `sft` with LoRA and of `textual_inversion`, against a plain diffusers loop.

python -m benchmarks.supervised
"""

import logging
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import peft
import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, StableDiffusionPipeline

import diffusion_rl
from benchmarks.mini_sd import tinted_fashion, write_folder
from benchmarks.miniatures import Miniature
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.training.environment import keep_freed_memory

PICTURES, BATCH, UPDATES, REPEATS = 32, 8, 60, 3


def ours(model, images, captions, tokens):
    with TemporaryDirectory() as scratch:
        write_folder(Path(scratch, "pictures"), images, captions)
        words = {"tokens": [{"placeholder": "<x>", "initializer": "bag"}], "templates": ["a {}"]}
        config = {
            "output_dir": f"{scratch}/run",
            "model": {"pretrained": model},
            "unet": {} if tokens else {"lora": {"rank": 4}},
            "sample": {"previews": 0},
            "data": {"type": "folder", "path": f"{scratch}/pictures"},
            "trainer": {"type": "textual_inversion", **words} if tokens else {"type": "sft"},
            "train": {"max_steps": UPDATES, "batch_size": BATCH, "micro_batch_size": BATCH, "precision": "fp32"},
        }
        run = diffusion_rl.train(diffusion_rl.Config.model_validate(config)).parent
        return RunFolder(run).read_metrics()[-1]["seconds"]


def plain(model, images, captions, tokens):
    """As diffusers' examples do it: every batch is encoded, and a new token trains inside the whole vocabulary."""
    pipeline = StableDiffusionPipeline.from_pretrained(model, safety_checker=None)
    vae, text, unet = (x.requires_grad_(False) for x in (pipeline.vae, pipeline.text_encoder, pipeline.unet))
    scheduler = DDPMScheduler.from_config(pipeline.scheduler.config)
    if tokens:
        pipeline.tokenizer.add_tokens(["<x>"])
        table = text.resize_token_embeddings(len(pipeline.tokenizer)).weight.requires_grad_()
        trained, frozen, captions = [table], table[:-1].detach().clone(), ["a <x>"] * len(images)
    else:
        unet.add_adapter(peft.LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
        trained = [x for x in unet.parameters() if x.requires_grad]
    ids = pipeline.tokenizer(captions, padding="max_length", return_tensors="pt").input_ids
    optimizer, started = torch.optim.AdamW(trained, 3e-4), time.perf_counter()
    for rows in torch.randint(len(images), (UPDATES, BATCH)):
        latents = vae.encode(images[rows] * 2 - 1).latent_dist.sample() * vae.config.scaling_factor
        noise, t = torch.randn_like(latents), torch.randint(1000, (BATCH,))
        F.mse_loss(unet(scheduler.add_noise(latents, noise, t), t, text(ids[rows])[0]).sample, noise).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if tokens:
            table.data[:-1] = frozen
    return time.perf_counter() - started


def main():
    logging.getLogger("diffusion_rl").addHandler(logging.NullHandler())
    keep_freed_memory()
    model, data = str(Miniature("sd").path), tinted_fashion(PICTURES)
    for name, tokens in (("sft", False), ("textual_inversion", True)):
        rates = {ours: [], plain: []}
        for _ in range(REPEATS):
            for loop, own in rates.items():
                own.append(UPDATES * BATCH / loop(model, *data, tokens))
        for loop, own in rates.items():
            print(f"{name}, {loop.__name__}: {median(own):.0f} ({min(own):.0f} to {max(own):.0f})", flush=True)


if __name__ == "__main__":
    main()
