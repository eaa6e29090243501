"""The small form of `make gpu-check`."""

from pathlib import Path

import pytest

from benchmarks import gpu_check

pytestmark = pytest.mark.long


def table(*arguments):
    code = gpu_check.main(["--small", *arguments])
    return code, Path("runs/gpu-check.md").read_text()


def test_it_measures_clipping_in_each_precision():
    code, text = table()
    half, full, supervised = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()[-3:])
    assert code == 0
    assert [half[2], full[2], supervised[0]] == ["bfloat16", "float32", "`sft_lora`"]
    assert float(full[-1]) == 0
    assert float(supervised[3]) > 0


def test_it_runs_the_critic():
    code, text = table("critic_sd15")
    assert code == 0
    assert float(text.splitlines()[-1].split("|")[4]) > 0


def test_a_failure_is_a_row_and_an_exit_code():
    code, text = table("no_such_starter")
    assert code == 1
    assert "| `no_such_starter` | no | auto | InputError" in text


def test_it_stops_at_its_deadline(monkeypatch):
    monkeypatch.setattr(gpu_check, "measure", lambda *_: gpu_check.signal.pause())
    code, text = table("sft_lora", "--minutes", "0.002")
    assert code == 1
    assert "Not reached in time (see --minutes): sft_lora" in text
