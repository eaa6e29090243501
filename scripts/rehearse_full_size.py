"""Run configs/ddpo_aesthetic.json on Stable Diffusion 1.4 and ViT-L/14 at full size, with random weights.

It covers a rollout, an update, a checkpoint, a resume and a stock pipeline on the export. Only paths, counts and
step numbers are overridden. It needs 7 GB of disk, and no download but the aesthetic head.
"""

import argparse
import resource
import subprocess
import sys
from pathlib import Path

import open_clip
import torch
from diffusers import AutoencoderKL, PNDMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from safetensors.torch import save_file
from torchvision.transforms.v2.functional import to_pil_image
from transformers import CLIPTextConfig, CLIPTextModel

from diffusion_rl.models.text import clip_tokenizer
from diffusion_rl.models.vision import load_open_clip
from diffusion_rl.rewards.clip import AestheticHead, cached_head
from diffusion_rl.runs.folder import RunFolder

CLIP = "ViT-L-14-quickgelu"


def write_models(folder):
    unet = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    vae = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        sample_size=512,
    )
    text = CLIPTextModel(CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12))
    assert [x.num_parameters() for x in (unet, vae, text)] == [859_520_964, 83_653_863, 123_060_480]
    scheduler = PNDMScheduler(1000, 0.00085, 0.012, "scaled_linear", skip_prk_steps=True, steps_offset=1)
    parts = vae, text, clip_tokenizer(77), unet, scheduler
    StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False).save_pretrained(folder / "sd")
    save_file(open_clip.create_model(CLIP).state_dict(), folder / "clip.safetensors")


def check_reward(folder, head):
    score = float(AestheticHead(head)(torch.arange(768.0).sin()[None]))
    assert abs(score - 5.86787) < 1e-4, score
    image = torch.randint(256, (3, 512, 512), dtype=torch.uint8)
    published = open_clip.get_pretrained_cfg(CLIP, "openai")
    theirs = open_clip.image_transform(224, False, published["mean"], published["std"])(to_pil_image(image))
    ours = load_open_clip(CLIP, str(folder / "clip.safetensors")).preprocess(image[None] / 255)[0]
    levels = (ours - theirs).abs() * torch.tensor(published["std"]).view(3, 1, 1) * 255
    assert levels.max() < 1.01, levels.max()
    print(f"head: {score:.5f}; preprocessing is within {levels.max():.2f} of 255 levels of CLIP's own")


def train(folder, head, *more):
    settings = {
        "output_dir": folder / "run",
        "model.pretrained": folder / "sd",
        "trainer.rewards.0.pretrained": folder / "clip.safetensors",
        "trainer.rewards.0.head": head,
        "trainer.samples_per_epoch": 2,
        "train.batch_size": 1,
        "sample.steps": 2,
        "sample.previews": 0,
        "watch": "false",
    }
    changes = [f"--set={key}={value}" for key, value in settings.items()]
    subprocess.run(
        [sys.executable, "-m", "diffusion_rl", "train", "--config=ddpo_aesthetic", *changes, *more], check=True
    )


def check_resume(folder, head):
    train(folder, head, "--set=train.max_steps=2", "--resume")
    first, second = RunFolder(folder / "run").read_metrics()
    # The second update replays the saved rollout with the saved weights; clipping may leave it no gradient.
    assert first["grad_norm"] > 0 and "reward/mean" not in second, (first, second)
    assert second["ratio_deviation"] > first["ratio_deviation"], (first, second)
    print(f"peak memory of training: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20:.1f} GiB of RAM")


@torch.no_grad()
def check_export(folder):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pipeline = StableDiffusionPipeline.from_pretrained(folder / "sd").to(device)

    def latents():
        options = {"num_inference_steps": 1, "guidance_scale": 1, "output_type": "latent"}
        return pipeline("cat", generator=torch.Generator().manual_seed(0), **options).images

    before = latents()
    pipeline.load_lora_weights(folder / "run/export", weight_name="pytorch_lora_weights.safetensors")
    change = float((latents() - before).abs().max())
    assert change > 0
    print(f"the export changes a stock pipeline's latents by up to {change:.3g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/rehearsal"))
    parser.add_argument("--head", type=Path, help="a local copy of the aesthetic head")
    args = parser.parse_args()
    head = args.head or cached_head()
    if not (args.folder / "clip.safetensors").exists():
        write_models(args.folder)
    check_reward(args.folder, head)
    train(args.folder, head, "--set=train.max_steps=1", "--overwrite")
    check_resume(args.folder, head)
    check_export(args.folder)
