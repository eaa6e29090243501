"""The `model`, `unet` and `scheduler` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, Tag, field_validator, model_validator

from diffusion_rl.config.base import (
    REQUIRED,
    InputFile,
    Location,
    Movable,
    Name,
    Off,
    Positive,
    Section,
    Share,
    Width,
    by_type,
    is_safetensors,
    key,
    located,
)

USUAL_LORA_TARGETS = ("to_q", "to_k", "to_v", "to_out.0")

Widths = Annotated[list[Annotated[int, Field(gt=0, multiple_of=8)]], Field(min_length=1)]
Beta = Annotated[float, Field(gt=0, lt=1)]


class FrozenLora(Section):
    """Somebody's LoRA, which is merged into the checkpoint and does not train."""

    path: InputFile = key(REQUIRED, "Its file or folder, in diffusers', peft's or kohya's layout.")
    scale: float = key(1.0, "Its strength.")


class ModelConfig(Section):
    """The checkpoint to start from."""

    pretrained: Movable | None = key(
        None, "Hub id, diffusers folder, export folder or single `.safetensors` file. The family is read from it."
    )
    config: Movable | None = key(
        None,
        "For a single file: the hub id or diffusers folder with its configs, its tokenizers and any parts that it "
        "lacks. Default: diffusers' guess, from the hub.",
    )
    revision: Name | None = key(None, "Branch, tag or commit of a hub checkpoint.")
    variant: Annotated[str, Field(pattern=r"^[\w-]+$")] | None = key(
        None, "Which weight files to read, such as `fp16`. Default: the plain ones, or else `fp16` or `bf16`."
    )
    vae: Movable | None = key(None, "Hub id, folder or `.safetensors` file of a VAE to use in the checkpoint's place.")
    loras: list[FrozenLora] = key([], "LoRAs to apply, frozen, under what is trained.")
    embeddings: list[Annotated[Name, located(must_exist=True)]] = key(
        [], "Textual-inversion files whose placeholders prompts may use."
    )
    quantize: Literal["fp8", "int8", "nf4"] | None = key(
        None, "Store the denoiser's frozen matrices in 8 or 4 bits. `nf4` needs bitsandbytes."
    )
    offload_text_encoder: bool = key(
        True, "Keep T5 or Qwen in CPU memory, and lend it the GPU only while it encodes new prompts.", resumable=True
    )
    tile_vae: bool = key(False, "Encode and decode large images in overlapping tiles, which changes them slightly.")
    few_steps: Annotated[int, Field(gt=0, le=16)] | Off | None = key(
        None,
        "The steps that a distilled model, such as Lightning, was made for; `false` for an ordinary model. "
        "Default: what the checkpoint and the names of its files say.",
    )
    ends_clean: bool = key(
        True,
        "Leave no noise after the last step, where the checkpoint's own sampler leaves none, as with SDXL. With "
        "`false`, its scheduler's `set_alpha_to_one` decides, as in stock DDIM.",
    )
    t5: bool = key(True, "Use Stable Diffusion 3's T5 encoder, if the checkpoint has it.")
    t5_tokens: Width = key(256, "Length of Stable Diffusion 3's T5 sequence: `max_sequence_length` in diffusers.")

    @field_validator("loras", mode="before")
    @classmethod
    def _path_alone(cls, loras: Any) -> Any:
        if not isinstance(loras, list):
            return loras
        return [{"path": lora} if isinstance(lora, str) else lora for lora in loras]

    @property
    def is_single_file(self) -> bool:
        return is_safetensors(self.pretrained or "")

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        if self.config and not self.is_single_file:
            raise ValueError("config applies only where pretrained is a single .safetensors file")
        if self.revision and self.is_single_file:
            raise ValueError("revision does not apply to a single file")
        return self


class LoraConfig(Section):
    """Low-rank adapters. A LoRA that is loaded keeps its own shape wherever these keys are left out."""

    rank: Width = key(4, "Rank of each adapter.")
    alpha: Positive | None = key(None, "The adapters are scaled by alpha / rank. Default: the rank.")
    targets: Annotated[list[Name], Field(min_length=1)] | Literal["all"] = key(
        list(USUAL_LORA_TARGETS),
        "Endings of the names of the layers to adapt, or `all` for every linear layer and convolution. FLUX, Z-Image "
        "and Qwen-Image default to attention and MLPs.",
    )
    kohya_export: bool | None = key(
        None,
        "Also export in the layout that ComfyUI and AUTOMATIC1111 read. Default: yes, for Stable Diffusion 1.x to XL.",
        resumable=True,
    )


class Blocks(Section):
    """The shape of one UNet."""

    widths: Widths = key(REQUIRED, "Channels at each resolution, finest first; multiples of 8.")
    layers_per_block: Width = key(1, "Residual layers at each resolution.")
    attention: list[bool] | None = key(None, "Which resolutions have attention. Default: the middle block alone.")
    heads: Width = key(4, "Attention heads.")
    condition_dim: Width | None = key(None, "Width that the conditioning is projected to for cross-attention.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.attention is not None and len(self.attention) != len(self.widths):
            raise ValueError("attention needs one entry for each of the widths")
        if any(width % self.heads for width in self.widths):
            raise ValueError(f"widths {self.widths} must be multiples of heads ({self.heads})")
        return self

    def check_size(self, size: int) -> None:
        if size % (factor := 2 ** (len(self.widths) - 1)):
            raise ValueError(f"image size {size} must be a multiple of {factor} for {len(self.widths)} widths")


class TextEncoderConfig(Section):
    """The CLIP text model of a UNet that is trained from scratch."""

    pretrained: Location | None = key(None, "Hub id or folder of a CLIP model. Default: a new, small one.")
    width: Width = key(64, "Width of a new model.", multiple_of=4)
    layers: Width = key(2, "Layers of a new model.")
    max_tokens: Width = key(77, "Tokens that a new model reads.", ge=4)

    @model_validator(mode="after")
    def _new_or_pretrained(self) -> Self:
        if self.pretrained and (unused := self.changed("width", "layers", "max_tokens")):
            raise ValueError(f"{unused[0]} does not apply to a pretrained text encoder")
        return self


class UNetArchitecture(Blocks):
    """A pixel UNet to train from scratch."""

    type: Literal["unet"] = key("unet", "One UNet, unconditional or text-conditioned.")
    image_size: Width = key(REQUIRED, "Side of the images, in pixels.")
    channels: Literal[1, 3] = key(3, "1 for grey, 3 for colour.")
    text_encoder: TextEncoderConfig | None = key(None, "Condition on text. Default: unconditional.")

    @model_validator(mode="after")
    def _fits(self) -> Self:
        self.check_size(self.image_size)
        if self.condition_dim and not self.text_encoder:
            raise ValueError("condition_dim needs a text_encoder")
        return self


class CascadeArchitecture(Section):
    """An image-embedding decoder to train from scratch."""

    type: Literal["cascade"] = key(REQUIRED, "A UNet that sees an image embedding, then upsampling UNets.")
    unets: list[Blocks] = key(REQUIRED, "The UNets, smallest images first.", min_length=1)
    image_size: Width | None = key(None, "Side of the images, for a single UNet.")
    image_sizes: list[Width] | None = key(None, "Side of each UNet's images, rising.")
    channels: Literal[1, 3] = key(3, "1 for grey, 3 for colour.")
    embedding_dim: Width = key(REQUIRED, "Length of an image embedding.")
    image_encoder: Location | None = key(None, "Vision model that embeds images which come with no embedding.")
    learned_variance: bool = key(True, "Learn each step's variance with the hybrid loss.")
    blur_probability: Share = key(0.5, "How often an upsampler's input is blurred in training.")

    @property
    def sizes(self) -> list[int]:
        return self.image_sizes or [self.image_size or 0]

    @model_validator(mode="after")
    def _fits(self) -> Self:
        self.exactly_one("image_size", "image_sizes")
        if len(self.sizes) != len(self.unets) or self.sizes != sorted(set(self.sizes)):
            raise ValueError(f"image_sizes needs one rising size for each of the {len(self.unets)} unets")
        for blocks, size in zip(self.unets, self.sizes, strict=True):
            blocks.check_size(size)
        if any(blocks.condition_dim for blocks in self.unets[1:]):
            raise ValueError("condition_dim applies to the first of the unets alone")
        return self


Architecture = Annotated[
    Annotated[UNetArchitecture, Tag("unet")] | Annotated[CascadeArchitecture, Tag("cascade")], by_type("unet")
]


class UNetConfig(Section):
    """The denoising network (a UNet or a transformer) and how it is trained."""

    lora: LoraConfig | None = key(None, "Train adapters. Default: train all the weights.")
    architecture: Architecture | None = key(None, "Build a new network instead of loading `model.pretrained`.")
    train_mask: list[bool] | None = key(None, "Which UNets of a cascade train. Default: all.")
    gradient_checkpointing: bool = key(
        False, "Recompute activations in the backward pass, to save memory.", resumable=True
    )

    @model_validator(mode="after")
    def _something_trains(self) -> Self:
        if self.train_mask is not None and not any(self.train_mask):
            raise ValueError("train_mask leaves nothing to train")
        return self


class SchedulerConfig(Section):
    """The noise schedule. A key that is left out takes the checkpoint's value."""

    prediction_type: Literal["epsilon", "v_prediction", "sample", "flow"] | None = key(
        None, "What the network predicts: the noise, v, the clean sample, or a rectified flow's velocity."
    )
    num_train_timesteps: Annotated[int, Field(ge=2, le=100_000)] | None = key(None, "Noise levels in training.")
    beta_schedule: Literal["linear", "scaled_linear", "quadratic", "cosine", "jsd", "sigmoid"] | None = key(
        None, "How noise grows; `quadratic` is `scaled_linear`. A new model's default is `cosine`."
    )
    beta_start: Beta | None = key(None, "First beta of a linear, quadratic or sigmoid schedule.")
    beta_end: Beta | None = key(None, "Last beta of a linear, quadratic or sigmoid schedule.")
    timestep_spacing: Literal["leading", "trailing", "linspace"] | None = key(
        None, "Which timesteps sampling visits. Default with `zero_terminal_snr`: `trailing`."
    )
    zero_terminal_snr: bool | None = key(None, "Rescale the schedule so that its last level is pure noise.")
    clip_sample: bool | None = key(None, "Clip predicted images to [-1, 1]. Never on by default for latent models.")
    shift: Positive | None = key(None, "A flow schedule's shift towards high noise.")

    @model_validator(mode="after")
    def _learnable(self) -> Self:
        if self.zero_terminal_snr and self.prediction_type == "epsilon":
            raise ValueError("zero_terminal_snr needs prediction_type v_prediction or sample, not epsilon")
        return self
