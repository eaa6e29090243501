import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import jsonschema
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from diffusion_rl import InputError, limits, load_config
from diffusion_rl.cli import main
from diffusion_rl.config.parsing import apply_override, parse_json, read_json
from diffusion_rl.config.schema import json_schema
from diffusion_rl.config.stage import as_json
from tests.support.helpers import ROOT, parse, write_config
from tests.support.manual import DDPO, SFT

SHIPPED = sorted(path for path in (ROOT / "configs").glob("*.json") if path.stem != "schema")
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)


def test_the_schema_is_a_json_schema():
    jsonschema.Draft202012Validator.check_schema(json.loads((ROOT / "configs/schema.json").read_text()))


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_shipped_configs_load_fit_the_schema_and_survive_saving(path):
    config = load_config(path)
    schema = json.loads((ROOT / "configs/schema.json").read_text())
    jsonschema.Draft202012Validator(schema).validate(parse_json(path.read_text()))
    assert as_json(parse(as_json(config))) == as_json(config) == as_json(load_config(path.stem))


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("compressibility", ("imagenet_animals", 100, 256, 4, 16, 3e-4)),
        ("incompressibility", ("imagenet_animals", 100, 256, 4, 16, 3e-4)),
        ("aesthetic", ("simple_animals", 200, 256, 2, 32, 3e-4)),
        ("alignment", ("nouns_activities", 200, 288, 2, 32, 3e-4)),
        ("aesthetic_full", ("imagenet_animals", 50, 128, 32, 32, 5e-6)),
    ],
)
def test_the_papers_settings(name, published):
    config = load_config(f"ddpo_{name}")
    samples, train, buffer = config.trainer.samples_per_epoch, config.train, config.trainer.per_prompt_stats.buffer_size
    assert (config.data.source, train.epochs, samples, samples / train.batch_size, buffer, train.lr) == published


def test_every_key_is_described():
    for name, definition in json_schema()["$defs"].items():
        assert all(field.get("description") or "$ref" in field for field in definition["properties"].values()), name


@pytest.mark.parametrize(
    ("base", "change", "message"),
    [
        (DDPO, "train.epocs=3", 'train.epocs = 3: unknown key; did you mean "epochs"'),
        (DDPO, "train.learning_rate=0.1", 'did you mean "lr"'),
        (DDPO, "train.lr=-1", "train.lr = -1: should be greater than 0"),
        (DDPO, "train.epochs=true", "train.epochs = true"),
        (DDPO, "train.precision=bfloat16", 'did you mean "bf16"'),
        (DDPO, "trainer.type=ddpoo", 'trainer.type = "ddpoo".*did you mean "ddpo"'),
        (DDPO, "trainer.rewards.0.type=asthetic", 'trainer.rewards.0.type.*did you mean "aesthetic"'),
        (DDPO, "sample.eta=0", "sample.eta"),
        (DDPO, "trainer.group_size=1", "group_size 1"),
        (DDPO, "trainer.window.size=2", "window needs group_size"),
        (DDPO, "train.batch_size=100", "must be a multiple of train.batch_size"),
        (DDPO, "train.validate_every_steps=5", "validate_every_steps: has no effect"),
        (DDPO, "trainer.min_snr_gamma=5", "unknown key"),
        (DDPO, "model.pretrained=null", "exactly one of model.pretrained"),
        (SFT, "data=null", "needs folder"),
        (SFT, 'scheduler={"prediction_type": "epsilon", "zero_terminal_snr": true}', "not epsilon"),
        (SFT, "train.lr_schedule.cycles=2", "does not apply to the constant schedule"),
        (SFT, 'data.splits={"train": 0.5, "val": 0.2}', "add up to 0.7"),
        (SFT, 'data.preprocessing=[{"type": "RandomFlip"}]', "data.preprocessing.0.type"),
        (SFT, 'stages=[{"name": "a"}, {"name": "A"}]', "is taken"),
        (SFT, 'stages=[{"name": "../a"}]', "stages.0.name"),
        (SFT, 'stages=[{"name": "a"}, {"name": "b", "train": {"lr": "x"}}]', "stages.1.train.lr"),
    ],
)
def test_errors_name_the_file_and_the_key(base, change, message):
    with pytest.raises(InputError, match=f"^config.json: .*{message}"):
        load_config(write_config(base), [change])


def test_stages_merge_over_the_top_level():
    second = {"name": "b", "trainer": DDPO["trainer"], "data": None, "unet": {"lora": None}, "train": {"epochs": 2}}
    shared = {"trainer": {"type": "sft", "loss": "l1"}, "unet": {"lora": {}}, "train": {"lr": 0.5}}
    a, b = parse({**SFT, **shared, "stages": [{"name": "a"}, second]}).resolved_stages()
    assert (a.trainer.loss, a.unet.lora.rank, a.output_dir) == ("l1", 4, "runs/default/a")
    assert (b.trainer.type, b.data, b.unet.lora, b.train.lr, b.train.epochs) == ("ddpo", None, None, 0.5, 2)


def test_the_top_level_of_a_config_with_stages_shows_what_it_says():
    config = load_config("pipeline", ["seed=7", "train.micro_batch_size=3"])
    assert (config.seed, config.train.micro_batch_size) == (7, 3)
    assert config.model.pretrained == config.stages[0].model.pretrained is not None
    assert parse(as_json(config)).seed == 7


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(encoding):
    text = "// mine\r\n" + json.dumps(DDPO)[:-1] + ', /* , */ "output_dir": "é//,}", "seed": 1e3,}\r\n'
    Path("config.json").write_bytes(text.encode(encoding))
    assert load_config("config.json") == parse(DDPO | {"output_dir": "é//,}", "seed": 1000})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"seed": 1, "seed": 2}', "appears twice"),
        ('{"seed": NaN}', "not a finite number"),
        ("{'seed': 1}", "line 1, column 2.*straight double quotes"),
        ('{\n"é": "C:\\data"}', "line 2, column 9.*write a backslash as"),
        ("[" * 33 + "1" + "]" * 33, "nested deeper"),
        ("[]", "one JSON object"),
        ("[" * 100_000, "nested deeper"),
        (" " * (limits.CONFIG_BYTES + 1), "larger than the limit"),
    ],
    ids=range(8),
)
def test_ambiguous_or_huge_json_is_refused(text, message):
    Path("config.json").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config("config.json")


def test_whole_floats_count_in_integer_keys_and_stay_floats_in_options():
    reward = {"type": "my.module:score", "options": {"scale": 1.0, "count": 1, "list": [2.0]}}
    changes = ["train.max_steps=1e5", "train.lr=1.0", "trainer.rewards.1.quality=9e1"]
    trainer = {"type": "ddpo", "rewards": [reward, {"type": "jpeg_compressibility"}]}
    config = load_config(write_config(DDPO | {"trainer": trainer}), changes)
    assert repr((config.train.max_steps, config.train.lr, config.trainer.rewards[1].quality)) == "(100000, 1.0, 90)"
    assert repr(config.trainer.rewards[0].options) == repr(reward["options"])


def test_a_schedulers_config_may_hold_infinity():
    path = write_config({"lambda_min_clipped": -float("inf")})
    assert read_json(path, finite=False) == {"lambda_min_clipped": -float("inf")}


def test_large_configs_are_read_or_refused_briefly():
    prompts = [f"a red bag, number {index}" for index in range(10_000)]
    assert load_config(write_config(DDPO | {"data": {"type": "prompts", "prompts": prompts}})).data.prompts == prompts
    with pytest.raises(InputError, match=r"(?s)train\.key0 = 1: unknown key.*and 9,800 more problems"):
        load_config(write_config(DDPO | {"train": {f"key{index}": 1 for index in range(10_000)}}))


@given(VALUES)
def test_plain_json_parses_as_the_standard_library_does(value):
    assert parse_json(json.dumps(value, indent=1)) == value


@given(st.lists(st.text("abc_", min_size=1), min_size=1, max_size=4), VALUES)
def test_set_puts_any_value_at_its_path(names, value):
    apply_override(node := {}, f"{'.'.join(names)}={json.dumps(value)}")
    for name in names:
        node = node[name]
    assert node == value


KEYS = sorted({"stages", *(f"{a}.{b}" for a, x in as_json(parse(DDPO)).items() if isinstance(x, dict) for b in x)})


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([*KEYS, *as_json(parse(DDPO))]), VALUES.map(json.dumps) | st.text())
@example("train.epochs", "7")
def test_any_override_is_refused_clearly_or_survives_saving(key, value):
    config = None
    with suppress(InputError):
        config = load_config(write_config(DDPO), [f"{key}={value}"])
    if (key, value) == ("train.epochs", "7"):
        assert config.train.epochs == 7
    assert config is None or as_json(parse(as_json(config))) == as_json(config)


def test_validation_imports_no_torch_and_no_plugin():
    write_config(DDPO | {"trainer": {"type": "no.such:Trainer"}})
    code = "import sys; from diffusion_rl.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, "validate", "config.json"]).returncode == 0


def test_check_prints_the_plan_and_writes_nothing(capsys, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert main(["train", "--config", "ddpo_aesthetic", "--check"]) == 0
    plan = " ".join(capsys.readouterr().out.split())
    assert "samples per epoch: 256 updates per epoch: 2 batch per process: 16 of 128" in plan
    assert not list(Path().iterdir())
    assert main(["train", "--config", "ddpo_aesthetic_full", "--check"]) == 2
    assert "less than the 8 processes" in capsys.readouterr().err


def test_a_change_that_no_stage_would_take_is_refused():
    with pytest.raises(InputError, match=r"set stages\.NAME\.train\.lr"):
        load_config("pipeline_small", ["train.lr=0.1"])
    assert load_config("pipeline_small", ["train.max_steps=2"]).stages[-1].train.max_steps == 2
    with pytest.raises(InputError, match="unknown key; the keys here"):
        load_config("pipeline_small", ["stages.pretrain.trainer.drift_budget=1"])


def test_starters_are_listed_printed_and_suggested(capsys):
    assert main(["starter"]) == 0
    assert len([line for line in capsys.readouterr().out.splitlines() if line and not line.startswith("#")]) == 12
    assert main(["starter", "--all"]) == 0
    entries = [line.split() for line in capsys.readouterr().out.splitlines() if line and not line.startswith("#")]
    assert sorted(name for name, *description in entries if description) == sorted(path.stem for path in SHIPPED)
    assert main(["starter", "rl_small"]) == 0
    Path("mine.json").write_text(capsys.readouterr().out)
    assert load_config("mine.json") == load_config("rl_small")
    with pytest.raises(InputError, match='did you mean "rl_small"'):
        load_config("rl_smal")
