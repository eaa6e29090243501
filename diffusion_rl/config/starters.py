"""The starter configs that are installed with the package."""

from pathlib import Path

from diffusion_rl.config.messages import nearest
from diffusion_rl.errors import InputError

_IN_WHEEL = Path(__file__).parents[1] / "configs"
STARTER_CONFIGS = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[2] / "configs"

_BY_PURPOSE = {
    "Try it on a CPU": {
        "demo_critic": "a sentence names a subject, and a real 32 px model comes to draw it",
        "demo_sentence": "the same model follows a sentence's gradient",
        "demo": "DDPO for smaller JPEG files, on the same model",
        "ddpo_classifier_small": "DDPO towards a classifier's ships, on the same model",
        "pipeline_small": "three stages on drawn shapes, with no download",
        "sft_shapes": "a tiny model from scratch on drawn shapes, with no download",
    },
    "Learn from few scores": {
        "critic_sd15": "the critic on Stable Diffusion 1.5",
        "critic_sdxl": "the critic on SDXL",
        "critic_klein": "the critic on FLUX.2 klein",
        "critic_klein_edit": "the critic on FLUX.2 klein's edits: change this, and keep the rest",
    },
    "Learn from a cheap reward": {
        "rl_aesthetic": "branch with a drift budget, on Stable Diffusion 1.x",
        "rl_sdxl": "the same on SDXL",
        "rl_klein": "the same on FLUX.2 klein",
        "rl_flux": "the same on FLUX.1",
        "rl_z_image": "the same on Z-Image",
        "rl_qwen_image": "the same on Qwen-Image",
        "reward_backprop_aesthetic": "the aesthetic score's own gradient, on Stable Diffusion 1.x",
    },
    "Published recipes": {
        "ddpo_aesthetic": "DDPO for the aesthetic score, on Stable Diffusion 1.4",
        "ddpo_aesthetic_fast": "the same with groups and a window of steps",
        "ddpo_aesthetic_full": "the same on the whole UNet",
        "ddpo_alignment": "DDPO for following the prompt, as a captioner sees it",
        "ddpo_compressibility": "DDPO for smaller JPEG files",
        "ddpo_incompressibility": "DDPO for larger JPEG files",
        "ddpo_sdxl": "DDPO on SDXL",
        "ddpo_sd3": "DDPO on Stable Diffusion 3.5",
        "nft_sd3": "DiffusionNFT for PickScore, on Stable Diffusion 3.5",
        "dpo_pickapic": "Diffusion-DPO on Pick-a-Pic's pairs",
    },
    "Learn from your pictures": {
        "sft_lora": "a LoRA on Stable Diffusion 1.5",
        "dreambooth": "one subject, with class images",
        "textual_inversion": "a new word for a subject or a style",
        "pipeline": "a LoRA, a word and then a reward, as stages",
        "sft_vpred": "Stable Diffusion 1.5, converted to v-prediction",
        "sft_sdxl": "a LoRA on SDXL",
        "sft_klein": "a LoRA on FLUX.2 klein",
        "sft_flux": "a LoRA on FLUX.1",
        "sft_kontext": "an edit, taught to FLUX.1 Kontext by pictures before and after",
        "sft_z_image": "a LoRA on Z-Image",
        "sft_qwen_image": "a LoRA on Qwen-Image",
    },
    "Train from scratch": {
        "sft_fashion": "a small model on Fashion-MNIST shards",
        "decoder": "a DALL-E 2 decoder on shards with embeddings",
        "decoder_small": "a small one",
    },
    "For a small Stable Diffusion of your own: set model.pretrained": {
        "critic_small": "the critic, for a reward that is slow or costly",
        "rl_small": "branch with a drift budget, for a cheap reward",
        "ddpo_fast_small": "DDPO with groups and a window of steps",
        "nft_small": "DiffusionNFT",
        "reward_backprop_small": "a classifier's own gradient",
        "dpo_small": "Diffusion-DPO on your pairs",
    },
}
_MAIN = (
    "demo_critic",
    "pipeline_small",
    "critic_sd15",
    "critic_sdxl",
    "critic_klein",
    "rl_aesthetic",
    "rl_sdxl",
    "ddpo_aesthetic",
    "sft_lora",
    "textual_inversion",
    "sft_sdxl",
    "sft_klein",
)


def starter_names() -> list[str]:
    return sorted(name for starters in _BY_PURPOSE.values() for name in starters)


def describe_starters(shows_all: bool) -> str:
    shown = starter_names() if shows_all else _MAIN
    width = max(map(len, shown)) + 2
    groups = []
    for purpose, starters in _BY_PURPOSE.items():
        if lines := [name.ljust(width) + text for name, text in starters.items() if name in shown]:
            groups.append("\n".join([f"# {purpose}", *lines]))
    if not shows_all:
        groups.append(f"# `diffusion-rl starter --all` lists all {len(starter_names())}")
    return "\n\n".join(groups)


def starter_file(name: str) -> Path:
    if name not in starter_names():
        advice = nearest(name, starter_names()) or "; `diffusion-rl starter --all` lists them"
        raise InputError(f"{name}: no such file or starter config{advice}")
    return STARTER_CONFIGS / f"{name}.json"
