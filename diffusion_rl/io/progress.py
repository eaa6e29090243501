"""Lines that show how far a long piece of work has come."""

import time

from diffusion_rl import redaction

log = redaction.logger(__name__)

SECONDS_BETWEEN_LINES = 10


class Counter:
    """Work that ends sooner than the first line is due prints nothing."""

    def __init__(self, label: str, total: int) -> None:
        self.label = label
        self.total = total
        self.done = 0
        self.last_line_time = time.monotonic()

    def add(self, count: int) -> None:
        self.done += count
        if time.monotonic() - self.last_line_time >= SECONDS_BETWEEN_LINES:
            self.last_line_time = time.monotonic()
            log.info("%s: %d of %d", self.label, self.done, self.total)
