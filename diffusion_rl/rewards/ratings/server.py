"""The rating page's server. It listens on loopback only, and every address starts with a random token."""

import secrets
import socket
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path

import jinja2
import uvicorn
from pydantic import BaseModel, ConfigDict
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from diffusion_rl.errors import InputError
from diffusion_rl.rewards.ratings.board import AlreadySentError, Board

_HERE = Path(__file__).parent
_MOST_BODY_BYTES = 16_384
_SECONDS_TO_STOP = 2
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class _Answer(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    liked: list[int] | None


class RatingServer:
    """Serves a board from a thread of its own, until it is closed."""

    def __init__(self, board: Board, title: str, port: int) -> None:
        self.board = board
        self.title = title
        self._token = secrets.token_urlsafe(24)
        try:
            self._listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise InputError(f"reward ratings: cannot listen on port {port}: {error.strerror}") from None
        self.port = self._listener.getsockname()[1]
        self.address = f"http://127.0.0.1:{self.port}/{self._token}/"
        settings = uvicorn.Config(self._application(), log_config=None, access_log=False, lifespan="off", ws="none")
        self._server = uvicorn.Server(settings)
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],), daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join(_SECONDS_TO_STOP)
        self._listener.close()

    def _application(self) -> Starlette:
        routes = [
            Route("/", self._page),
            Route("/state", lambda _: JSONResponse(self.board.view())),
            Route("/rounds/{number:int}/{row:int}.png", self._picture),
            Route("/rounds/{number:int}", self._send, methods=["POST"]),
            Route("/previews/{step:int}.png", self._preview),
            Route("/finish", self._finish, methods=["POST"]),
            Mount("/static", StaticFiles(directory=_HERE / "static")),
        ]
        guards = [
            Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"], www_redirect=False),
            Middleware(BaseHTTPMiddleware, dispatch=self._guard),
        ]
        return Starlette(routes=[Mount(f"/{self._token}", routes=routes)], middleware=guards)

    async def _guard(self, request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        own_origin = f"http://{request.headers['host']}"
        token = request.scope["path"].removeprefix("/").partition("/")[0]
        has_token = secrets.compare_digest(token.encode(), self._token.encode())
        if not has_token or request.headers.get("origin", own_origin) != own_origin:
            return PlainTextResponse("Open the whole address that the run printed.", 403)
        if "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > _MOST_BODY_BYTES:
            return PlainTextResponse("This request is too long.", 413)
        response = await answer(request)
        response.headers.update(_HEADERS)
        return response

    def _page(self, _request: Request) -> Response:
        template = jinja2.Template((_HERE / "page.html.jinja").read_text("utf-8"), autoescape=True)
        return HTMLResponse(template.render(title=self.title))

    def _picture(self, request: Request) -> Response:
        try:
            picture = self.board.open_rounds[request.path_params["number"]].pictures[request.path_params["row"]]
        except LookupError:
            return PlainTextResponse("There is no such picture.", 404)
        return Response(picture, media_type="image/png")

    def _preview(self, request: Request) -> Response:
        path = self.board.preview_files().get(request.path_params["step"])
        return FileResponse(path) if path else PlainTextResponse("There is no such picture.", 404)

    async def _send(self, request: Request) -> Response:
        try:
            answer = _Answer.model_validate_json(await request.body())
            await run_in_threadpool(self.board.send, request.path_params["number"], answer.liked)
        except AlreadySentError:
            return PlainTextResponse("That round had been sent from another tab, whose choice stands.", 409)
        except (KeyError, ValueError):
            return PlainTextResponse("That is no answer to a round that is open.", 400)
        except OSError as error:
            return PlainTextResponse(f"The round could not be saved ({error.strerror}). Send it again.", 507)
        return JSONResponse(self.board.view())

    def _finish(self, _request: Request) -> Response:
        self.board.finish()
        return JSONResponse(self.board.view())
