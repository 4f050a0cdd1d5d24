"""The FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, Depends, FastAPI
from fastapi.security import HTTPBearer

from surefoot.settings import ServerSettings
from surefoot_api import problems
from surefoot_api.guard import PREFIX, Guard
from surefoot_api.routes import cluster, files, jobs, records, tokens
from surefoot_api.service import Service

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
        yield
        service.database.close()

    app = _App(
        title="Surefoot",
        summary="Elastic PyTorch training on Ray",
        version=cluster.VERSION,
        lifespan=lifespan,
        responses=_ERRORS,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    problems.install(app)
    app.add_middleware(Guard, service=service)

    # `Guard` checks the token. This dependency only tells the API docs to ask for one.
    api = APIRouter(prefix=PREFIX, dependencies=[Depends(HTTPBearer(auto_error=False))])
    for module in (jobs, records, files, cluster, tokens):
        api.include_router(module.router)
    app.include_router(api)
    app.include_router(cluster.probes)
    return app
