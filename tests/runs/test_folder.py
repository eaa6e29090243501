"""The ledger and the rotation of checkpoints, with no training."""

from pathlib import Path

import pytest

from diffusion_rl import RunError
from diffusion_rl.runs.checkpoints import Checkpoints
from diffusion_rl.runs.ledger import Ledger


def written(ledger, name, text="ours"):
    with ledger.writing(ledger.folder / name) as partial:
        partial.write_text(text)


def test_a_ledger_replaces_and_removes_only_what_it_wrote():
    ledger = Ledger(Path("run"))
    written(ledger, "samples/a.png")
    Path("run/samples/b.png").write_text("theirs")
    written(ledger, "samples/a.png", "again")
    with pytest.raises(RunError, match="was not written by a run"):
        written(ledger, "samples/b.png")
    ledger.remove(Path("run/samples"))
    assert [path.read_text() for path in Path("run/samples").iterdir()] == ["theirs"]
    assert ledger.owned() == {ledger.path}


def test_a_write_that_fails_leaves_the_old_file():
    ledger = Ledger(Path("run"))
    written(ledger, "notes.json")
    with pytest.raises(KeyError), ledger.writing(Path("run/notes.json")) as partial:
        partial.write_text("half")
        raise KeyError
    assert sorted(path.name for path in Path("run").iterdir()) == ["notes.json", "written.json"]
    assert Path("run/notes.json").read_text() == "ours"


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"keep": 1}, [3, 6, 7]),
        ({"keep": 2}, [3, 4, 6, 7]),
        ({"keep": "all"}, [1, 2, 3, 4, 6, 7]),
        ({"keep": 1, "spare_bests": 2}, [1, 3, 6, 7]),
        ({"keep": 1, "also": 5}, [3, 5, 6, 7]),
    ],
)
def test_rotation_keeps_the_latest_regular_ones_and_their_bests(monkeypatch, options, kept):
    indices = {step: {"best_step": 1 if step < 3 else 3, "is_extra": step % 2 == 1} for step in range(1, 8)}
    removed = []
    monkeypatch.setattr(Checkpoints, "indices", lambda _: indices)
    monkeypatch.setattr(Ledger, "remove", lambda _, path: removed.append(int(path.name[5:])))
    Checkpoints(Path("run/checkpoints")).rotate(**options)
    assert sorted(indices.keys() - set(removed)) == kept
