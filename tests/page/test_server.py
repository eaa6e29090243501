"""The page's server and board, with no model behind them."""

import errno
import mimetypes
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import requests

from diffusion_rl import InputError, limits
from diffusion_rl.config.rewards import RatingsConfig
from diffusion_rl.critic.standing import round_strength
from diffusion_rl.critic.store import Index, Rating, Round, Store
from diffusion_rl.page.advice import advice
from diffusion_rl.page.board import Board, Draft
from diffusion_rl.page.server import Server
from tests.support.helpers import picture, saved


def likes():
    return [[rating.liked for rating in sent.ratings] for sent in Store(Path("run/ratings")).rounds]


def opened():
    board = Board("")
    board.open(Path("run"), ["a cat"], None, reads_text=True)
    return board


@pytest.fixture
def serve():
    """Serves a board with one open round of two pictures."""
    servers = []

    def served(**settings):
        board = opened()
        board.start_round(draft := Draft(number=0, prompts=["a", "b"], strength=0))
        for row in range(2):
            board.add_picture(draft, row, saved(picture(row)))
        servers.append(server := Server(board, RatingsConfig(type="ratings", **settings)))
        root = f"http://127.0.0.1:{server.port}"
        own = f"{root}/{server.token}/"

        def act(name, headers=None, **values):
            return session.post(f"{own}actions/{name}", json=values, headers=headers).status_code

        return SimpleNamespace(server=server, root=root, own=own, act=act, get=session.get, post=session.post)

    with requests.Session() as session:
        session.trust_env = False
        yield served
    for server in servers:
        server.close()


def test_requests_without_the_token_from_elsewhere_or_for_other_files_are_refused(serve):
    page = serve()
    assert page.server._listener.getsockname()[0] == "127.0.0.1"
    assert page.get(page.own + "pictures/open/0/1.png").content == saved(picture(1))
    for path in ("/", "/state", "/wrong/state", "/page.js", "/%E2%82%AC/"):
        assert page.get(page.root + path).status_code == 403
    for host in ("example.org", "192.168.0.2:80"):
        assert page.get(page.own, headers={"Host": host}).status_code == 400
    assert page.act("finish", {"Origin": "http://example.org"}) == 403
    for path in ("%2e%2e/server.py", "pictures/open/0/2.png", "loras/1", f"pictures/open/{'9' * 5000}/0.png"):
        assert page.get(page.own + path).status_code == 404
    assert page.post(page.own + "actions/send", data=b" " * 200_000).status_code == 413
    assert [page.act(name) for name in ("open", "end", "send", "make_lora")] == [404, 404, 400, 409]
    assert [page.act("heart", number=0, row=row, liked=True) for row in ("0", 2, -1)] == [400, 409, 409]
    assert page.post(page.own + "actions/turn_dial", data='{"strength": NaN}').status_code == 400
    assert likes() == []


def test_the_script_has_its_type_whatever_the_system_says(serve, monkeypatch):
    mimetypes.init()
    monkeypatch.setitem(mimetypes.types_map, ".js", "text/plain")
    page = serve()
    assert page.get(page.own + "page.js").headers["content-type"].startswith("text/javascript")


def test_a_proxy_may_keep_or_strip_its_path_and_its_host(serve):
    page = serve(public_url="https://Hub.example.org:443/user/me/")
    assert page.server.address == f"https://Hub.example.org:443/user/me/{page.server.token}/"
    for address in (page.own, f"{page.root}/user/me/{page.server.token}/"):
        assert page.get(address + "state", headers={"Host": "hub.example.org"}).ok
    assert page.get(page.own[:-1]).url == page.own
    assert page.act("finish", {"Origin": "https://hub.example.org"}) == 200
    assert page.act("finish", {"Origin": "https://other.example.org"}) == 403
    assert page.get(page.own, headers={"Host": "other.example.org"}).status_code == 400


def test_on_every_address_it_answers_to_numbers_but_to_no_unknown_name(serve):
    page = serve()
    page.server.host = "0.0.0.0"
    assert page.act("finish", {"Host": "192.168.0.2:80", "Origin": "http://192.168.0.2:80"}) == 200
    assert page.act("finish", {"Host": "example.org", "Origin": "http://example.org"}) == 400
    with pytest.raises(InputError, match=f"cannot listen on 127.0.0.1, port {page.server.port}"):
        serve(port=page.server.port)


def test_in_colab_it_is_shown_in_a_frame_of_colabs_proxy(serve, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.colab", colab := Mock())
    page = serve()
    page.server.show_address()
    assert colab.output.serve_kernel_port_as_iframe.call_args.kwargs["path"] == f"/{page.server.token}/"
    assert "frame-ancestors *" in page.get(page.own).headers["content-security-policy"]
    proxied = {"Host": "runtime.internal:8007", "Origin": "https://1-x.prod.colab.dev"}
    assert page.act("finish", proxied | {"Sec-Fetch-Site": "same-origin"}) == 200
    assert page.act("finish", proxied | {"Sec-Fetch-Site": "cross-site"}) == 403


def test_a_round_is_saved_once_and_a_mind_may_be_changed(serve):
    page = serve()
    page.act("heart", number=0, row=1, liked=True)
    assert page.act("send", number=0, skip=True) == 409
    assert [page.act("send", number=number) for number in (0, 0, 1)] == [200, 200, 409]
    assert likes() == [[False, True]]
    assert [page.act("change", number=0, row=0, liked=liked) for liked in (True, None)] == [200, 409]
    assert likes() == [[True, True]]


def test_ratings_that_have_not_been_read_are_not_called_useless(serve):
    page = serve()
    page.act("heart", number=0, row=1, liked=True)
    page.act("send", number=0)
    for board in (page.server.board, opened()):
        assert board.view()["advice"].startswith("One round is too few")
        board.learned_from = board.store.rounds
        assert board.view()["advice"].startswith("There is nothing to learn from")


def test_with_a_full_disk_nothing_is_confirmed_and_nothing_is_lost(serve, monkeypatch):
    page = serve()
    with monkeypatch.context() as full:
        full.setattr(Path, "write_text", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
        assert page.act("heart", number=0, row=1, liked=True) == 200
        assert "No space left" in page.get(page.own + "state").json()["problem"]
        assert page.act("send", number=0) == 507
    assert page.act("send", number=0) == 200
    assert page.get(page.own + "state").json()["problem"] == ""
    assert likes() == [[False, True]]


def test_a_crash_at_any_point_of_a_send_leaves_the_hearts_or_the_round(serve):
    page = serve()
    page.act("add_prompt", text="a dog")  # which drops a round that has no hearts
    page = serve()
    page.act("heart", number=0, row=1, liked=True)
    page.act("remove_prompt", text="a cat")
    Path("run/ratings/.partial-1-round-0000").mkdir()
    unsent = Path("run/ratings/page.json").read_bytes()
    board = opened()
    assert (board.unsent.draft.hearts, board.prompts, len(board.drawn)) == ({1}, ["a dog"], 2)
    assert not list(Path("run/ratings").glob(".partial*"))
    page.act("send", number=0)
    Path("run/ratings/page.json").write_bytes(unsent)
    assert opened().unsent.draft is None
    assert likes() == [[False, True]]


def test_examples_are_kept_once_and_bad_ones_are_refused_by_name(serve, monkeypatch):
    page = serve()

    def bring(content, liked="true"):
        return page.post(page.own + "examples", params={"name": "<b>.jpg", "liked": liked}, data=content)

    assert bring(saved(picture(0), "JPEG")).ok
    assert bring(saved(picture(0), "JPEG"), "false").ok
    assert bring(b"words").text == "<b>.jpg: not an image"
    monkeypatch.setattr(limits, "EXAMPLE_BYTES", 10)
    assert bring(saved(picture(1))).text.startswith("<b>.jpg: larger than the limit")
    assert likes() == [[False]]


@pytest.mark.parametrize(
    ("liked", "has_taste", "words"),
    [
        ([], False, "Click the pictures"),
        ([0, 0, 0], False, "Click what comes nearest"),
        ([16], False, "nothing to learn from yet"),
        ([1, 2], True, "too early"),
        ([1, 4, 8, 9], True, "is rising: 6% at first and 53% lately"),
        ([2, 3, 4, 6], True, "seems to be rising"),
        ([1, 2, 1, 0, 2], True, "not clearly rising"),
        ([4, 14, 15], True, "You like most"),
    ],
)
def test_the_advice_follows_the_liked_share(liked, has_taste, words):
    indices = [
        Index(ratings=[Rating(liked=row < count) for row in range(16)], strength=3 * bool(place))
        for place, count in enumerate(liked)
    ]
    assert words in advice([Round(0, Path(), index) for index in indices], not has_taste, reads_text=True)


def test_rounds_are_pushed_harder_only_while_hardly_a_picture_is_liked():
    rounds, strengths = [], [0]
    for count in (1, 5, 1, 0, 6, 14, 16):
        index = Index(ratings=[Rating(liked=row < count) for row in range(16)], strength=strengths[-1])
        rounds.append(Round(len(rounds), Path(), index))
        strengths.append(round_strength(rounds))
    assert strengths == [0, 3, 3, 6, 8, 8, 4, 3]
