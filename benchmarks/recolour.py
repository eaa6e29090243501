"""Train a miniature in FLUX.1 Kontext's layout to recolour an item as told: python -m benchmarks.recolour

It trains on Fashion-MNIST's training pictures, and a stock pipeline then edits 120 of its test pictures.
"""

import json
import string
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import diffusers
import torch
import torch.nn.functional as F
import transformers

import diffusion_rl
from benchmarks.mini_sd import TINTS
from benchmarks.miniatures import FOLDER, Miniature
from diffusion_rl.io.images import grid, labelled, save_png, to_pil
from diffusion_rl.models.families import flux
from diffusion_rl.models.text import clip_tokenizer
from scripts.fashion_shards import read_fashion

EDITS, HELD_OUT, STEPS = 1500, 120, 1200
SIDE, WIDTH, TOKENS = 32, 32, 8
COLOURS = torch.tensor(list(TINTS.values()))


def edits(part, count):
    """Sources, the numbers of the tints that they should get, and the results."""
    grey = torch.from_numpy(read_fashion(part)[0][:count])[:, None] / 255
    old = torch.randint(len(TINTS), (count,))
    new = (old + torch.randint(1, len(TINTS), (count,))) % len(TINTS)
    return grey * COLOURS[old, :, None, None], new, grey * COLOURS[new, :, None, None]


def instructions(tints):
    return [f"make it {list(TINTS)[tint]}" for tint in tints]


def untrained():
    vae = diffusers.AutoencoderKL.from_pretrained(Miniature("sd").path, subfolder="vae", shift_factor=0.0)
    shape = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    clip = transformers.CLIPTextModel(transformers.CLIPTextConfig(max_position_embeddings=TOKENS, **shape))
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    t5 = transformers.T5EncoderModel(transformers.T5Config(vocab_size=len(pieces), d_model=WIDTH, num_layers=1))
    letters = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=2,
        attention_head_dim=32,
        num_attention_heads=3,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        guidance_embeds=True,
        axes_dims_rope=(4, 14, 14),
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.FluxKontextPipeline(scheduler, vae, clip, clip_tokenizer(TOKENS), t5, letters, transformer)


def write_edits(folder):
    sources, tints, results = edits("train", EDITS)
    folder.mkdir()
    with (folder / "metadata.jsonl").open("w") as metadata:
        for index, (source, text, result) in enumerate(
            zip(to_pil(sources), instructions(tints), to_pil(results), strict=True)
        ):
            row = {"source": f"{index}-before.png", "text": text, "file_name": f"{index}-after.png"}
            source.save(folder / row["source"])
            result.save(folder / row["file_name"])
            print(json.dumps(row), file=metadata)


def train():
    # T5's usual 512 tokens would cost far more than the pictures' 32.
    with TemporaryDirectory() as scratch, patch.object(flux, "_T5_TOKENS", TOKENS):
        untrained().save_pretrained(f"{scratch}/untrained")
        write_edits(Path(scratch, "edits"))
        config = {
            "output_dir": str(FOLDER / "recolour"),
            "model": {"pretrained": f"{scratch}/untrained"},
            "sample": {"size": SIDE, "steps": 10, "guidance_scale": 1.0, "previews": 8},
            "data": {"type": "folder", "path": f"{scratch}/edits"},
            "trainer": {"type": "sft", "train_text_encoder": True},
            "train": {
                "max_steps": STEPS,
                "batch_size": 32,
                "micro_batch_size": 32,
                "lr": 2e-3,
                "lr_schedule": {"type": "cosine", "warmup_steps": 50},
            },
        }
        return diffusion_rl.train(config, overwrite=True)


def main():
    torch.manual_seed(0)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(train())
    sources, tints, wanted = edits("t10k", HELD_OUT)
    sizes = {"height": SIDE, "width": SIDE, "max_area": SIDE**2, "_auto_resize": False, "max_sequence_length": TOKENS}
    options = {"num_inference_steps": 10, "guidance_scale": 1.0, "output_type": "pt"}
    results = pipeline(to_pil(sources), instructions(tints), **sizes, **options).images

    seen_tints = (F.normalize(results.mean((2, 3))) @ F.normalize(COLOURS).T).argmax(1)
    nearest_sources = torch.cdist(results.amax(1).flatten(1), sources.amax(1).flatten(1)).argmin(1)
    print(f"{int((seen_tints == tints).sum())} of {HELD_OUT} have the tint that was asked for")
    print(
        f"{int((nearest_sources == torch.arange(HELD_OUT)).sum())} are nearer in shape to their own source than others"
    )
    rows = {"source": sources, "asked for": wanted, "edited": results}
    save_png(labelled({name: grid(images[:12], 12) for name, images in rows.items()}), FOLDER / "recolour.png")


if __name__ == "__main__":
    main()
