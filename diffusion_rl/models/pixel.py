"""UNets on pixels: unconditional, such as `google/ddpm-cifar10-32`, or conditioned on text."""

from diffusers import UNet2DConditionModel, UNet2DModel
from torch import Tensor

from diffusion_rl.config.model import UNetArchitecture
from diffusion_rl.config.stage import Sections
from diffusion_rl.errors import InputError
from diffusion_rl.models.base import DiffusionModel
from diffusion_rl.models.inputs import Condition
from diffusion_rl.models.schedulers import NEW_MODEL, resolve_scheduler
from diffusion_rl.models.source import Source
from diffusion_rl.models.text import TextEncoder
from diffusion_rl.models.unets import build_unet


class PixelModel(DiffusionModel):
    stock_loads_lora = False

    @classmethod
    def load(cls, source: Source, config: Sections) -> DiffusionModel:
        scheduler = resolve_scheduler(source.scheduler(), config.scheduler)
        unet = source.network(UNet2DModel, source.find("unet/config.json", "config.json")[0].rpartition("/")[0])
        if unet.config.in_channels not in (1, 3) or not isinstance(unet.config.sample_size, int):
            raise InputError(f"{source.name} does not draw square grey or colour images")
        return cls(unet, scheduler)

    def denoise(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        return self.denoiser(x, t).sample

    def size_multiple(self) -> int:
        return 2 ** (len(self.denoiser.config.block_out_channels) - 1)

    def pipeline_name(self) -> str:
        if self.schedule.prediction_type == "flow":
            return super().pipeline_name()
        return "DDIMPipeline" if self.scheduler["_class_name"] == "DDIMScheduler" else "DDPMPipeline"


class TextPixelModel(DiffusionModel):
    @classmethod
    def load(cls, source: Source, config: Sections) -> DiffusionModel:
        scheduler = resolve_scheduler(source.scheduler(), config.scheduler)
        return cls(source.network(UNet2DConditionModel, "unet"), scheduler, {"text_encoder": TextEncoder.load(source)})

    def denoise(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        return self.denoiser(x, t, condition["text"]).sample


def build_pixel_model(architecture: UNetArchitecture, config: Sections) -> DiffusionModel:
    scheduler = resolve_scheduler(NEW_MODEL, config.scheduler)
    shape = (architecture, architecture.image_size, (architecture.channels, architecture.channels))
    if architecture.text_encoder is None:
        return PixelModel(build_unet(*shape), scheduler)
    text = TextEncoder.build(architecture.text_encoder)
    return TextPixelModel(build_unet(*shape, text.network.config.hidden_size), scheduler, {"text_encoder": text})
