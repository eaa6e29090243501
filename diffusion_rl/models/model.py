"""The model that trainers and samplers see, its denoiser, and its family's conventions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import torch
from diffusers.models.embeddings import get_timestep_embedding
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.v2.functional import pil_to_tensor

from diffusion_rl.config.model import USUAL_LORA_TARGETS
from diffusion_rl.config.sections import DEFAULT_GUIDANCE_SCALE, SampleConfig
from diffusion_rl.errors import InputError
from diffusion_rl.functional.randomness import generators_for, normal
from diffusion_rl.functional.schedules import Gaussian, Schedule
from diffusion_rl.io.images import Size
from diffusion_rl.models.codecs import Codec
from diffusion_rl.models.conditioners import Augmentation, Conditioner
from diffusion_rl.models.editing import Editing, SourcePicture, source_of, source_picture, with_source
from diffusion_rl.models.inputs import Condition, Inputs
from diffusion_rl.models.schedulers import build_schedule
from diffusion_rl.models.source import Source
from diffusion_rl.models.text import ClipEncoder
from diffusion_rl.parallel.precision import at_least_fp32, autocast
from diffusion_rl.parallel.strategy import Pass, PassInputs

_REMEMBERED_SOURCES = 64


class Denoiser(ABC):
    """A diffusers network, and how its family calls it. `name` is its component's name in the pipeline."""

    def __init__(self, network: Any, name: str = "unet") -> None:
        self.network = network
        self.name = name

    @abstractmethod
    def __call__(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        """The output for `x` [B, C, H, W] at `t` [B]."""

    @property
    def sample_size(self) -> int | Sequence[int]:
        """The side, or the height and width, of `x` in the images that a stock pipeline draws by default."""
        return self.network.config.sample_size

    @property
    def side_multiple(self) -> int:
        """The height and width of `x` must be multiples of this."""
        return 1

    def schedule(self, config: dict[str, Any], height: int, width: int) -> Schedule:
        """The noise schedule of a scheduler's config, for an `x` of this size."""
        return build_schedule(config)

    def rescaled(self, guided: Tensor, positive: Tensor) -> Tensor:
        """What its stock pipeline makes of a prediction with classifier-free guidance."""
        return guided

    def quantized_as(self, kind: str, block: int, layer: str) -> str | None:
        """How this layer of `blocks` is stored when the config asks for `kind`. None leaves it as it is."""
        return kind

    @property
    def blocks(self) -> list[nn.Module]:
        """The repeated parts of the network, which hold most of its weights."""
        kinds = self.network._no_split_modules or ["ResnetBlock2D"]

        def listed(module: nn.Module) -> list[nn.Module]:
            return [part for part in module.modules() if any(kind.__name__ in kinds for kind in type(part).__mro__)]

        return [block for block in listed(self.network) if listed(block) == [block]]

    @property
    def early_blocks(self) -> list[nn.Module]:
        """The parts whose outputs describe a picture's colours and layout: here, a UNet's first half."""
        return [block for block in (*self.network.down_blocks, self.network.mid_block) if block is not None]

    @property
    def late_blocks(self) -> list[nn.Module]:
        """The parts whose outputs describe its subject: here, early in a UNet's second half (Xiang et al. 2023)."""
        up_blocks = self.network.up_blocks
        resnets = up_blocks[max(len(up_blocks) // 2 - 1, 0)].resnets
        return [resnets[0], resnets[-1]]

    def feature_map(self, output: Any, x: Tensor, condition: Condition) -> Tensor:
        """[B, channels, rows, columns], from what an early or a late block returned when the network was given `x`."""
        return output[0] if isinstance(output, tuple) else output


class TextUNet(Denoiser):
    """A UNet that cross-attends to the text."""

    def __call__(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        return self.network(x, t, condition["text"], timestep_cond=self.embedded_guidance(condition)).sample

    def embedded_guidance(self, condition: Condition) -> Tensor | None:
        """Sines and cosines of the scale less 1, as latent consistency models read it."""
        if "guidance" not in condition:
            return None
        return get_timestep_embedding(condition["guidance"] - 1, self.network.config.time_cond_proj_dim, scale=1000)


class Transformer(Denoiser):
    """A transformer on the tokens of a text and of a picture's patches, each of which is `side_multiple` wide."""

    @property
    def layers(self) -> list[nn.Module]:
        return [*self.network.transformer_blocks, *getattr(self.network, "single_transformer_blocks", [])]

    @property
    def early_blocks(self) -> list[nn.Module]:
        """Up to four, from the first to just past the middle."""
        places = torch.linspace(0, len(self.layers) // 2, 4).round().long().unique()
        return [self.layers[place] for place in places]

    @property
    def late_blocks(self) -> list[nn.Module]:
        """Up to two, in the first half of what follows the middle."""
        following = self.layers[len(self.layers) // 2 + 1 :]
        places = sorted({0, len(following) // 3})
        return [following[place] for place in places if following]

    def feature_map(self, output: Any, x: Tensor, condition: Condition) -> Tensor:
        rows, columns = (side // self.side_multiple for side in x.shape[2:])
        tokens = output[-1] if isinstance(output, tuple) else output
        if "source" in condition:  # whose tokens follow the result's
            tokens = tokens[:, : -condition["source"].shape[2:].numel() // self.side_multiple**2]
        return self.picture_tokens(tokens, rows * columns).mT.unflatten(2, (rows, columns))

    def picture_tokens(self, tokens: Tensor, count: int) -> Tensor:
        """Where a block joins both kinds of token, the picture's come last."""
        return tokens[:, -count:]


def usual_arguments(scale: float, negative_prompt: str) -> list[str]:
    return [f"guidance_scale={scale}", *([f"negative_prompt={negative_prompt}"] if negative_prompt else [])]


class Guidance(NamedTuple):
    kind: Literal["classifier-free", "embedded", "distilled"] = "classifier-free"
    """An `embedded` scale is an input of the denoiser. A `distilled` model has learned one scale, and takes none."""
    usual_scale: float = DEFAULT_GUIDANCE_SCALE
    stock_arguments: Callable[[float, str], list[str]] = usual_arguments
    """The code that asks a stock pipeline for a scale, and for a negative prompt if its literal is not empty."""

    def scale(self, settings: SampleConfig) -> float:
        return self.usual_scale if settings.guidance_scale is None else settings.guidance_scale


@dataclass(frozen=True)
class Family:
    """A family's conventions, and what stock tools make of its exports."""

    pipeline: str
    """The `_class_name` in model_index.json."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The other entries of that file which are not components."""
    loads_lora: bool = True
    loads_tokens: bool = True
    has_fixed_size: bool = False
    kohya_prefixes: dict[str, str] = field(default_factory=dict)
    """How kohya's layout names each network."""
    guidance: Guidance = field(default_factory=Guidance)
    lora_targets: Sequence[str] = USUAL_LORA_TARGETS
    unadapted: Sequence[str] = ()
    """The starts of the names of layers that `"targets": "all"` leaves out, because ComfyUI would drop them."""
    needs_bf16: bool = False
    """Whether its activations overflow in fp16."""
    exports_scaled_lora: bool = False
    """Whether alpha / rank is multiplied into an exported LoRA, for ComfyUI, which does not read diffusers' alpha."""
    editing: Editing | None = None
    stock_remark: str = ""
    """What the model card says of how stock diffusers differs."""
    editing_twin: str | None = None
    """An editing model whose single file has the same keys. Only data with sources can show that it was meant."""

    @classmethod
    def large_flow(
        cls, pipeline: str, guidance: Guidance, lora_targets: Sequence[str], settings: dict[str, Any] | None = None
    ) -> "Family":
        """One of the large flow transformers since FLUX.1."""
        conventions: dict[str, Any] = {"loads_tokens": False, "needs_bf16": True, "exports_scaled_lora": True}
        return cls(pipeline, settings or {}, guidance=guidance, lora_targets=lora_targets, **conventions)


@dataclass(eq=False, repr=False)
class DiffusionModel:
    """A denoiser, a codec and a conditioner, on a noise schedule."""

    family: Family
    denoiser: Denoiser
    codec: Codec
    conditioner: Conditioner
    scheduler_config: dict[str, Any]
    configured_size: Size | None = None
    previous: "DiffusionModel | None" = None
    """In a cascade, the model whose images this one enlarges."""
    source: Source | None = None
    few_steps: int | None = None
    """The steps that it was distilled to, if it was."""
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Hashes of what it was loaded from, by their names in a sentence."""

    def __post_init__(self) -> None:
        self.schedule = self.schedule_for(None)
        self.device = torch.device("cpu")
        self.dtype = torch.float32
        self.is_compiled = False
        self.in_step: Pass | None = None
        self.edits = bool(self.family.editing and self.family.editing.is_required)
        """Whether its prompts have source pictures. For a model that can do without, the data decides."""
        self._source_latents = lru_cache(_REMEMBERED_SOURCES)(self.encode_source)

    @property
    def cascade(self) -> list["DiffusionModel"]:
        """The models that an image passes through, which for most families is this one alone."""
        return [*self.previous.cascade, self] if self.previous else [self]

    @property
    def networks(self) -> dict[str, Any]:
        """Every network, by its component's name in the pipeline."""
        denoisers = {part.denoiser.name: part.denoiser.network for part in self.cascade}
        return denoisers | self.conditioner.networks() | self.codec.networks()

    @property
    def text(self) -> dict[str, ClipEncoder]:
        """The text encoders that can train and take new words."""
        return self.conditioner.text

    @property
    def reads_text(self) -> bool:
        return bool(self.conditioner.text or self.conditioner.language)

    @property
    def supports_guidance(self) -> bool:
        return self.cascade[0].conditioner.supports_guidance

    @property
    def has_classifier_free_guidance(self) -> bool:
        return self.conditioner.supports_guidance and self.family.guidance.kind == "classifier-free"

    @property
    def embedding_dim(self) -> int | None:
        return self.cascade[0].conditioner.embedding_dim

    @property
    def default_size(self) -> Size:
        """The size of a batch that names none: `sample.size`, or else the checkpoint's."""
        height, width = Size.of(self.denoiser.sample_size)
        return self.configured_size or Size(height * self.codec.downscale, width * self.codec.downscale)

    @property
    def side_multiple(self) -> int:
        """An image's height and width must be multiples of this."""
        return self.codec.downscale * self.denoiser.side_multiple

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        """The shape of one sample at the default size."""
        return self.latent_shape_for(None)

    def latent_shape_for(self, size: Size | None) -> tuple[int, int, int]:
        height, width = size or self.default_size
        return self.codec.channels, height // self.codec.downscale, width // self.codec.downscale

    def start_editing(self) -> None:
        """Call this when the data has source pictures."""
        if self.family.editing_twin and not self.family.editing:
            raise InputError(
                "data: there are pictures to edit, but the model's file was taken for one that does not edit. "
                f"If it is {self.family.editing_twin}, set model.config to that"
            )
        if not self.family.editing:
            raise InputError("data.source_path has no effect, because the model does not edit pictures")
        self.edits = True

    def schedule_for(self, size: Size | None) -> Schedule:
        _, height, width = self.latent_shape_for(size)
        return self.denoiser.schedule(self.scheduler_config, height, width)

    def forward(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        """The denoiser's output for `x` [B, C, H, W] at `t` [B], in fp32 whatever it computes in."""
        return (self.in_step or self.own_forward)(x, t, condition)

    def own_forward(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        """As `forward`, with no regard for the other processes."""
        with autocast(self.device, self.dtype):
            return at_least_fp32(self.denoiser(x, t, condition))

    def made_up_inputs(self) -> PassInputs:
        """One row that the denoiser can take, at the highest noise level, made without any data."""
        embeddings = torch.ones(1, self.embedding_dim) if self.embedding_dim else None
        source = SourcePicture.of(Image.new("RGB", self.default_size[::-1])) if self.edits else None
        inputs = Inputs([with_source("a picture", source)], embeddings, images=torch.zeros(1, 3, *self.default_size))
        x = normal(generators_for([0], "health"), self.latent_shape)
        return x.to(self.device), self.schedule.training_timesteps()[-1:].to(self.device), self.condition(inputs)

    def encode(self, images: Tensor) -> Gaussian:
        """The posterior over clean samples, for images in [0, 1]."""
        return self.codec.encode(images.to(self.device))

    def source_size(self, size: Size) -> Size:
        """The size at which the denoiser sees the source of a result of this `size`."""
        editing = self.family.editing
        assert editing
        return size if self.configured_size and editing.arguments_to_keep else editing.resized(size)

    @torch.no_grad()
    def encode_source(self, source: SourcePicture) -> Tensor:
        """[1, C, H, W] on the CPU: the posterior's mean, as in the stock pipelines."""
        if source.latents is not None:
            return source.latents
        picture = source.read()
        height, width = self.source_size(Size(picture.height, picture.width))
        pixels = pil_to_tensor(picture.resize((width, height), Image.Resampling.LANCZOS))
        return self.encode(pixels[None] / 255).mean.cpu()

    def decode(self, x0: Tensor) -> Tensor:
        return self.codec.decode(x0)

    def with_embeddings(self, inputs: Inputs) -> Inputs:
        """`inputs` with whatever the model derives from their images. Inputs that cannot drive it are refused."""
        with autocast(self.device, self.dtype):
            return self.cascade[0].conditioner.with_embeddings(inputs, self.device)

    def expect_prompts(self, prompts: Iterable[str]) -> None:
        """Let the large text encoders do their work on these prompts now, all at once."""
        for encoder in self.conditioner.language.values():
            encoder.prefetch(prompts)

    def condition(
        self, inputs: Inputs, augmentation: Augmentation | None = None, cache: bool = False, guidance_scale: float = 1.0
    ) -> Condition:
        """Encode `inputs`. `cache` keeps each prompt's encoding, which is right only while no text encoder trains.

        Only a model with embedded guidance reads `guidance_scale`. Real pictures are trained on at 1.
        """
        sized = replace(inputs, size=inputs.size or self.default_size)
        with autocast(self.device, self.dtype):
            condition = self.conditioner(sized.to(self.device), augmentation, cache)
        if any(map(source_of, inputs.prompts)):
            sources = [self._source_latents(source_picture(prompt)) for prompt in inputs.prompts]
            condition["source"] = torch.cat(sources).to(self.device)
        if self.family.guidance.kind == "embedded":
            return condition | {"guidance": torch.full((len(inputs),), guidance_scale, device=self.device)}
        return condition
