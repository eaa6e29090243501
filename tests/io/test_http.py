"""The HTTP client and remote shards, against loopback servers."""

import gzip
import os
import re
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
import urllib3.util.retry

from diffusion_rl import InputError, RunError
from diffusion_rl.data.shards import dataset
from diffusion_rl.io.http import request
from tests.support.datasets import stream, take
from tests.support.helpers import write_shards


@contextmanager
def server(answer):
    """`answer(request)` gives the status, the headers and the body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.handle_error = lambda *arguments: None
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{running.server_port}"
        finally:
            running.shutdown()


def files(request):
    path = Path(request.path[1:].partition("?")[0])
    if not path.exists():
        return 404, {}, b""
    return 200, {"Content-Length": path.stat().st_size}, path.read_bytes()


def get(url, retries=0, **headers):
    return request(url, None, 30, retries, bytes, headers)


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The seconds that the client would have slept."""
    seconds = []
    monkeypatch.setattr(urllib3.util.retry, "time", SimpleNamespace(sleep=seconds.append))
    return seconds


@pytest.fixture(autouse=True)
def _no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def test_retries_back_off_and_obey_retry_after(pauses):
    replies = [(500, {}, b""), (429, {"Retry-After": 7}, b""), (503, {"Retry-After": "soon"}, b""), (200, {}, b"done")]
    with server(lambda _: replies.pop(0)) as url:
        assert get(url, retries=3) == b"done"
    assert pauses == [7, 4]


def test_a_redirect_keeps_the_user_agent_and_drops_the_key():
    seen = []

    def answer(request):
        seen.append(request.headers)
        return (200, {}, b"done") if request.path == "/new" else (307, {"Location": "/new"}, b"")

    with server(answer) as url:
        assert get(url, Authorization="Bearer secret") == b"done"
    assert [headers["Authorization"] for headers in seen] == ["Bearer secret", None]
    assert all(re.fullmatch(r"diffusion_rl/\d.*", headers["User-Agent"]) for headers in seen)


def test_proxies_come_from_the_environment(monkeypatch):
    def forward(request):
        return 200, {}, f"{request.path} {request.headers['Proxy-Authorization']}".encode()

    with server(lambda _: (200, {}, b"direct")) as url, server(forward) as proxy:
        monkeypatch.setenv("http_proxy", proxy.replace("://", "://me:pw@"))
        assert get(f"{url}/a").decode() == f"{url}/a Basic bWU6cHc="
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert get(f"{url}/a") == b"direct"


@pytest.mark.parametrize("kind", ["ranges", "no ranges", "no length"])
def test_a_shard_that_breaks_off_gives_the_unbroken_order(kind, caplog):
    local = write_shards([12, 12])
    requests = {}

    def answer(request):
        content = Path(request.path[1:]).read_bytes()
        requests[request.path] = requests.get(request.path, 0) + 1
        end = 7000 * requests[request.path]  # each try gets a little further
        if kind == "no length":
            return 200, {}, content[:end]
        if kind == "ranges" and "Range" in request.headers:
            start = int(request.headers["Range"].removeprefix("bytes=").rstrip("-"))
            return 206, {"Content-Length": len(content) - start}, content[start:end]
        return 200, {"Content-Length": len(content)}, content[:end]

    with server(answer) as url:
        assert take(stream(local, urls=f"{url}/{local['urls']}"), 30) == take(stream(local), 30)
    assert min(requests.values()) > 3
    assert "skipped" not in caplog.text


def test_a_server_that_stays_away_fails_the_run(pauses):
    local = write_shards([2, 2])
    with server(files) as url:
        data = stream(local, urls=f"{url}/{local['urls']}?token=secret")
    with pytest.raises(RunError, match=r"0000.\.tar\?<redacted> failed after 7 tries") as error:
        take(data, 1)
    assert pauses == [2, 4, 8, 16, 30]
    assert "secret" not in str(error.value)


def test_missing_remote_shards_are_refused_by_their_share(caplog):
    local = write_shards([2] * 10)
    os.remove("shards/00003.tar")
    with server(files) as url:
        urls = f"{url}/{local['urls']}?token=secret"
        assert len(set(take(stream(local, urls=urls), 40))) == 18
        assert f"1 of 10 shards are missing: {url}/shards/00003.tar" in caplog.text
        assert "secret" not in caplog.text
        os.remove("shards/00009.tar")
        with pytest.raises(InputError, match=r"2 of 10 shards are missing.*HTTP 404"):
            stream(local, urls=urls)


def test_shards_that_were_not_probed_count_when_they_are_opened(monkeypatch, tmp_path):
    write_shards([2])
    monkeypatch.setattr(dataset, "_MAX_PROBES", 1)
    fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/0.tar", Path("shards/00000.tar").read_bytes())
    data = stream({"type": "webdataset", "urls": f"memory://{tmp_path.name}/{{0..9}}.tar"})
    with pytest.raises(InputError, match="2 of 10 shards are missing"):
        take(data, 10)


def test_failing_commands_are_missing_shards_and_are_not_quoted(caplog):
    write_shards([2])
    data = stream({"type": "webdataset", "urls": "pipe:TOKEN=secret cat shards/{00000..00009}.tar"})
    with pytest.raises(InputError, match=r"2 of 10 shards are missing: pipe:<redacted> shards/0000") as error:
        take(data, 10)
    assert "secret" not in caplog.text + str(error.value)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole, end: whole[:end].ljust(len(whole), b"\0"), "its tail is zeros"),
        (lambda whole, end: whole[:end], "it is cut short"),
        (lambda whole, end: whole[:end] + bytes(512) + whole[end + 512 :], "a header is unreadable"),
    ],
    ids=["zeroed", "cut", "hole"],
)
def test_a_shard_that_ends_early_is_named_and_counted(damage, message, caplog):
    section = write_shards([10])
    path = Path("shards/00000.tar")
    with tarfile.open(path) as archive:
        fourth_sample = archive.getmember("000000003.png").offset
    path.write_bytes(damage(path.read_bytes(), fourth_sample))
    assert len(list(stream(section).read("train"))) == 3
    assert f"shards/00000.tar, which is damaged: {message}" in caplog.text
    with pytest.raises(InputError, match=r"data\.max_broken"):
        take(stream(section, max_broken=0), 10)


def test_a_missing_end_marker_does_not_change_the_order():
    section = write_shards([5, 5])
    order = take(stream(section), 30)
    with tarfile.open("shards/00000.tar") as archive:
        archive.getmembers()
        os.truncate("shards/00000.tar", archive.offset)
    assert take(stream(section), 30) == order


@pytest.mark.parametrize("pack", [gzip.compress, lambda whole: whole.ljust(2**20, b"\0")], ids=["gzip", "tar -b 2048"])
def test_compression_and_large_records_are_no_damage(pack):
    section = write_shards([3])
    path = Path("shards/00000.tar")
    path.write_bytes(pack(path.read_bytes()))
    assert len(list(stream(section, max_broken=0).read("train"))) == 3
