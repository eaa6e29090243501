"""LoRA and textual-inversion files in the layouts that diffusers and other tools read."""

import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from diffusion_rl.errors import InputError
from diffusion_rl.io.hub import loading
from diffusion_rl.models.weights.delta import (
    LoraFactors,
    Weights,
    is_lora,
    is_token,
    lora_factors,
    lora_rank,
    token_name,
)

LORA_FILE = "pytorch_lora_weights.safetensors"
# In a kohya file, diffusers finds these two of SDXL's layers only by the original code's names.
_KOHYA_NAMES = {"add_embedding.linear_1": "label_emb.0.0", "add_embedding.linear_2": "label_emb.0.2"}
_SDXL_KEYS = {"text_encoder": "clip_l", "text_encoder_2": "clip_g"}


def _stock_name(name: str) -> str:
    """CLIP's layers are under `text_model` in every file format, though no longer in every transformers class."""
    return re.sub(r"^(text_encoder(?:_2)?)\.encoder\.", r"\1.text_model.encoder.", name)


def write_lora(weights: Weights, folder: Path) -> None:
    """diffusers' layout, with each network's settings for peft in the metadata."""
    settings: dict[str, Any] = {}
    for network, layers in lora_factors(weights).items():
        named = {layer.removeprefix("text_model."): factors for layer, factors in layers.items()}
        settings |= {f"{network}.{name}": value for name, value in _peft_settings(network, named).items()}
    if settings:
        tensors = {_stock_name(name): tensor.contiguous() for name, tensor in weights.items() if is_lora(name)}
        save_file(tensors, folder / LORA_FILE, {"format": "pt", "lora_adapter_metadata": json.dumps(settings)})


def _peft_settings(network: str, layers: dict[str, LoraFactors]) -> dict[str, Any]:
    rank = lora_rank(layers)
    alpha = statistics.mode(factors.alpha for factors in layers.values())
    settings = {"r": rank, "lora_alpha": alpha, "target_modules": sorted(layers)}
    # peft matches a pattern with the ends of names. Only a text encoder's names may start in several ways.
    start = "" if network.startswith("text_encoder") else "^"
    if ranks := {start + layer: factors.rank for layer, factors in layers.items() if factors.rank != rank}:
        settings["rank_pattern"] = ranks
    if alphas := {start + layer: factors.alpha for layer, factors in layers.items() if factors.alpha != alpha}:
        settings["alpha_pattern"] = alphas
    return settings


def write_kohya(weights: Weights, prefixes: dict[str, str], metadata: dict[str, str], path: Path) -> None:
    tensors = {}
    for network, layers in lora_factors(weights).items():
        for layer, factors in layers.items():
            name = _KOHYA_NAMES.get(layer, layer)
            stem = prefixes[network] + _stock_name(f"{network}.{name}").removeprefix(network).replace(".", "_")
            tensors[f"{stem}.lora_down.weight"] = factors.down.contiguous()
            tensors[f"{stem}.lora_up.weight"] = factors.up.contiguous()
            tensors[f"{stem}.alpha"] = torch.tensor(factors.alpha)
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


def read_embedding(path: Path, is_word: Callable[[str], bool] = lambda _: False) -> Weights:
    """diffusers' {placeholder: vectors}, or an embedding of AUTOMATIC1111's, which is named after its file.

    A file's name that `is_word` already is put in angle brackets.
    """
    tensors, metadata = read_tensors(path)
    placeholder = f"<{path.stem}>" if is_word(path.stem.lower()) else path.stem
    if "string_to_param" in tensors and len(tensors["string_to_param"]) == 1:
        tensors = {"emb_params": next(iter(tensors["string_to_param"].values()))}
    if tensors.keys() == set(_SDXL_KEYS.values()):
        placeholder = metadata.get("placeholder", placeholder)
        vectors = {encoder: tensors[key] for encoder, key in _SDXL_KEYS.items()}
    elif tensors.keys() == {"emb_params"}:
        vectors = {"text_encoder": tensors["emb_params"]}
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


def read_tensors(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """A file's content and its metadata. Of a pickle, only tensors and plain values are loaded."""
    with loading(str(path)):
        if path.suffix != ".safetensors":
            return dict(torch.load(path, map_location="cpu", weights_only=True)), {}
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
