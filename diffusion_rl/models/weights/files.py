"""LoRA and textual-inversion files, written and read in the layouts of diffusers, peft and kohya."""

import hashlib
import json
import math
import re
import shutil
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import diffusers
import torch
from diffusers.utils import state_dict_utils as renaming
from peft.utils.other import get_pattern_key
from safetensors import safe_open
from safetensors.torch import save, save_file
from torch import Tensor, nn

from diffusion_rl.config.parsing import read_json
from diffusion_rl.errors import InputError
from diffusion_rl.io.hub import loading
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.delta import (
    LORA_ALPHA,
    LoraFactors,
    Weights,
    alpha_entries,
    is_lora,
    is_token,
    lora_factors,
    lora_rank,
    token_name,
)

LORA_FILE = "pytorch_lora_weights.safetensors"
KOHYA_FILE = "kohya/lora.safetensors"
COMFY_FOLDER = "comfyui"
OUR_MARK = "diffusion_rl_version"
# In a kohya file, diffusers finds these two of SDXL's layers only by the original code's names.
_KOHYA_NAMES = {"add_embedding.linear_1": "label_emb.0.0", "add_embedding.linear_2": "label_emb.0.2"}
_SDXL_KEYS = {"text_encoder": "clip_l", "text_encoder_2": "clip_g"}

# The start of a key, the start of a pipeline's name, and what that layout is called.
_UNREAD_LAYOUTS = [
    (r"lora_unet_joint_blocks_", ("StableDiffusion3",), "kohya's layout for Stable Diffusion 3"),
    (r"diffusion_model\.(double|single)_blocks\.", ("FluxPipeline", "FluxKontext"), "ai-toolkit's layout for FLUX.1"),
    (r"lora_te2_encoder_block", ("FluxPipeline", "FluxKontext"), "OneTrainer's layout with a LoRA on T5"),
    (r"diffusion_model\..*\.alpha$", ("Flux2",), "OneTrainer's layout for ComfyUI"),
    (r"diffusion_model\..*\.attention\.qkv\.", ("ZImage",), "ComfyUI's own layout for Z-Image, with joined attention"),
]
_OTHER_TOOLS_NAMES = r"\.lora_(unet|te\d?|transformer)_|diffusion_model\.|(double|single)_blocks"
_PEFT_CONFIG = "adapter_config.json"
_PEFT_PREFIX = "base_model.model."


def _stock_name(name: str) -> str:
    """CLIP's layers are under `text_model` in every file format, though no longer in every transformers class."""
    return re.sub(r"^(text_encoder(?:_2)?)\.encoder\.", r"\1.text_model.encoder.", name)


def write_lora(weights: Weights, metadata: dict[str, str], folder: Path) -> None:
    """diffusers' layout, with each network's settings for peft in the metadata."""
    settings: dict[str, Any] = {}
    for network, layers in lora_factors(weights).items():
        named = {layer.removeprefix("text_model."): factors for layer, factors in layers.items()}
        settings |= {f"{network}.{name}": value for name, value in _peft_settings(network, named).items()}
    if settings:
        tensors = {_stock_name(name): tensor.contiguous() for name, tensor in weights.items() if is_lora(name)}
        save_file(
            tensors, folder / LORA_FILE, metadata | {"format": "pt", "lora_adapter_metadata": json.dumps(settings)}
        )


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
    """All layers get one alpha, because diffusers misreads a kohya file that has several."""
    tensors = {}
    alpha = float(weights[LORA_ALPHA])
    for network, layers in lora_factors(weights).items():
        for layer, factors in layers.items():
            name = _KOHYA_NAMES.get(layer, layer)
            stem = prefixes[network] + _stock_name(f"{network}.{name}").removeprefix(network).replace(".", "_")
            tensors[f"{stem}.lora_down.weight"] = factors.down.contiguous()
            tensors[f"{stem}.lora_up.weight"] = (factors.up * (factors.alpha / alpha)).contiguous()
            tensors[f"{stem}.alpha"] = torch.tensor(alpha)
    path.parent.mkdir(exist_ok=True)
    save_file(tensors, path, metadata)


def copy_for_comfyui(folder: Path, title: str) -> None:
    """ComfyUI keeps all LoRAs in one folder, so this copy is named after the run and its weights.

    It does not know diffusers' names for a UNet's attention, so it gets kohya's file where there is one.
    """
    file = folder / (KOHYA_FILE if (folder / KOHYA_FILE).exists() else LORA_FILE)
    tensors, _ = read_tensors(file)
    digest = hashlib.sha256(save(tensors)).hexdigest()[:6]
    name = re.sub(r"[^\w-]+", "-", title).strip("-")[:60] or "lora"
    (folder / COMFY_FOLDER).mkdir()
    shutil.copyfile(file, folder / COMFY_FOLDER / f"{name}-{digest}.safetensors")


def comfyui_file(folder: Path) -> str | None:
    """The copy that is there, by its path in `folder`."""
    return next((f"{COMFY_FOLDER}/{file.name}" for file in folder.glob(f"{COMFY_FOLDER}/*.safetensors")), None)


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


def lora_files(path: Path) -> list[Path]:
    """The files that may be a LoRA's: the one that is named, or those of a folder."""
    if path.is_file():
        return [path]
    # peft saves each network in a folder of its own.
    for pattern in (LORA_FILE, "pytorch_lora_weights.bin", "adapter_model.*", "*/adapter_model.*", "*.safetensors"):
        if found := sorted(file for file in path.glob(pattern) if not file.name.startswith(".")):
            return found
    return []


class Target(NamedTuple):
    """What a LoRA is read for. With no model at hand its networks are None, and its shapes are taken as they are."""

    pipeline: str
    denoiser: str
    networks: Mapping[str, Any]
    denoiser_config: Any

    @classmethod
    def of(cls, model: DiffusionModel) -> "Target":
        return cls(model.family.pipeline, model.denoiser.name, model.networks, model.denoiser.network.config)

    @classmethod
    def of_family(cls, pipeline: str) -> "Target":
        denoiser = "unet" if re.fullmatch("StableDiffusion(XL)?Pipeline", pipeline) else "transformer"
        networks = dict.fromkeys(["unet", "transformer", "text_encoder", "text_encoder_2"])
        return cls(pipeline, denoiser, networks, SimpleNamespace(layers_per_block=2))  # as every published UNet has

    @property
    def is_known(self) -> bool:
        return self.networks[self.denoiser] is not None


def read_lora(path: Path, model: DiffusionModel | Target) -> Weights:
    """The LoRA as a weight delta of `model`, which has no adapters yet."""
    files = lora_files(path)
    if not files:
        raise InputError(f"{path} is no LoRA file, nor a folder with one")
    if len({file.parent for file in files}) < len(files):
        raise InputError(f"{path} holds several files ({', '.join(file.name for file in files[:5])}); name one")
    factors: Weights = {}
    alphas: dict[str, float] = {}
    for file in files:
        own_factors, own_alphas = _read_file(file, model if isinstance(model, Target) else Target.of(model))
        if own_factors.keys() & factors.keys():
            raise InputError(f"{path} holds several LoRAs for one network; name the folder of one")
        factors |= own_factors
        alphas |= own_alphas
    return factors | alpha_entries(alphas)


def _read_file(file: Path, target: Target) -> tuple[Weights, dict[str, float]]:
    """The factors, and each layer's alpha, by the model's names."""
    tensors, metadata = read_tensors(file)
    if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise InputError(f"{file} is not a LoRA")
    for pattern, pipeline, layout in _UNREAD_LAYOUTS:
        if target.pipeline.startswith(pipeline) and any(re.match(pattern, key) for key in tensors):
            raise InputError(f"{file} is in {layout}, which is not supported; save it in diffusers' layout")
    tensors = _with_dotted_names(tensors, target)
    network = file.parent.name if file.parent.name in target.networks else target.denoiser
    with loading(f"the LoRA {file}"):
        settings = json.loads(metadata.get("lora_adapter_metadata", "{}"))
        if file.stem == "adapter_model":
            settings = read_json(file.with_name(_PEFT_CONFIG))
        if not _has_own_names(tensors, target, network):
            tensors = _converted(tensors, target, file)
    named = {_own_name(key, target, network): tensor.float() for key, tensor in tensors.items()}

    factors: Weights = {}
    alphas = {}
    for stem in [name.removesuffix(".lora_A.weight") for name in named if name.endswith(".lora_A.weight")]:
        down, up = _fitted(stem, named, target, file)
        factors |= {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}
        stated = named.get(f"{stem}.alpha")
        alphas[stem] = _configured_alpha(stem, len(down), settings) if stated is None else float(stated)
    _refuse_unused(sorted(named.keys() - factors.keys() - {f"{stem}.alpha" for stem in alphas}), file)
    return factors, alphas


def _with_dotted_names(tensors: Weights, target: Target) -> Weights:
    """OneTrainer writes diffusers' names with underscores, after `lora_transformer_`."""
    if not target.is_known:
        return tensors
    names = [name for name, _ in target.networks[target.denoiser].named_modules()]
    dotted_names = {f"lora_transformer_{name.replace('.', '_')}": f"transformer.{name}" for name in names}
    parts = [key.partition(".") for key in tensors]
    if not all(stem in dotted_names for stem, _, _ in parts):
        return tensors
    return {f"{dotted_names[stem]}.{ending}": tensors[f"{stem}.{ending}"] for stem, _, ending in parts}


def _has_own_names(tensors: Weights, target: Target, network: str) -> bool:
    """Whether the keys already name the model's layers, as peft's and diffusers' own files do."""
    stems = [name.rpartition(".lora_")[0] for key in tensors if is_lora(name := _own_name(key, target, network))]
    if not target.is_known:
        return bool(stems) and not any(re.search(_OTHER_TOOLS_NAMES, stem) for stem in stems)
    return bool(stems) and all(_layer(target, stem) for stem in stems)


def _converted(tensors: Weights, target: Target, file: Path) -> Weights:
    """What the family's stock pipeline makes of the keys, with any alphas among them."""
    pipeline = getattr(diffusers, target.pipeline, None)
    if not hasattr(pipeline, "lora_state_dict"):
        return tensors
    assert pipeline is not None
    # The converters pass over keys that they do not know. Those are the ones that no gradient leads back to.
    traced = {key: tensor.float().requires_grad_() for key, tensor in tensors.items() if not key.endswith("alpha")}
    with torch.enable_grad():
        copies = tensors | {key: tensor.clone() for key, tensor in traced.items()}
        result = pipeline.lora_state_dict(copies, unet_config=target.denoiser_config)
        converted, alphas = result if isinstance(result, tuple) else (result, None)
        sums = [tensor.sum() for tensor in converted.values() if tensor.requires_grad]
        torch.autograd.backward(sums)
    _refuse_unused([key for key, tensor in traced.items() if tensor.grad is None], file)
    detached = {key: tensor.detach() for key, tensor in converted.items()}
    return detached | {key: torch.tensor(float(alpha)) for key, alpha in (alphas or {}).items()}


def _own_name(key: str, target: Target, default_network: str) -> str:
    """NETWORK.LAYER.lora_A.weight, NETWORK.LAYER.lora_B.weight or NETWORK.LAYER.alpha, for a key that is one."""
    key = key.removeprefix(_PEFT_PREFIX).replace(".default.", ".")
    network, _, name = key.partition(".")
    if network not in target.networks:
        network, name = default_network, key
    if network.startswith("text_encoder"):
        spellings = renaming.DIFFUSERS_OLD_TO_PEFT | renaming.DIFFUSERS_TO_PEFT
        name = name.removeprefix("text_model.")
        if hasattr(target.networks[network], "text_model") and not name.startswith("text_projection"):
            name = f"text_model.{name}"
    else:
        spellings = renaming.UNET_TO_DIFFUSERS
    (name,) = renaming.convert_state_dict({name: None}, spellings)
    name = name.replace(".lora_down.", ".lora_A.").replace(".lora_up.", ".lora_B.")
    return f"{network}.{name}".replace(".lora_A.weight.alpha", ".alpha")


def _layer(target: Target, stem: str) -> nn.Linear | nn.Conv2d | None:
    network, _, name = stem.partition(".")
    try:
        layer = target.networks[network].get_submodule(name)
    except AttributeError:
        return None
    return layer if isinstance(layer, nn.Linear | nn.Conv2d) else None


def _fitted(stem: str, named: Weights, target: Target, file: Path) -> tuple[Tensor, Tensor]:
    """A layer's two factors, in peft's shapes. Tools differ in whether a projection is a 1 x 1 convolution."""
    layer = _layer(target, stem)
    if layer is None and target.is_known:
        raise InputError(f"{file} was made for another model: this one has no layer {stem} to adapt")
    down = named[f"{stem}.lora_A.weight"]
    up = named.get(f"{stem}.lora_B.weight")
    if up is None:
        raise InputError(f"{file}: {stem} has only one of its two factors")
    if not (down.isfinite().all() and up.isfinite().all()):
        raise InputError(f"{file}: the factors of {stem} are not finite")
    if layer is None:
        return down, up
    if isinstance(layer, nn.Linear):
        down_shape, up_shape = [len(down), layer.in_features], [layer.out_features, len(down)]
    else:
        down_shape, up_shape = [len(down), *layer.weight.shape[1:]], [layer.out_channels, len(down), 1, 1]
    if down.numel() != math.prod(down_shape) or up.numel() != math.prod(up_shape):
        raise InputError(f"{file} was made for another model: its factors do not fit {stem}")
    return down.reshape(down_shape), up.reshape(up_shape)


def _configured_alpha(stem: str, rank: int, settings: dict[str, Any]) -> float:
    """The alpha that peft's settings give a layer. With none, the adapter is not scaled."""
    network, _, layer = stem.partition(".")
    own = settings | {key.removeprefix(f"{network}."): value for key, value in settings.items()}
    patterns = {
        re.sub(r"^\^?text_model\\?\.", "", key): alpha for key, alpha in (own.get("alpha_pattern") or {}).items()
    }
    alpha = patterns.get(get_pattern_key(patterns, layer), own.get("lora_alpha", rank))
    return alpha * math.sqrt(rank) if own.get("use_rslora") else alpha


def _refuse_unused(keys: list[str], file: Path) -> None:
    if keys:
        raise InputError(
            f"{file}: {len(keys)} of its keys cannot be used, such as {keys[0]}. "
            "Only plain LoRAs are read, and not DoRA, LoHa, LoKr or whole weights"
        )
