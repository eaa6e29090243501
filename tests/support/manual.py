"""The manual's code blocks, and the least configs that they are merged over."""

import re


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


DDPO = {"model": {"pretrained": "a/b"}, "trainer": {"type": "ddpo", "rewards": [{"type": "aesthetic"}]}}


SFT = {"model": {"pretrained": "a/b"}, "trainer": {"type": "sft"}, "data": {"type": "folder", "path": "x"}}
