"""`diffusion-rl report`: one run's page, or a comparison of several."""

from collections.abc import Sequence
from pathlib import Path

from diffusion_rl.errors import InputError
from diffusion_rl.evaluation.comparison import comparison_page
from diffusion_rl.evaluation.pages import is_page
from diffusion_rl.evaluation.report import report_page, write_report
from diffusion_rl.io.files import atomic
from diffusion_rl.io.run_folder import RunFolder

_COMPARISON = Path("comparison.html")


def report(runs: Sequence[Path], output: Path | None) -> Path:
    """Write the page and return its path. It may replace an earlier page, and no other file."""
    folders = [RunFolder(run) for run in runs]
    if len(folders) == 1 and output is None:
        return write_report(folders[0])

    output = output or _COMPARISON
    page = comparison_page(folders) if len(folders) > 1 else report_page(folders[0])
    try:
        if output.exists() and not is_page(output):
            raise InputError(f"{output} is not a report, so it is not replaced; choose another --output")
        with atomic(output, durable=False) as partial:
            partial.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"--output {output}: cannot write this file: {error.strerror}") from None
    return output
