"""The FastAPI application."""

import functools
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from structgen import __version__
from structgen.engine.errors import RequestError
from structgen.engine.wire.validation import quote
from structgen.server import docs_page, routes
from structgen.server.backend import Backend
from structgen.server.config import ServerConfig
from structgen.server.extract import convert
from structgen.server.extract import route as extract_route
from structgen.server.extract.relay import Relay
from structgen.server.gate import Gate, GateState
from structgen.server.openai import routes as openai_routes
from structgen.server.openapi import describe
from structgen.server.playground import route as playground_route
from structgen.server.responses import error_reply


def create_app(backend: Backend, config: ServerConfig) -> FastAPI:
    """An app that serves the backend. The caller starts and closes that; `app.state.gate` is the GateState."""
    app = FastAPI(
        title="structgen",
        version=__version__,
        description="Runs a language model so that its output always fits a JSON schema, regex or grammar.",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _routing_error, RequestValidationError: _parameter_error},
    )
    app.state.gate = GateState(config)
    app.state.extract_relay = Relay(config)
    app.state.pending_files = convert.PendingFiles(config.max_pending_files)
    routers = [module.router for module in (routes, extract_route, convert, openai_routes, playground_route, docs_page)]
    all_routes = [route for router in routers for route in router.routes]
    app.add_middleware(Gate, backend=backend, config=config, state=app.state.gate, routes=all_routes)
    for router in routers:
        app.include_router(router)
    app.openapi = functools.cache(lambda: describe(app, needs_key=config.api_key is not None))  # type: ignore[method-assign]
    return app


async def _routing_error(request: Request, error: Any) -> Response:
    cause = f"{error.detail}: {request.method} {quote(request.scope['path'])}; /docs lists the routes"
    return error_reply(RequestError(cause, status=error.status_code), request.scope, error.headers)


async def _parameter_error(request: Request, error: Any) -> Response:
    fault = error.errors()[0]
    return error_reply(RequestError(fault["msg"], str(fault["loc"][-1])), request.scope)
