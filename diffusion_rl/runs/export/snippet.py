"""The code on a model card, which loads the export and draws a picture."""

import shlex
from pathlib import Path
from typing import NamedTuple

import diffusers

from diffusion_rl.config.base import is_safetensors
from diffusion_rl.config.public import public
from diffusion_rl.config.sections import MULTISTEP, SampleConfig
from diffusion_rl.config.stage import RunConfig
from diffusion_rl.io.hub import Repository
from diffusion_rl.models.model import DiffusionModel, Transformer
from diffusion_rl.models.schedulers import has_own_sampler, is_flow
from diffusion_rl.models.source import SingleFile
from diffusion_rl.models.weights import files
from diffusion_rl.runs.export.files import has_pipeline

_DTYPE = "dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32"


class Snippet(NamedTuple):
    language: str
    code: str


def snippet(export: Path, config: RunConfig, model: DiffusionModel, prompt: str) -> Snippet:
    """Stock diffusers where it has a pipeline for the model, and otherwise this package's command."""
    if not hasattr(diffusers, model.family.pipeline):
        return Snippet("sh", _command(model, prompt))
    imports = ["import diffusers", "import torch"]
    if len(model.text) > 1 and files.embedding_files(export):
        imports.append("from safetensors.torch import load_file")
    if model.edits:
        imports.append("from PIL import ImageOps")
    lines = [
        *imports,
        "",
        'export = "."  # the folder that holds this file',
        *([_DTYPE] if _is_large(model) else []),
        *_pipeline(export, config, model),
        *_scheduler(export, model, config.sample),
        *_frozen_loras(export, config),
        *_adapters(export, model),
        *_placement(config, model),
        "",
        *_source(model),
        f"image = pipeline({', '.join(_arguments(config, model, prompt))}).images[0]",
        'image.save("image.png")',
    ]
    return Snippet("python", "\n".join(lines))


def _literal(text: str) -> str:
    """A string literal with no backtick, which could end the block of code around it."""
    return repr(text).replace("`", r"\x60")


def _source(model: DiffusionModel) -> list[str]:
    if not model.edits:
        return []
    height, width = model.default_size
    return [f'source = ImageOps.fit(diffusers.utils.load_image("source.png"), ({width}, {height}))']


def _is_large(model: DiffusionModel) -> bool:
    return isinstance(model.denoiser, Transformer)


def _placement(config: RunConfig, model: DiffusionModel) -> list[str]:
    """A large pipeline does not fit the card that trained it, and one that was quantised not even its denoiser."""
    if not _is_large(model):
        return ['pipeline.to("cuda" if torch.cuda.is_available() else "cpu")']
    kind = "sequential" if config.model.quantize else "model"
    return ["if torch.cuda.is_available():", f"    pipeline.enable_{kind}_cpu_offload()"]


def _command(model: DiffusionModel, prompt: str) -> str:
    words = ["diffusion-rl", "sample", "."]
    if model.embedding_dim:
        words += ["--image", "picture.png" if model.family.settings.get("image_encoder") else "embeddings.npy"]
    elif model.reads_text:
        words.append(f"--prompt={prompt}")
    return shlex.join(words)


def _pipeline(export: Path, config: RunConfig, model: DiffusionModel) -> list[str]:
    arguments = ["dtype=dtype"] if _is_large(model) else []
    if has_pipeline(export):
        unconditional = "DDPMPipeline" if config.sample.sampler == MULTISTEP else "DDIMPipeline"
        kind = "DiffusionPipeline" if model.reads_text else unconditional
        return [f"pipeline = diffusers.{kind}.from_pretrained({', '.join(['export', *arguments])})"]

    lines = [_location("base", config.model.pretrained or "")]
    if config.model.revision:
        arguments.append(f"revision={_literal(config.model.revision)}")
    if config.model.variant:
        arguments.append(f"variant={_literal(config.model.variant)}")
    if not config.model.t5:
        arguments += ["text_encoder_3=None", "tokenizer_3=None"]
    source = model.source
    configs = "base"
    if isinstance(source, SingleFile):
        configs = "configs"
        lines.append(_location(configs, source.name))
    if config.model.vae:
        lines += _replacement_vae(config.model.vae, configs, model)
        arguments.append("vae=vae")

    loader = "DiffusionPipeline.from_pretrained(base"
    holds_all = isinstance(source, SingleFile) and all(
        source.holds(type(network), name) for name, network in model.networks.items()
    )
    if holds_all:
        loader = f"{model.family.pipeline}.from_single_file(base, config=configs"
    elif isinstance(source, SingleFile):
        name, kind = model.denoiser.name, type(model.denoiser.network).__name__.removeprefix("FSDP")
        dtype = ", dtype=dtype" if _is_large(model) else ""
        lines.append(f'{name} = diffusers.{kind}.from_single_file(base, config=configs, subfolder="{name}"{dtype})')
        loader = f"DiffusionPipeline.from_pretrained(configs, {name}={name}"
        if source.holds(type(model.codec), "vae") and not config.model.vae:
            vae_kind = type(model.networks["vae"]).__name__
            lines.append(f'vae = diffusers.{vae_kind}.from_single_file(base, config=configs, subfolder="vae"{dtype})')
            arguments.append("vae=vae")
    return [*lines, f"pipeline = diffusers.{', '.join([loader, *arguments])})"]


def _location(variable: str, location: str) -> str:
    kind = "file" if Path(location).is_file() else "folder"
    remark = f"  # a local {kind}: put its path here" if Path(location).exists() else ""
    return f"{variable} = {_literal(public(location))}{remark}"


def _replacement_vae(location: str, configs: str, model: DiffusionModel) -> list[str]:
    kind = f"diffusers.{type(model.networks['vae']).__name__}"
    if is_safetensors(location):
        loader = f'from_single_file(vae, config={configs}, subfolder="vae")'
    elif Repository(location).local_path("config.json"):
        loader = "from_pretrained(vae)"
    else:
        loader = 'from_pretrained(vae, subfolder="vae")'
    return [_location("vae", location), f"vae = {kind}.{loader}"]


def _frozen_loras(export: Path, config: RunConfig) -> list[str]:
    lines = []
    for lora in [] if has_pipeline(export) else config.model.loras:
        lines += [
            _location("lora", lora.path),
            "pipeline.load_lora_weights(lora)",
            f"pipeline.fuse_lora(lora_scale={lora.scale})",
            "pipeline.unload_lora_weights()",
        ]
    return lines


def _scheduler(export: Path, model: DiffusionModel, sample: SampleConfig) -> list[str]:
    config = model.scheduler_config
    is_multistep = sample.sampler == MULTISTEP
    remarks = []
    if is_flow(config):
        kind = "diffusers.FlowMatchEulerDiscreteScheduler"
        changes = ", shift_terminal=None" if model.few_steps or sample.timesteps else ""
        if sample.timesteps:  # which are not to be shifted again
            changes += ", shift=1.0, use_dynamic_shifting=False"
        if is_multistep:
            remarks.append("# These pictures were drawn by DPM-Solver++. Euler's method may need more steps.")
    elif is_multistep:
        kind = "diffusers.DPMSolverMultistepScheduler"
        changes = ', timestep_spacing="trailing", algorithm_type="dpmsolver++", solver_order=2'
        if model.schedule.clip:
            changes += ", thresholding=True"  # which at its default limit of 1 only clips
    elif has_own_sampler(config):
        kind = f"diffusers.{config['_class_name']}"
        changes = f', timestep_spacing="{config.get("timestep_spacing", "leading")}"'
    else:
        kind = "diffusers.DDIMScheduler"
        changes = f", clip_sample={config.get('clip_sample', True)}"
        changes += f", set_alpha_to_one={config.get('set_alpha_to_one', True)}"
        if model.few_steps:
            changes += ', timestep_spacing="trailing"'
    if (export / "scheduler").exists():
        return [*remarks, f'pipeline.scheduler = {kind}.from_pretrained(export, subfolder="scheduler"{changes})']
    return [*remarks, f"pipeline.scheduler = {kind}.from_config(pipeline.scheduler.config{changes})"]


def _adapters(export: Path, model: DiffusionModel) -> list[str]:
    lines = []
    if model.family.loads_lora and (export / files.LORA_FILE).exists():
        lines.append(f'pipeline.load_lora_weights(export, weight_name="{files.LORA_FILE}")')
    for path in files.embedding_files(export):
        if len(model.text) == 1:
            lines.append(f'pipeline.load_textual_inversion(export, weight_name="{path.name}")')
            continue
        placeholder = _literal(next(iter(files.read_embedding(path))).split(".", 2)[2])
        lines.append(f'vectors = load_file(f"{{export}}/{path.name}")')
        for key, suffix in (("clip_l", ""), ("clip_g", "_2")):
            encoder = f"pipeline.tokenizer{suffix}, pipeline.text_encoder{suffix}"
            lines.append(f'pipeline.load_textual_inversion(vectors["{key}"], {placeholder}, {encoder})')
    if len(model.text) > 1 and files.embedding_files(export):
        remark = "# or it would pool the text at the new word, and not at its end"
        lines.append(f"pipeline.text_encoder_2.text_model.eos_token_id = pipeline.tokenizer_2.eos_token_id  {remark}")
    return lines


def _arguments(config: RunConfig, model: DiffusionModel, prompt: str) -> list[str]:
    sample = config.evaluation_sample
    steps = f"num_inference_steps={sample.steps}"
    if sample.timesteps and is_flow(model.scheduler_config):
        noisiest = float(model.schedule.training_timesteps()[-1])
        steps += f", sigmas={[timestep / noisiest for timestep in sample.timesteps]}"
    elif sample.timesteps:
        steps = f"timesteps={list(map(int, sample.timesteps))}"
    if not model.reads_text:
        return [steps] if sample.sampler == MULTISTEP else [steps, "use_clipped_model_output=True"]

    guidance = model.family.guidance
    negative_prompt = _literal(public(sample.negative_prompt)) if sample.negative_prompt else ""
    arguments = [f"prompt={_literal(prompt)}", steps]
    arguments += guidance.stock_arguments(guidance.scale(sample), negative_prompt)
    if sample.eta and not (is_flow(model.scheduler_config) or has_own_sampler(model.scheduler_config)):
        arguments.append(f"eta={sample.eta}")
    if size := model.configured_size:
        arguments += [f"height={size.height}", f"width={size.width}"]
    if model.edits and model.family.editing:
        arguments.append("image=source")
        if size and model.family.editing.arguments_to_keep:
            arguments += model.family.editing.arguments_to_keep(size)
    if config.model.changed("t5_tokens"):
        arguments.append(f"max_sequence_length={config.model.t5_tokens}")
    return arguments
