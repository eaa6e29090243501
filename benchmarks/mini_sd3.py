"""Train a miniature flow model in Stable Diffusion 3's layout: python -m benchmarks.mini_sd3 FOLDER MINI_SD.

It draws the same pictures as benchmarks.mini_sd, whose VAE it takes from MINI_SD.
"""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, SD3Transformer2DModel, StableDiffusion3Pipeline
from transformers import CLIPTextConfig, CLIPTextModelWithProjection

import diffusion_rl
from benchmarks.mini_sd import PICTURES, tinted_fashion, write_folder
from diffusion_rl.models.text import clip_tokenizer

CLIP_TOKENS, CLIP_WIDTH = 8, 16
# It has no T5, whose place is taken by zeros. Few of those are far cheaper than a stock pipeline's 256.
FEW_T5_TOKENS = 1
STEPS = 3500


def text_encoder():
    shape = CLIPTextConfig(
        hidden_size=CLIP_WIDTH,
        projection_dim=CLIP_WIDTH,
        intermediate_size=4 * CLIP_WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=CLIP_TOKENS,
    )
    return CLIPTextModelWithProjection(shape)


def untrained(vae):
    transformer = SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=3,
        attention_head_dim=32,
        num_attention_heads=4,
        joint_attention_dim=2 * CLIP_WIDTH,
        caption_projection_dim=128,
        pooled_projection_dim=2 * CLIP_WIDTH,
        pos_embed_max_size=4,
    )
    tokenizer = clip_tokenizer(CLIP_TOKENS)
    text = [text_encoder(), tokenizer, text_encoder(), tokenizer, None, None]
    return StableDiffusion3Pipeline(transformer, FlowMatchEulerDiscreteScheduler(shift=1.0), vae, *text)


def make(folder, mini_sd):
    torch.manual_seed(0)
    vae = AutoencoderKL.from_pretrained(mini_sd, subfolder="vae", shift_factor=0.0)
    with TemporaryDirectory() as scratch:
        untrained(vae).save_pretrained(f"{scratch}/untrained")
        write_folder(Path(scratch, "pictures"), *tinted_fashion(PICTURES))
        config = {
            "output_dir": f"{scratch}/run",
            "model": {"pretrained": f"{scratch}/untrained", "t5_tokens": FEW_T5_TOKENS},
            "sample": {"previews": 0},
            "data": {"type": "folder", "path": f"{scratch}/pictures"},
            "trainer": {"type": "sft", "train_text_encoder": True, "caption_dropout": 0.1},
            "train": {
                "max_steps": STEPS,
                "batch_size": 32,
                "micro_batch_size": 32,
                "lr": 1.5e-3,
                "lr_schedule": {"type": "cosine", "warmup_steps": 100},
                "ema": {"decay": 0.995},
                "save_every_steps": STEPS,
            },
        }
        shutil.copytree(diffusion_rl.train(config), folder)


if __name__ == "__main__":
    make(Path(sys.argv[1]), sys.argv[2])
