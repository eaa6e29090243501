"""Train a miniature Stable Diffusion on tinted Fashion-MNIST: python -m benchmarks.mini_sd FOLDER."""

import json
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel

import diffusion_rl
from diffusion_rl.config.model import TextEncoderConfig
from diffusion_rl.io.images import to_pil
from diffusion_rl.models.text import ClipEncoder
from diffusion_rl.parallel.precision import has_bf16
from scripts.fashion_shards import ITEMS, read_fashion

TINTS = {
    "red": (1.0, 0.2, 0.2),
    "green": (0.2, 1.0, 0.2),
    "blue": (0.25, 0.35, 1.0),
    "yellow": (1.0, 0.95, 0.2),
    "purple": (0.75, 0.25, 1.0),
    "white": (1.0, 1.0, 1.0),
}
# As many samples a prompt in an epoch as the paper has, which per-prompt statistics need.
PROMPTS = [f"a {tint} {item}" for tint, item in zip([*TINTS] * 2, [*ITEMS, *ITEMS[:2]], strict=True)]
PICTURES, VAE_STEPS, UNET_STEPS = 6000, 800, 1500


def tinted_fashion(count):
    """Images [count, 3, 32, 32] in [0, 1], and their captions."""
    grey, labels = (part[:count] for part in read_fashion())
    names = [list(TINTS)[index % len(TINTS)] for index in range(count)]
    images = torch.from_numpy(grey)[:, None] / 255 * torch.tensor([TINTS[name] for name in names])[..., None, None]
    return images, [f"a {name} {ITEMS[label]}" for name, label in zip(names, labels, strict=True)]


def write_folder(folder, images, captions):
    folder.mkdir(parents=True)
    with (folder / "metadata.jsonl").open("w") as metadata:
        for index, (image, caption) in enumerate(zip(to_pil(images), captions, strict=True)):
            image.save(folder / f"{index}.png")
            print(json.dumps({"file_name": f"{index}.png", "text": caption}), file=metadata)


def train_vae(images):
    vae = AutoencoderKL(
        block_out_channels=(16, 32, 64),
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        norm_num_groups=8,
    )
    torch.nn.Module.to(vae, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(vae.parameters(), fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, VAE_STEPS, pct_start=0.05)
    for rows in torch.randint(len(images), (VAE_STEPS, 16)):
        with torch.autocast("cpu", enabled=has_bf16(torch.device("cpu"))):
            posterior = vae.encode(target := images[rows] * 2 - 1).latent_dist
            error = vae.decode(posterior.sample()).sample - target
            # Colour is a small part of the error, and without a weight of its own it is learned late.
            colour = error - error.mean(1, keepdim=True)
            loss = error.square().mean() + 4 * colour.square().mean() + 3e-6 * posterior.kl().mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 1.0)
        optimizer.step()
        rates.step()
    with torch.no_grad():
        vae.register_to_config(scaling_factor=1 / vae.encode(images[:256] * 2 - 1).latent_dist.sample().std().item())
    return torch.nn.Module.to(vae, memory_format=torch.contiguous_format)


def make(folder):
    """The VAE is trained here; the UNet and the text encoder by the `sft` trainer."""
    torch.manual_seed(0)
    images, captions = tinted_fashion(PICTURES)
    text = ClipEncoder.build(TextEncoderConfig(width=32))
    unet = UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(64, 96),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        attention_head_dim=2,
        cross_attention_dim=32,
        norm_num_groups=16,
    )
    scheduler = DDIMScheduler(1000, 0.00085, 0.012, "scaled_linear", None, False, False, steps_offset=1)
    pipeline = StableDiffusionPipeline(
        train_vae(images), text.network, text.tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )
    with TemporaryDirectory() as scratch:
        pipeline.save_pretrained(f"{scratch}/untrained")
        write_folder(Path(scratch, "pictures"), images, captions)
        config = {
            "output_dir": f"{scratch}/run",
            "model": {"pretrained": f"{scratch}/untrained"},
            "sample": {"previews": 0},
            "data": {"type": "folder", "path": f"{scratch}/pictures"},
            "trainer": {"type": "sft", "train_text_encoder": True, "caption_dropout": 0.1, "min_snr_gamma": False},
            "train": {
                "max_steps": UNET_STEPS,
                "batch_size": 32,
                "micro_batch_size": 32,
                "lr": 1.5e-3,
                "lr_schedule": {"type": "cosine", "warmup_steps": 50},
                "ema": {"decay": 0.99},
                "save_every_steps": UNET_STEPS,
            },
        }
        shutil.copytree(diffusion_rl.train(diffusion_rl.Config.model_validate(config)), folder)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
