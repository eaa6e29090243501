"""Z-Image: a transformer that takes lists of unequal texts, and whose time runs from the noise to the image."""

import torch
from diffusers import ZImageTransformer2DModel
from torch import Tensor, nn

from diffusion_rl.config.sections import Sections
from diffusion_rl.models.codecs import Vae
from diffusion_rl.models.conditioners import LanguageConditioner
from diffusion_rl.models.families.patches import TIMESTEPS, PatchTransformer
from diffusion_rl.models.inputs import Condition
from diffusion_rl.models.model import DiffusionModel, Family, Guidance, usual_arguments
from diffusion_rl.models.schedulers import sized_scheduler
from diffusion_rl.models.source import Source
from diffusion_rl.models.text import Qwen3Encoder, without_padding

# The stock pipeline guides by positive + g (positive - negative), so its g is our scale less 1.
FAMILY = Family.large_flow(
    "ZImagePipeline",
    Guidance(
        "classifier-free", 6.0, lambda scale, negative_prompt: usual_arguments(max(scale - 1, 0.0), negative_prompt)
    ),
    ("to_q", "to_k", "to_v", "to_out.0", "w1", "w2", "w3"),
)


class ZImageTransformer(PatchTransformer):
    def __call__(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        lengths = condition["lengths"].tolist()
        texts = [text[:length] for text, length in zip(condition["text"], lengths, strict=True)]
        videos = list(x[:, :, None])  # of one frame each
        outputs = self.network(videos, 1 - t / TIMESTEPS, texts, return_dict=False)[0]
        return -torch.stack(outputs)[:, :, 0]

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.network.layers)

    def picture_tokens(self, tokens: Tensor, count: int) -> Tensor:
        return tokens[:, :count]


class ZImageEncoder(Qwen3Encoder):
    def encode(self, prompts: list[str]) -> list[Tensor]:
        tokens = self.chat_tokens(prompts, thinking=True)
        return without_padding(self.hidden_states(tokens)[-2], tokens.attention_mask)


def load(source: Source, config: Sections) -> DiffusionModel:
    scheduler = sized_scheduler(source.scheduler(), config.scheduler)
    transformer = source.denoiser(ZImageTransformer2DModel, "transformer")
    vae = Vae.load(source, transformer.config.in_channels)
    conditioner = LanguageConditioner(ZImageEncoder.load(source))
    return DiffusionModel(FAMILY, ZImageTransformer(transformer), vae, conditioner, scheduler)
