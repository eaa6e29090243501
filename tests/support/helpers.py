import io
import json
import multiprocessing
import re
import tarfile
import threading
import zlib
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import diffusion_rl
from diffusion_rl.config.loading import validate
from diffusion_rl.config.stage import merge
from diffusion_rl.functional.randomness import generators_for, normal
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.loading import load_model
from diffusion_rl.models.sampler import generate
from diffusion_rl.models.weights.delta import apply_delta
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.runs.results import latest_checkpoint, open_result
from diffusion_rl.training import build as building
from diffusion_rl.training.environment import launched

ROOT = Path(__file__).parents[2]
ANY_STEP = {"export_best": False}
"""A random model's reward may fall, after which a run exports only if it is told to."""


def parse(raw):
    return validate(diffusion_rl.Config, raw, "config")


def train(raw, *, resume=False, overwrite=False, **sections):
    """Run a config with sections merged over it, and return its folder."""
    return diffusion_rl.train(parse(merge(raw, sections)), resume=resume, overwrite=overwrite).parent


def build(raw):
    """The trainer, ready to run, and what it trains."""
    stage = parse(raw).resolved_stages()[0]
    with launched() as parallel:
        prepared = building.prepare_trainer(stage, partial(building.configured_delta, stage), parallel, is_new_run=True)
    prepared.trainer.begin()
    return prepared


def first_batch(trainer, step=0):
    return next(iter(next(trainer.updates(step)).batches))


def weights(run, kind="weights"):
    checkpoint = latest_checkpoint(Path(run))
    return checkpoint.start() if kind == "start" else load_file(checkpoint.path / f"{kind}.safetensors")


def column(run, name):
    return [row[name] for row in RunFolder(run).read_metrics() if name in row]


def assert_same(first, second, tolerance=0):
    assert first
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)


def assert_same_run(first, second):
    """The same weights, average, optimiser and log, bit for bit."""
    one, other = (latest_checkpoint(Path(run)) for run in (first, second))
    assert one.index["files"] == other.index["files"]
    logs = [[row | {"seconds": 0} for row in RunFolder(run).read_metrics() if "loss" in row] for run in (first, second)]
    assert logs[0] == logs[1]


def distance(first, second):
    return max(float((first[name] - second[name]).abs().max()) for name in first)


def open_model(source):
    config, start, _ = open_result(Path(source))
    apply_delta(model := load_model(config), start(model))
    return model, config.sample


def our_image(model, settings, prompt="a cat"):
    """A deterministic image [1, 3, H, W], from the noise that `stock_image` uses."""
    return generate(model, settings.model_copy(update={"eta": 0.0}), Inputs([prompt]), generators_for([0], "test"))


def stock_pipeline(folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    if "Flow" not in type(pipeline.scheduler).__name__:
        unclipped = {"clip_sample": False} if hasattr(pipeline, "vae") else {}
        pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config, **unclipped)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def load_export(base, export):
    """What a user of stock diffusers does with an export."""
    whole = (export / "model_index.json").exists()
    pipeline = stock_pipeline(export if whole else base)
    if hasattr(pipeline, "vae") and (export / "pytorch_lora_weights.safetensors").exists():
        pipeline.load_lora_weights(export, weight_name="pytorch_lora_weights.safetensors")
    for path in export.glob("learned_embeds*"):
        if "clip_g" in (vectors := load_file(path)):
            pipeline.load_textual_inversion(vectors["clip_l"], "<x>", pipeline.tokenizer, pipeline.text_encoder)
            pipeline.load_textual_inversion(vectors["clip_g"], "<x>", pipeline.tokenizer_2, pipeline.text_encoder_2)
        else:
            pipeline.load_textual_inversion(str(path))
    return pipeline


def assert_same_image(first, second):
    torch.testing.assert_close(first, second, atol=5e-4, rtol=0)


def stock_image(pipeline, prompt="a cat", steps=4, **options):
    if not hasattr(pipeline, "vae"):
        ddim = diffusers.DDIMPipeline(pipeline.unet, pipeline.scheduler)
        images = ddim(
            1, generators_for([0], "test")[0], 0.0, steps, use_clipped_model_output=True, output_type="np"
        ).images
        return torch.from_numpy(images).permute(0, 3, 1, 2)
    shape = (4, options.get("height", 16) // 2, options.get("width", 16) // 2)
    options.setdefault("latents", normal(generators_for([0], "test"), shape))
    return pipeline(prompt, num_inference_steps=steps, guidance_scale=5.0, output_type="pt", **options).images


def picture(seed, size=(16, 16)):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)


def saved(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def write_pictures(folder, count, first=0, size=(16, 16)):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    for index in range(first, first + count):
        picture(index, size).save(folder / f"{index:03}.png")
        (folder / f"{index:03}.txt").write_text(f"cat {index}")
    return folder


def write_pairs(folder, count):
    """Pairs in which the brighter picture is chosen."""
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    with (folder / "metadata.jsonl").open("w") as table:
        for index in range(count):
            names = {"chosen": f"{index}-chosen.png", "rejected": f"{index}-rejected.png"}
            picture(index).point(lambda x: 128 + x // 2).save(folder / names["chosen"])
            picture(index + count).point(lambda x: x // 2).save(folder / names["rejected"])
            print(json.dumps({"prompt": f"cat {index}", **names}), file=table)
    return folder


def write_edits(folder, count, size=(16, 16)):
    """A folder whose table serves as edits, as pairs and as prompts. All rows have the same words."""
    write_pairs(folder := Path(folder), count)
    rows = [json.loads(line) for line in (folder / "metadata.jsonl").read_text().splitlines()]
    for index, row in enumerate(rows):
        row |= {"file_name": row["chosen"], "prompt": "brighter", "source": f"{index}-source.png"}
        picture(index, size).save(folder / row["source"])
        picture(index, size).point(lambda x: 128 + x // 2).save(folder / row["chosen"])
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def with_sources(raw):
    """The config, with data of its kind that has source pictures."""
    folder = write_edits("edits", 4)
    if raw["data"]["type"] == "prompts":
        return raw | {"data": {"type": "prompts", "source": str(folder / "metadata.jsonl")}}
    return merge(raw, {"data": {"path": str(folder)}})


def write_tar(path, members):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))


def write_shards(sizes, folder="shards"):
    """Shards as img2dataset writes them, in which each sample's caption is its key. Returns the `data` section."""
    for shard, size in enumerate(sizes):
        members = {}
        for row in range(size):
            key = f"{shard:05}{row:04}"
            members |= {f"{key}.png": saved(picture(int(key))), f"{key}.json": b"{}", f"{key}.txt": key.encode()}
        write_tar(f"{folder}/{shard:05}.tar", members)
    return {"type": "webdataset", "urls": f"{folder}/{{00000..{len(sizes) - 1:05}}}.tar"}


def write_config(raw, path="config.json"):
    Path(path).write_text(json.dumps(raw))
    return path


def forked(function):
    """Run `function` in a copy of this process, which it may kill, and return the exit code."""
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode


@contextmanager
def serve(answer):
    """A loopback server. `answer(request, body)` gives the status and the reply."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, reply = answer(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *arguments: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def write_run(path, rows, exported_step=None, notes=None, **config):
    """A run folder with hand-written metrics, as far as reports read it."""
    folder = RunFolder(path)
    folder.write_config({"seed": 0, "output_dir": str(path), **config})
    folder.write_notes(notes or {})
    folder.metrics.write_text("".join(json.dumps({"seconds": row["step"], **row}) + "\n" for row in rows))
    if exported_step is not None:
        folder.export.mkdir()
        (folder.export / "diffusion_rl.json").write_text(json.dumps({"step": exported_step}))
    return folder


def measured(kind, step, gain, drift, variety=0.9):
    """A row of metrics of the evaluation (`eval`) or the watch (`watch`), for a reward that started at 1."""
    scores = {"reward": 1 + gain, "reward_gain": gain, "reward_gain_stderr": 0.025, "drift": drift}
    scores["variety"] = variety
    return {"step": step} | {f"{kind}/{name}": value for name, value in scores.items()}


def pairs(rows, columns):
    """Every pair of a row and a column. `make test` takes about one in four, by their names; CI takes another."""
    marks = {0: [], 1: [pytest.mark.long]}
    return [
        pytest.param(row, column, marks=marks.get(zlib.crc32(f"{row} {column}".encode()) % 4, [pytest.mark.slow]))
        for row in rows
        for column in columns
    ]


def tree(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def draws(count, seed=0, dtype=torch.float32):
    return torch.randn(count, 2, 3, 4, 4, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def card_pipeline(export, base=""):
    """The pipeline that the export's model card builds."""
    code = (export / "README.md").read_text().split("```python\n")[1].split("\nimage = ")[0]
    code = re.sub(r"'<local>/\w+'", repr(base), code)
    exec(code.replace('export = "."', f"export = {str(export)!r}"), names := {})
    return names["pipeline"]


def exported_step(run):
    return json.loads(Path(run, "export/diffusion_rl.json").read_text())["step"]


def steerable(make, prediction="flow", **sections):
    """A critic's config for 4 px pictures, whose brightness even a random network can be steered in."""
    gentle = {} if prediction == "flow" else {"num_train_timesteps": 30, "beta_end": 0.1, "clip_sample": False}
    raw = make("critic", "pixel", scheduler={"prediction_type": prediction, **gentle}, unet={"lora": None})
    own = {
        "trainer": {"first_scores": 32, "samples_per_epoch": 16},
        "train": {"max_steps": 8, "lr": 1e-3, "batch_size": 8},
        "sample": {"size": 4, "batch_size": 32},
        "watch": {"seeds": 32},
    }
    return merge(merge(raw, own), sections)
