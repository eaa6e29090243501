"""A T5 text encoder, whose padding the denoiser reads too."""

from torch import Tensor
from transformers import T5EncoderModel

from diffusion_rl.models.text.language import LanguageEncoder


class T5Encoder(LanguageEncoder):
    kinds = (T5EncoderModel,)

    def encode(self, prompts: list[str]) -> list[Tensor]:
        ids = self.tokenize(prompts, self.length).input_ids
        return list(self.network(ids.to(self.device)).last_hidden_state)
