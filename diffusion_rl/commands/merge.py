"""`diffusion-rl merge`: several LoRAs as one that is exactly their sum. No model is loaded."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from diffusion_rl.commands.export import check_output, move_in
from diffusion_rl.config.public import public
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import scratch
from diffusion_rl.models.weights import files
from diffusion_rl.models.weights.delta import Weights, summed_loras
from diffusion_rl.models.weights.kinds import Kind, kind_of
from diffusion_rl.runs.export.files import has_pipeline, lora_metadata, read_manifest
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.runs.lineage import trainings_in, trigger_words
from diffusion_rl.runs.results import is_export
from diffusion_rl.training.environment import explained_failures

_OF_THE_BASE = ("ss_base_model_version", "ss_v2", "ss_sd_model_name", "modelspec.architecture")


class _Part(NamedTuple):
    path: Path
    kind: Kind | None
    is_for_a_unet: bool
    metadata: dict[str, str]
    words: list[str]
    tokens: Weights


def merge(paths: Sequence[Path], scales: Sequence[float], output: Path) -> Path:
    """Write the sum into the folder `output`, in the layouts that an export has."""
    if scales and len(scales) != len(paths):
        raise InputError(f"--scale has {len(scales)} numbers, for {len(paths)} LoRAs; give one for each")
    check_output(output)
    parts = list(map(_open, paths))
    kind = _shared_kind(parts)
    is_for_a_unet = parts[0].is_for_a_unet
    pipeline = kind.pipeline if kind else "StableDiffusionPipeline" if is_for_a_unet else "QwenImagePipeline"
    loras = [files.read_lora(part.path, files.Target.of_family(pipeline)) for part in parts]
    try:
        summed = summed_loras(loras, scales or [1.0] * len(parts))
    except ValueError as layer:
        names = " and ".join(map(str, paths))
        raise InputError(f"{names} were made for different models: their factors differ in {layer}") from None

    title = public(output.resolve().name)
    words = list(dict.fromkeys(word for part in parts for word in part.words))
    metadata = {name: part.metadata[name] for part in parts[::-1] for name in _OF_THE_BASE if name in part.metadata}
    metadata |= lora_metadata(summed, title, words)
    with explained_failures(), scratch(output / "merged") as partial:
        partial.mkdir()
        files.write_lora(summed, metadata, partial)
        files.write_embeddings(_tokens(parts), partial)
        if is_for_a_unet:
            first_encoder = "lora_te1" if "XL" in pipeline else "lora_te"
            prefixes = {"unet": "lora_unet", "text_encoder": first_encoder, "text_encoder_2": "lora_te2"}
            files.write_kohya(summed, prefixes, metadata, partial / files.KOHYA_FILE)
        files.copy_for_comfyui(partial, title)
        move_in(partial, output)
    return output


def _open(path: Path) -> _Part:
    run = RunFolder(path)
    if run.is_a_run:
        if not is_export(run.export):
            raise InputError(f"{path} has not exported yet; `diffusion-rl export` makes an export of a kept step")
        path = run.export
    if is_export(path) and has_pipeline(path) and not read_manifest(path)["lora_is_merged"]:
        raise InputError(f"{path} holds a whole model, and only LoRAs can be merged")
    found = files.lora_files(path / files.LORA_FILE if is_export(path) else path)
    if not found:
        raise InputError(f"{path} is no LoRA file, nor a folder, a run or an export with one")
    contents = list(map(files.read_tensors, found))
    keys = [key for tensors, _ in contents for key in tensors]
    metadata = contents[0][1]
    phrase = metadata.get("modelspec.trigger_phrase")
    words = [phrase] if phrase else trigger_words(trainings_in(path)) if is_export(path) else []
    tokens = {name: x for file in files.embedding_files(path) for name, x in files.read_embedding(file).items()}
    is_for_a_unet = any(block in key for key in keys for block in ("down_block", "up_block", "mid_block", "put_blocks"))
    return _Part(path, kind_of(keys, metadata), is_for_a_unet, metadata, words, tokens)


def _shared_kind(parts: Sequence[_Part]) -> Kind | None:
    known = [part for part in parts if part.kind]
    first = (known or parts)[0]
    for part in parts:
        if (part.kind and part.kind != first.kind) or part.is_for_a_unet != first.is_for_a_unet:
            raise InputError(f"{first.path} is a LoRA for {_name(first)}, and {part.path} one for {_name(part)}")
    return first.kind


def _name(part: _Part) -> str:
    return part.kind.name if part.kind else "a UNet" if part.is_for_a_unet else "a transformer"


def _tokens(parts: Sequence[_Part]) -> Weights:
    tokens: Weights = {}
    for part in parts:
        for name, vectors in part.tokens.items():
            if not tokens.setdefault(name, vectors).equal(vectors):
                raise InputError(f"{part.path} has other vectors for {name.split('.', 2)[2]} than an earlier part")
    return tokens
