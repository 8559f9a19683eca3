"""The hub's HTTP API. Every path requires the API token, except the join routes and the dashboard's static files."""

import hmac
from collections.abc import Awaitable, Callable

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from sqlalchemy.exc import OperationalError

from acclimate.errors import AcclimateError
from cloud_hub.api import data, devices, federation, models, monitoring
from cloud_hub.hub import Hub
from schemas.api import MAX_BODY_BYTES

PUBLIC_PATHS = (
    "/v1/ca",
    "/v1/join",
    "/",
    "/dashboard.css",
    *(f"/{name}.js" for name in ("main", "parts", "fleet", "device", "group", "jobs")),
)
SECURITY_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}
MAX_PUBLIC_BODY_BYTES = 16_384


def _build_error_response(status_code: int, detail: str) -> JSONResponse:
    return JSONResponse({"detail": detail}, status_code)


def create_app(hub: Hub) -> FastAPI:
    # The documentation pages are disabled because they load scripts from other origins.
    app = FastAPI(title="Acclimate", docs_url=None, redoc_url=None)
    expected_authorization = f"Bearer {hub.authority.api_token}".encode()

    @app.middleware("http")
    async def check_request(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        """Check the token and the content length before the body is read."""
        is_public = request.scope["path"] in PUBLIC_PATHS
        authorization = request.headers.get("authorization", "")
        if not is_public and not hmac.compare_digest(authorization.encode(), expected_authorization):
            return _build_error_response(401, "the API token is missing or invalid")
        max_bytes = MAX_PUBLIC_BODY_BYTES if is_public else MAX_BODY_BYTES
        if "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > max_bytes:
            return _build_error_response(413, f"the request must have a content-length of at most {max_bytes:,} bytes")
        response = await call_next(request)
        response.headers.update(SECURITY_HEADERS)
        return response

    @app.exception_handler(AcclimateError)
    def handle_acclimate_error(_: Request, error: AcclimateError) -> Response:
        return _build_error_response(400, str(error))

    @app.exception_handler(OSError)
    @app.exception_handler(OperationalError)
    def handle_storage_error(_: Request, error: Exception) -> Response:
        return _build_error_response(507, f"the hub cannot access its state directory: {getattr(error, 'orig', error)}")

    @app.exception_handler(RequestValidationError)
    def handle_validation_error(_: Request, error: RequestValidationError) -> Response:
        first_error = error.errors()[0]
        return _build_error_response(422, f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}")

    app.state.hub = hub
    app.include_router(devices.join_router)
    for router in devices.router, models.router, data.router, federation.router, monitoring.router:
        # HTTPBearer only declares the token in the OpenAPI document. `check_request` enforces it.
        app.include_router(router, dependencies=[Depends(HTTPBearer(auto_error=False))])
    app.mount("/", StaticFiles(packages=[("cloud_hub", "dashboard")], html=True))
    return app
