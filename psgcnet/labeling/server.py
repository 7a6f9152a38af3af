"""The labeling page's HTTP server. It serves one session, to this machine's browser only."""

import os
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from fastapi import APIRouter, Body, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from psgcnet.console import render_options
from psgcnet.errors import NetworkError, ParameterError, PsgcnetError
from psgcnet.labeling.active_session import ActiveSession
from psgcnet.labeling.session import Session, StaleWindowError, SurveySession
from psgcnet.output_directory import lock_directory
from psgcnet.survey.design import DESIGN_NAME
from psgcnet.survey.window_files import LabeledPoint

type State = dict[str, Any]
type Apply = Callable[[Callable[[], object]], State]

_HOST = "127.0.0.1"
_MAX_BODY_BYTES = 4 << 20
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


@contextmanager
def open_session(
    inputs: Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | None = None,
) -> Iterator[Session]:
    """Lock the output directory, and yield its session. A survey is labeled in its directory."""
    is_survey = len(inputs) == 1 and Path(inputs[0], DESIGN_NAME).exists()
    directory = Path(out or (inputs[0] if is_survey else "labels"))
    if is_survey and (model or directory.resolve() != Path(inputs[0]).resolve()):
        cause = "is a survey, which is labeled in its directory and without proposals"
        raise ParameterError(cause, "omit `out` and `model`", path=inputs[0])
    if not is_survey and (directory / DESIGN_NAME).exists():
        raise ParameterError("is a survey", "give it as the only input", path=directory)

    with lock_directory(directory, "label"):
        if is_survey:
            yield SurveySession(directory)
            return
        with closing(ActiveSession(inputs, directory, model)) as session:
            yield session


def create_listener(port: int) -> socket.socket:
    """Port 0 selects a free one."""
    try:
        return socket.create_server((_HOST, port))
    except (OSError, OverflowError) as error:
        cause = f"cannot listen on {_HOST}:{port} ({error})"
        raise NetworkError(cause, "choose another `port`") from error


def create_server(session: Session) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(session), log_level="warning", ws="none", timeout_graceful_shutdown=2
    )
    return uvicorn.Server(config)


def create_app(session: Session) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.middleware("http")(_guard_request)
    app.add_exception_handler(PsgcnetError, _report_error)
    app.add_exception_handler(OSError, _report_error)
    lock = threading.Lock()

    def apply(change: Callable[[], object]) -> State:
        with lock:
            change()
            return session.describe()

    app.include_router(_create_window_routes(session, apply), prefix="/api")
    if isinstance(session, ActiveSession):
        app.include_router(_create_setup_routes(session, apply), prefix="/api")
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def _create_window_routes(session: Session, apply: Apply) -> APIRouter:
    router = APIRouter()

    @router.get("/state")
    def get_state() -> State:
        return apply(lambda: None)

    @router.get("/view")
    def get_view(name: str) -> Response:
        return Response(session.get_view_path(name).read_bytes(), media_type="image/png")

    @router.post("/points")
    def save_points(
        name: Annotated[str, Body()],
        revision: Annotated[int, Body()],
        points: Annotated[list[LabeledPoint], Body()],
    ) -> State:
        return apply(lambda: session.save_points(name, revision, points))

    @router.post("/confirm")
    def confirm(name: Annotated[str, Body()], revision: Annotated[int, Body()]) -> State:
        return apply(lambda: session.confirm(name, revision))

    @router.post("/skip")
    def skip(name: Annotated[str, Body(embed=True)]) -> State:
        return apply(lambda: session.skip(name))

    @router.post("/back")
    def go_back() -> State:
        return apply(session.go_back)

    return router


def _create_setup_routes(session: ActiveSession, apply: Apply) -> APIRouter:
    router = APIRouter()

    @router.get("/overview")
    def get_overview() -> Response:
        return Response(session.get_overview().jpeg, media_type="image/jpeg")

    @router.post("/overview")
    def change_overview() -> State:
        return apply(session.change_overview)

    @router.post("/start")
    def start(
        classes: Annotated[list[str], Body()],
        center: Annotated[tuple[float, float] | None, Body()] = None,
        size: Annotated[float | None, Body()] = None,
    ) -> State:
        return apply(lambda: session.start(center, size, classes))

    @router.post("/classes")
    def add_class(name: Annotated[str, Body(embed=True)]) -> State:
        return apply(lambda: session.add_class(name))

    return router


async def _guard_request(
    request: Request, call_next: Callable[[Request], Awaitable[Response]]
) -> Response:
    """Refuse other sites' requests, and DNS rebinding. The port may differ, as in an SSH tunnel."""
    host = request.headers.get("host", "")
    length = request.headers.get("content-length", "0")
    is_foreign = (
        host.rsplit(":", 1)[0] not in (_HOST, "localhost")
        or request.headers.get("origin", f"http://{host}") != f"http://{host}"
        or (
            request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
            and request.url.path != "/"
        )
    )
    if is_foreign:
        response: Response = JSONResponse({"detail": "the host or origin is not allowed"}, 403)
    elif "transfer-encoding" in request.headers or int(length) > _MAX_BODY_BYTES:
        response = JSONResponse({"detail": f"the limit is {_MAX_BODY_BYTES:,} bytes"}, 413)
    else:
        response = await call_next(request)
    response.headers.update(_HEADERS)
    return response


def _report_error(request: Request, error: Exception) -> Response:
    status = 409 if isinstance(error, StaleWindowError) else 400
    return JSONResponse({"detail": render_options(str(error))}, status)
