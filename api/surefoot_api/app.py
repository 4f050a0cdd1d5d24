"""The FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, Depends, FastAPI
from fastapi.security import HTTPBearer

from surefoot.settings import ServerSettings
from surefoot.sweeps.driver import driving
from surefoot_api import monitoring, problems
from surefoot_api.cookies import Sessions
from surefoot_api.guard import PREFIX, Guard
from surefoot_api.headers import BrowserRules
from surefoot_api.routes import (
    charts,
    cluster,
    exports,
    files,
    inspection,
    jobs,
    media,
    records,
    sign_in,
    sweeps,
    tokens,
)
from surefoot_api.service import Service
from surefoot_dashboard import pages

_PROBLEM = {"schema": {"$ref": "#/components/schemas/ProblemDocument"}}
_ERRORS: dict[int | str, dict[str, Any]] = {
    "default": {"description": "A problem document", "content": {problems.MEDIA_TYPE: _PROBLEM}}
}


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        problem = problems.ProblemDocument.model_json_schema(
            ref_template="#/components/schemas/{model}"
        )
        document["components"]["schemas"].update(problem.pop("$defs"), ProblemDocument=problem)
        return document


def create_app(settings: ServerSettings) -> FastAPI:
    """Opens the database and writes the home folder's token. `app.state.service` holds both."""
    service = Service(settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        # Not in the controller's process, which runs only while it can reach Ray.
        with driving(service):
            yield
        service.database.close()

    app = _App(
        title="Surefoot",
        summary="Elastic PyTorch training on Ray",
        version=cluster.VERSION,
        lifespan=lifespan,
        responses=_ERRORS,
        docs_url=None,  # the dashboard serves /docs
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    app.state.sessions = Sessions(settings.encryption_key())
    app.state.registry = monitoring.new_registry(service.database)
    problems.install(app)
    # The last one added sees a request first.
    app.add_middleware(Guard, service=service, sessions=app.state.sessions)
    app.add_middleware(BrowserRules)
    app.add_middleware(monitoring.RequestTimer, registry=app.state.registry)

    # `Guard` checks the token. This dependency only tells the API docs to ask for one.
    api = APIRouter(prefix=PREFIX, dependencies=[Depends(HTTPBearer(auto_error=False))])
    for module in (
        jobs,
        inspection,
        records,
        media,
        charts,
        exports,
        files,
        sweeps,
        cluster,
        tokens,
        sign_in,
    ):
        api.include_router(module.router)
    app.include_router(api)
    for router in (cluster.probes, monitoring.router, pages.router):
        app.include_router(router)
    return app
