"""The steering page as a person uses it, in Chromium."""

import shutil
import signal
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect

from diffusion_rl.critic.store import Store
from diffusion_rl.page.board import Board, Trial
from diffusion_rl.page.server import Server
from diffusion_rl.page.worker import open_board
from tests.support.helpers import column, parse, picture, saved, stock_pipeline, tree, write_config
from tests.support.rating import browser, make_lora, pixels_of, rate, running, send, wait_for_round

pytestmark = pytest.mark.long
expect.set_options(timeout=60_000)

HOSTILE = "<img src=x onerror=alert(1)> a cat"
SHORT = ["trainer.first_scores=4", "trainer.samples_per_epoch=4", "train.max_steps=2", "trainer.sample.steps=3"]
SHORT = [f"--set={key}" for key in (*SHORT, "sample.steps=3", "watch.seeds=4", "train.precision=fp32")]


def likes():
    return [[rating.liked for rating in sent.ratings] for sent in Store(Path("run/ratings")).rounds]


def hearts(page):
    return page.locator('#grid .picture[aria-pressed="true"]')


def opened(context, address):
    page = context.new_page()
    page.on("pageerror", lambda error: pytest.fail(str(error)))
    page.goto(address)
    return page


@pytest.mark.parametrize(
    ("family", "data", "asks"),
    [("sd", None, True), ("pixel", None, False), ("sd", {"type": "prompts", "source": "simple_animals"}, False)],
)
def test_while_the_model_loads_a_prompt_is_asked_for_only_if_it_will_be_used(make, family, data, asks):
    raw = make("critic", family, trainer={"rewards": ["ratings"], "rounds": None}) | {"data": data}
    (stage,) = parse(raw).resolved_stages()
    open_board(board := Board(""), stage)
    with closing(Server(board, stage.page)) as server, browser() as context:
        page = opened(context, server.address)
        expect(page.locator("#empty")).to_contain_text("Type above" if asks else "Loading")
        assert page.locator("#prompt").is_visible() == asks
        expect(page.locator("#prompts li:visible")).to_have_count(0)


def test_pictures_of_another_strength_are_not_shown_while_the_worker_is_busy(make):
    (stage,) = parse(make("critic", trainer={"rewards": ["ratings"], "rounds": None, "strength": 3})).resolved_stages()
    open_board(board := Board(""), stage)
    board.has_taste, board.shown = True, {key: saved(picture(key)) for key in range(2)}
    board.trial = Trial("a cat", plain=[0], steered=[1], strength=3)
    with closing(Server(board, stage.page)) as server, browser() as context:
        page = opened(context, server.address)
        expect(page.locator("#trial img")).to_have_count(2)
        page.locator("#strength").fill("9")
        expect(page.locator("#trial")).to_contain_text("At strength 9")
        assert page.locator("#trial img").count() == 1


def test_the_prompts_of_a_file_are_counted_and_drawn(make):
    Path("prompts.txt").write_text("a cat\na dog\n")
    raw = make("critic", trainer={"rewards": ["ratings"], "rounds": None})
    raw["data"] = {"type": "prompts", "source": "prompts.txt"}
    with browser() as context, running("train", write_config(raw)) as (_, address):
        page = opened(context, address)
        wait_for_round(page)
        expect(page.locator("#prompts li")).to_have_text(["2 prompts from the config's file"])
        expect(page.locator("#prompt")).to_be_hidden()
        assert set(page.locator("#grid figcaption").all_text_contents()) == {"a cat", "a dog"}


def test_a_person_types_rates_is_cut_off_makes_two_loras_and_ends(built):
    with browser() as context:
        with running("steer", built("sd"), "--output=run", *SHORT) as (process, first_address):
            page = opened(context, first_address)
            expect(page.locator("#notice")).to_contain_text("Starting")
            requested = []
            page.on("request", lambda request: requested.append(request.url))
            expect(page.locator("#empty")).to_contain_text("Type above")
            for prompt in ("a dog", HOSTILE):
                page.fill("#prompt", prompt)
                page.keyboard.press("Enter")
            page.get_by_label("Remove a dog").click()
            expect(page.locator("#prompts span")).to_have_text([HOSTILE])
            expect(page.get_by_role("button", name=f": {HOSTILE}")).to_have_count(4)

            rate(page, lambda images: torch.zeros(4))
            expect(page.locator("#advice")).to_contain_text("Click what comes nearest")
            expect(page.locator("#making")).to_contain_text("First send a round")
            rate(page, lambda images: torch.ones(4))
            expect(page.locator("#advice")).to_contain_text("nothing to learn from yet")

            pictures = wait_for_round(page)
            pictures.nth(1).click()
            pictures.nth(3).dblclick()
            pictures.nth(2).click()
            page.click("#undo")
            expect(page.locator("#skip")).to_be_disabled()
            send(page, lambda page: page.keyboard.press("Enter"))
            assert likes()[-1] == [False, True, False, False]

            wait_for_round(page)
            for key in ("ArrowRight", "ArrowRight", "E", "Space", "Escape", "ArrowRight", "Space", "U"):
                page.keyboard.press(key)
                page.wait_for_timeout(50)
            second_tab = opened(context, first_address)
            expect(second_tab.locator("#grid .picture").nth(1)).to_have_attribute("aria-pressed", "true")
            expect(hearts(second_tab)).to_have_count(1)
            unsent = pixels_of(page, page.locator("#grid img"))
            assert all(url.startswith(first_address) for url in requested)
            process.kill()
            expect(page.locator("#problem")).to_contain_text("a resumed run prints a new address")

        with running("resume", "run") as (process, address):
            page, second_tab = opened(context, address), opened(context, address)
            page.bring_to_front()
            wait_for_round(page)
            assert torch.equal(pixels_of(page, page.locator("#grid img")), unsent)
            expect(hearts(page)).to_have_count(1)
            send(page, lambda page: page.dblclick("#send"))
            wait_for_round(page)
            send(page, lambda page: page.click("#skip"))

            page.fill("#trial-prompt", "a bird")
            page.click("#try")
            expect(page.locator("#trial img")).to_have_count(8)
            plain, steered = pixels_of(page, page.locator("#trial img")).chunk(2)
            page.locator("#strength").fill("9")
            expect(page.locator("#trial")).to_contain_text("At strength 9")
            expect(page.locator("#trial img")).to_have_count(8)
            same, further = pixels_of(page, page.locator("#trial img")).chunk(2)
            assert torch.equal(plain, same)
            assert not torch.equal(steered, further)

            first = make_lora(page)
            assert first.read_bytes() == Path("run/export/kohya/lora.safetensors").read_bytes()
            assert torch.equal(pixels_of(page, page.locator("#loras img"))[:4], plain)
            assert column("run", "critic/strength")[-1] == 9
            page.click("#earlier summary")
            page.get_by_label("Round 1, picture 3").click()
            second = make_lora(page)
            assert (first.name, second.name) == ("run-1.safetensors", "run-2.safetensors")
            assert second.read_bytes() != first.read_bytes() == Path("run/loras/1/kohya/lora.safetensors").read_bytes()
            page.click("#done")
            for tab in (page, second_tab):
                expect(tab.locator("#notice")).to_contain_text("LoRA 2 is in run/loras/2")
            assert process.wait(60) == 0

    one = [False, True, False, False]
    assert likes() == [[False, False, True, False], [True] * 4, one, one, []]
    assert len({path.read_bytes() for path in Path("run/ratings").glob("round-*/*.png")}) == 16
    assert not [path for path, content in tree("run").items() if content and address.split("/")[3].encode() in content]


@contextmanager
def nginx(port, target):
    """Shows the port `target` under https://localhost:PORT/some/where/."""
    folder = Path.cwd()
    certificate = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out certificate.pem"
    subprocess.run(certificate.split(), check=True, capture_output=True)
    temporary = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    Path("nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ access_log off; {temporary} server {{"
        f"listen 127.0.0.1:{port} ssl; ssl_certificate certificate.pem; ssl_certificate_key key.pem;"
        f"location /some/where/ {{ proxy_pass http://127.0.0.1:{target}/; proxy_set_header Host $http_host; }} }} }}"
    )
    program = shutil.which("nginx") or "/usr/sbin/nginx"
    with subprocess.Popen([program, "-c", folder / "nginx.conf", "-e", folder / "nginx.log"]) as proxy:
        try:
            yield f"https://localhost:{port}/some/where"
        finally:
            proxy.kill()


def test_behind_an_https_proxy_on_a_phone_examples_steer_and_a_failure_leaves_the_page_working(built, free_ports):
    outer, inner = free_ports(2)
    picture(0).save(liked := "<b>liked.jpg")
    Path("notes.png").write_text("words")
    Path("huge.png").write_bytes(bytes(33 * 2**20))
    phone = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "ignore_https_errors": True}
    with nginx(outer, inner) as public, browser(**phone) as context:
        command = ["steer", built("pixel"), "--output=run", "--port", inner, "--public-url", public, *SHORT]
        with running(*command) as (process, address):
            assert address.startswith(public)
            page = opened(context, address)
            wait_for_round(page)
            assert page.evaluate("document.documentElement.scrollWidth") == 390
            assert page.locator("#grid .corner").first.bounding_box()["height"] >= 44
            page.locator("#grid .corner").first.tap()
            page.touchscreen.tap(5, 5)
            expect(page.locator("#enlarged")).to_be_hidden()

            page.set_input_files("#liked-files", [liked, "notes.png", "huge.png"])
            expect(page.locator("#refused li")).to_have_text(
                ["notes.png: not an image", "huge.png: It is over the limit of 32 MB."]
            )
            expect(page.locator("#example-grid .picture")).to_have_attribute("aria-pressed", "true")
            expect(page.locator("#make")).to_be_enabled()
            send(page, lambda page: page.click("#skip"))
            rate(page, lambda images: torch.arange(4) == 0)
            assert Store(Path("run/ratings")).rounds[-1].index.strength > 0

            Path("run/export").mkdir()
            Path("run/export/model_index.json").write_text("someone else's")
            page.click("#make")
            expect(page.locator("#problem")).to_contain_text("could not be made: run/export/model_index.json was not")
            shutil.rmtree("run/export")
            rate(page, lambda images: torch.arange(4) == 1)
            expect(page.locator("#problem")).to_be_hidden()
            page.click("#done")
            expect(page.locator("#leaving")).to_contain_text("You have made no LoRA yet")
            page.get_by_text("Stay").click()
            assert make_lora(page).stat().st_size

            process.send_signal(signal.SIGINT)
            expect(page.locator("#notice")).to_contain_text("it was stopped from outside")
            assert process.wait(60) == 1
    assert "diffusion-rl resume run" in Path("printed.txt").read_text()


def test_a_scripted_taste_is_learned_and_the_downloaded_file_shows_it_in_stock_diffusers(make, built):
    def redness(images):
        return (images[:, 0] - images[:, 1]).mean((1, 2))

    trainer = {"rewards": ["ratings"], "rounds": None, "first_scores": 16, "samples_per_epoch": 16, "strength": 8}
    raw = make("critic", "sd3", trainer=trainer, data={"prompts": ["a cat"]}, unet={"lora": {"targets": "all"}})
    raw["train"] |= {"max_steps": 30, "batch_size": 8, "micro_batch_size": 16}
    with browser() as context, running("train", write_config(raw)) as (_, address):
        page = opened(context, address)
        for _ in range(4):
            rate(page, lambda images: redness(images) > redness(images).quantile(0.7))
        page.evaluate(
            "seen = []; new MutationObserver(() => seen.push(making.textContent)).observe(making, {childList: true})"
        )
        file = make_lora(page)
        assert any("of 30. About" in text for text in page.evaluate("seen"))

    def drawn():
        options = {"num_inference_steps": 3, "guidance_scale": 5.0, "output_type": "pt"}
        return redness(pipeline(["a cat"] * 32, generator=torch.Generator().manual_seed(1), **options).images)

    pipeline = stock_pipeline(built("sd3"))
    before = drawn()
    pipeline.load_lora_weights(".", weight_name=file.name)
    gains = drawn() - before
    assert gains.mean() > 4 * gains.std() / 32**0.5
