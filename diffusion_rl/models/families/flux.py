"""FLUX.1 and Kontext: T5's tokens and CLIP's pooled vector, with the guidance scale as one more input."""

from dataclasses import replace

from diffusers import FluxTransformer2DModel
from diffusers.pipelines.flux.pipeline_flux_kontext import PREFERRED_KONTEXT_RESOLUTIONS
from torch import Tensor

from diffusion_rl.config.sections import Sections
from diffusion_rl.errors import InputError
from diffusion_rl.io.images import Size
from diffusion_rl.models.codecs import Vae
from diffusion_rl.models.conditioners import Augmentation, TextConditioner
from diffusion_rl.models.editing import Editing
from diffusion_rl.models.families.patches import JOINT_ATTENTION, TIMESTEPS, PatchTransformer
from diffusion_rl.models.inputs import Condition, Inputs
from diffusion_rl.models.model import DiffusionModel, Family, Guidance
from diffusion_rl.models.schedulers import sized_scheduler
from diffusion_rl.models.source import SingleFile, Source
from diffusion_rl.models.text import ClipEncoder, T5Encoder

_T5_TOKENS = 512


class FluxTransformer(PatchTransformer):
    def __call__(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        pictures = self.pictures(x, condition)
        output = self.network(
            self.joined_tokens(pictures),
            condition["text"],
            condition["pooled"],
            t / TIMESTEPS,
            img_ids=self.positions(pictures),
            txt_ids=x.new_zeros(condition["text"].shape[1], 3),
            guidance=condition["guidance"] if self.network.config.guidance_embeds else None,
        )
        return self.from_tokens(output.sample, x)


class FluxConditioner(TextConditioner):
    def encode_prompts(self, prompts: list[str]) -> Condition:
        return {"pooled": self.first_encoder(prompts).pooler_output}

    def __call__(self, inputs: Inputs, augmentation: Augmentation | None, cache: bool) -> Condition:
        text = self.language["text_encoder_2"](inputs.prompts)
        return super().__call__(inputs, augmentation, cache) | {"text": text.states}


def load(source: Source, config: Sections) -> DiffusionModel:
    scheduler = sized_scheduler(source.scheduler(), config.scheduler)
    transformer = source.denoiser(FluxTransformer2DModel, "transformer")
    if transformer.config.in_channels != transformer.out_channels:
        raise InputError(f"{source.name} is an inpainting or control model, which is not supported")
    conditioner = FluxConditioner(
        {"text_encoder": ClipEncoder.load(source)}, {"text_encoder_2": T5Encoder.load(source, "_2", _T5_TOKENS)}
    )
    # A bare `proj_out` would name the network's last layer too.
    singles = range(transformer.config.num_single_layers)
    single_mlps = [
        f"single_transformer_blocks.{block}.{name}" for block in singles for name in ("proj_mlp", "proj_out")
    ]
    family = Family.large_flow(
        "FluxPipeline",
        Guidance("embedded", 3.5) if transformer.config.guidance_embeds else Guidance("distilled", 1.0),
        (*JOINT_ATTENTION, "ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2", *single_mlps),
    )
    if isinstance(source, SingleFile) and source.is_guessed:
        family = replace(family, editing_twin="black-forest-labs/FLUX.1-Kontext-dev")
    vae = Vae.load(source, transformer.config.in_channels // 4)
    return DiffusionModel(family, FluxTransformer(transformer), vae, conditioner, scheduler)


def _kontext_size(size: Size) -> Size:
    """Of the sizes that Kontext was trained on, that with the nearest shape."""
    sizes = [Size(height, width) for width, height in PREFERRED_KONTEXT_RESOLUTIONS]
    return min(sizes, key=lambda other: abs(size.width / size.height - other.width / other.height))


def _arguments_to_keep(size: Size) -> list[str]:
    return [f"max_area={size.height * size.width}", "_auto_resize=False"]


def load_kontext(source: Source, config: Sections) -> DiffusionModel:
    model = load(source, config)
    editing = Editing(_kontext_size, arguments_to_keep=_arguments_to_keep)
    return replace(model, family=replace(model.family, pipeline="FluxKontextPipeline", editing=editing))
