"""Qwen3, which reads a prompt as a user's turn in a chat."""

from typing import Any

from transformers import Qwen3ForCausalLM, Qwen3Model

from diffusion_rl.models.text.language import LanguageEncoder


class Qwen3Encoder(LanguageEncoder):
    kinds = (Qwen3ForCausalLM, Qwen3Model)

    def chat_tokens(self, prompts: list[str], thinking: bool) -> Any:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": thinking}
        return self.tokenize(self.tokenizer.apply_chat_template(chats, **options), self.length)
