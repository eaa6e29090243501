"""The page's server. Every address starts with a random token, and other hosts and origins are refused."""

import asyncio
import ipaddress
import json
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

import uvicorn
from pydantic import ConfigDict, ValidationError, validate_call
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from diffusion_rl import limits, redaction
from diffusion_rl.config.rewards import RatingsConfig
from diffusion_rl.config.stage import Config
from diffusion_rl.errors import InputError
from diffusion_rl.io.messages import show_messages, terminal
from diffusion_rl.page.board import ACTIONS, Board
from diffusion_rl.parallel.signals import was_stopped

log = redaction.logger(__name__)

# The types are given, because Python takes them from Windows' registry, where a script is often plain text.
_STATIC = {
    "/": ("page.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_MOST_ACTION_BYTES = 16 * limits.TEXT_CHARACTERS
_LONGEST_PATH = 1024
_SECONDS_TO_WAIT_FOR_NEWS, _SECONDS_BETWEEN_LOOKS = 20, 0.03
_SECONDS_TO_SHOW_THE_END, _SECONDS_FOR_A_DOWNLOAD = 0.5, 30
_FRAME_HEIGHT = 900


@contextmanager
def serving(config: Config) -> Iterator[Board | None]:
    """Serve the page while the block runs, if the config asks a person and this is the first process."""
    asked = [stage.page for stage in config.resolved_stages() if stage.page]
    if not asked or os.environ.get("RANK", "0") != "0":
        yield None
        return
    board = Board("Starting")
    server = Server(board, asked[0])
    try:
        server.show_address()
        yield board
        board.end("You are done, and the run has ended.")
    except BaseException as error:
        cause = "it was stopped from outside" if was_stopped(error) else str(error).replace("`", "")
        board.end(redaction.redact(f"The run has ended, because {cause or type(error).__name__}."))
        raise
    finally:
        server.close()


class Server:
    """Serves a board from a thread of its own, until it is closed."""

    def __init__(self, board: Board, settings: RatingsConfig) -> None:
        self.board = board
        self.token = secrets.token_urlsafe(24)
        self.host = settings.host
        self.public_url = settings.public_url
        self.public = urlsplit(settings.public_url or "")
        self.is_in_colab = "google.colab" in sys.modules
        self.is_watched = False
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            self._listener = socket.create_server((self.host, settings.port), family=family)
        except OSError as error:
            raise InputError(f"the page cannot listen on {self.host}, port {settings.port}: {error.strerror}") from None
        self.port = self._listener.getsockname()[1]
        options = uvicorn.Config(self._application(), log_config=None, access_log=False, lifespan="off", ws="none")
        self._server = uvicorn.Server(options)
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],), daemon=True)
        self._thread.start()

    @property
    def address(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        own = f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"
        return f"{(self.public_url or own).rstrip('/')}/{self.token}/"

    def show_address(self) -> None:
        """A notebook also gets the page itself. Colab has a proxy of its own, which only its frames may use."""
        show_messages(is_main=True)
        log.info("Open this address, which is new each time: %s", self.address)
        if self.is_in_colab and not self.public_url:
            from google.colab import output

            output.serve_kernel_port_as_iframe(self.port, path=f"/{self.token}/", height=_FRAME_HEIGHT)
        elif terminal.is_jupyter:
            from IPython.display import IFrame, display

            display(IFrame(self.address, "100%", _FRAME_HEIGHT))

    def close(self) -> None:
        if self.is_watched:  # a tab may be between two requests
            time.sleep(_SECONDS_TO_SHOW_THE_END)
        self._server.should_exit = True
        self._thread.join(_SECONDS_FOR_A_DOWNLOAD)
        self._listener.close()

    def _application(self) -> Starlette:
        routes = [
            *(Route(path, partial(_static, *file)) for path, file in _STATIC.items()),
            Route("/state", self._state),
            Route("/pictures/{kind}/{number:int}/{row:int}.png", self._picture),
            Route("/loras/{number:int}", self._download),
            Route("/examples", self._example, methods=["POST"]),
            Route("/actions/{name}", self._action, methods=["POST"]),
        ]
        application = Starlette(routes=routes, middleware=[Middleware(BaseHTTPMiddleware, dispatch=self._guard)])
        application.router.redirect_slashes = False
        return application

    async def _guard(self, request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        if not self._is_own_host(request.headers.get("host", "")):
            return PlainTextResponse("This is not the page's host. Behind a proxy, give --public-url.", 400)
        # A proxy may pass its own path on, or strip it.
        path = request.scope["path"].removeprefix(unquote(self.public.path).rstrip("/") + "/").removeprefix("/")
        token, slash, rest = path.partition("/")
        if not (secrets.compare_digest(token.encode(), self.token.encode()) and self._is_own_origin(request)):
            return PlainTextResponse("Open the whole address that the run printed. A proxy needs --public-url.", 403)
        if not slash:
            return RedirectResponse(f"{token}/")
        if len(rest) > _LONGEST_PATH:
            return PlainTextResponse("There is no such page.", 404)
        request.scope["path"] = f"/{rest}"
        response = await answer(request)
        ancestors = "*" if self.is_in_colab or terminal.is_jupyter else "'self'"
        policy = f"default-src 'self'; img-src 'self' data:; frame-ancestors {ancestors}; base-uri 'none'"
        response.headers.update({"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"})
        response.headers["Referrer-Policy"] = "same-origin"
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    def _is_own_host(self, header: str) -> bool:
        """A name that is not known could be an attacker's, which was made to lead here."""
        name = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]
        if name.lower() in ("localhost", self.host.lower(), self.public.hostname) or self.is_in_colab:
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or self.host in ("0.0.0.0", "::")
        except ValueError:
            return False

    def _is_own_origin(self, request: Request) -> bool:
        if self.is_in_colab and request.headers.get("sec-fetch-site") == "same-origin":  # whose address is not known
            return True
        own = [None, f"http://{request.headers['host']}"]
        if self.public_url:
            usual_port = ":443" if self.public.scheme == "https" else ":80"
            own.append(f"{self.public.scheme}://{self.public.netloc.lower().removesuffix(usual_port)}")
        return request.headers.get("origin") in own

    async def _state(self, request: Request) -> Response:
        """The answer waits for news, because a hidden tab's timers are too slow to ask often."""
        self.is_watched = True
        deadline = time.monotonic() + _SECONDS_TO_WAIT_FOR_NEWS
        while request.query_params.get("seen") == str(self.board.version) and time.monotonic() < deadline:
            if self._server.should_exit:
                break
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        return JSONResponse(await run_in_threadpool(self.board.view))

    def _picture(self, request: Request) -> Response:
        picture = self.board.picture(**request.path_params)
        if picture is None:
            return PlainTextResponse("There is no such picture.", 404)
        return Response(picture, media_type="image/png", headers={"Cache-Control": "private, max-age=86400"})

    def _download(self, request: Request) -> Response:
        file, name = self.board.lora_file(request.path_params["number"]) or (None, "")
        if file is None or not file.is_file():
            return PlainTextResponse("There is no such LoRA.", 404)
        return FileResponse(file, filename=name, media_type="application/octet-stream")

    async def _example(self, request: Request) -> Response:
        name = request.query_params.get("name", "the file")[:200]
        content = await _body(request, limits.EXAMPLE_BYTES)
        if content is None:
            return PlainTextResponse(f"{name}: larger than the limit of {limits.EXAMPLE_BYTES // 2**20} MB", 413)
        is_liked = request.query_params.get("liked") == "true"
        return await self._act(partial(self.board.add_example, name, content, is_liked))

    async def _action(self, request: Request) -> Response:
        if request.path_params["name"] not in ACTIONS:
            return PlainTextResponse("There is no such action.", 404)
        body = await _body(request, _MOST_ACTION_BYTES)
        if body is None:
            return PlainTextResponse("This request is too long.", 413)
        action = validate_call(config=ConfigDict(strict=True))(getattr(self.board, request.path_params["name"]))
        try:
            return await self._act(partial(action, **json.loads(body)))
        except (ValidationError, ValueError, TypeError, RecursionError):
            return PlainTextResponse("That is no valid request.", 400)

    async def _act(self, action: Callable[[], None]) -> Response:
        try:
            await run_in_threadpool(self.board.act, action)
        except InputError as error:
            return PlainTextResponse(str(error), 409)
        except OSError as error:
            return PlainTextResponse(f"That could not be saved ({error.strerror}). Make room, and try again.", 507)
        return JSONResponse(await run_in_threadpool(self.board.view))


def _static(name: str, media_type: str, _request: Request) -> Response:
    return FileResponse(Path(__file__).parent / "static" / name, media_type=media_type)


async def _body(request: Request, most_bytes: int) -> bytes | None:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > most_bytes:
            return None
    return bytes(body)
