"""LoRA and textual-inversion files in the layouts that diffusers and other tools read."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from diffusion_rl.errors import InputError
from diffusion_rl.io.hub import loading
from diffusion_rl.models.weights.delta import (
    LORA_ALPHA,
    Weights,
    is_lora,
    is_token,
    lora_factors,
    lora_rank,
    token_name,
)

LORA_FILE = "pytorch_lora_weights.safetensors"
_SDXL_KEYS = {"text_encoder": "clip_l", "text_encoder_2": "clip_g"}


def _stock_name(name: str) -> str:
    """CLIP's layers are under `text_model` in every file format, though no longer in every transformers class."""
    return re.sub(r"^(text_encoder(?:_2)?)\.encoder\.", r"\1.text_model.encoder.", name)


def write_lora(weights: Weights, folder: Path) -> None:
    settings: dict[str, Any] = {}
    for network, layers in lora_factors(weights).items():
        settings[f"{network}.r"] = lora_rank(layers)
        settings[f"{network}.lora_alpha"] = float(weights[LORA_ALPHA])
        settings[f"{network}.target_modules"] = sorted(layer.removeprefix("text_model.") for layer in layers)
    if settings:
        tensors = {_stock_name(name): tensor.contiguous() for name, tensor in weights.items() if is_lora(name)}
        save_file(tensors, folder / LORA_FILE, {"format": "pt", "lora_adapter_metadata": json.dumps(settings)})


def read_lora(path: Path, own_names: set[str]) -> Weights:
    """Read back what `write_lora` wrote, for a model whose weights have `own_names`."""
    tensors, metadata = _read(path)
    settings = json.loads(metadata["lora_adapter_metadata"])
    alphas = [value for name, value in settings.items() if name.endswith("alpha")]
    weights = {LORA_ALPHA: torch.tensor(alphas[0], dtype=torch.float64)}
    for name, tensor in tensors.items():
        is_own = re.sub(r"\.lora_[AB]\.", ".", name) in own_names
        weights[name if is_own else name.replace(".text_model.", ".")] = tensor
    return weights


def write_kohya(weights: Weights, prefixes: dict[str, str], metadata: dict[str, str], path: Path) -> None:
    tensors = {}
    for network, layers in lora_factors(weights).items():
        for layer, factors in layers.items():
            stem = prefixes[network] + _stock_name(f"{network}.{layer}").removeprefix(network).replace(".", "_")
            tensors[f"{stem}.lora_down.weight"] = factors.down.contiguous()
            tensors[f"{stem}.lora_up.weight"] = factors.up.contiguous()
            tensors[f"{stem}.alpha"] = weights[LORA_ALPHA].float()
    path.parent.mkdir(exist_ok=True)
    save_file(tensors, path, metadata)


def write_embeddings(weights: Weights, folder: Path) -> None:
    """One file a placeholder: `learned_embeds.safetensors`, or `learned_embeds-NAME.safetensors` for several."""
    words: dict[str, dict[str, Tensor]] = {}
    for name in sorted(filter(is_token, weights)):
        _, encoder, placeholder = name.split(".", 2)
        words.setdefault(placeholder, {})[_SDXL_KEYS[encoder]] = weights[name].contiguous()
    for index, (placeholder, vectors) in enumerate(words.items()):
        stem = "learned_embeds"
        if len(words) > 1:
            stem += "-" + re.sub(r"[^\w-]+", "_", placeholder).strip("_")[:100]
        if (folder / f"{stem}.safetensors").exists():
            stem += f"-{index}"
        tensors = vectors if len(vectors) > 1 else {placeholder: vectors["clip_l"]}
        save_file(tensors, folder / f"{stem}.safetensors", {"format": "pt", "placeholder": placeholder})


def embedding_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("learned_embeds*.safetensors"))


def read_embedding(path: Path) -> Weights:
    """A diffusers embedding: {placeholder: vectors}, or SDXL's clip_l and clip_g, named by their file."""
    tensors, metadata = _read(path)
    if tensors.keys() == set(_SDXL_KEYS.values()):
        placeholder = metadata.get("placeholder", f"<{path.stem}>")
        vectors = {encoder: tensors[key] for encoder, key in _SDXL_KEYS.items()}
    elif len(tensors) == 1:
        (placeholder,) = tensors
        vectors = {"text_encoder": tensors[placeholder]}
    else:
        raise InputError(f"{path}: expected one placeholder's vectors, found the keys {list(tensors)[:5]}")
    weights = {}
    for encoder, table in vectors.items():
        if not (isinstance(table, Tensor) and table.ndim in (1, 2) and table.numel() and table.isfinite().all()):
            raise InputError(f"{path}: {placeholder} is not a finite vector or table of vectors")
        weights[token_name(encoder, placeholder.lower())] = torch.atleast_2d(table.detach().float())
    return weights


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    with loading(str(path)):
        if path.suffix != ".safetensors":
            return dict(torch.load(path, map_location="cpu", weights_only=True)), {}
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
