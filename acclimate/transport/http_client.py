"""Send requests to the hub's HTTP API, and convert failures to single-line errors."""

from typing import Any

import httpx
from pydantic_core import to_json

from acclimate.errors import AcclimateError, HubUnreachable


def send_request(client: httpx.Client, method: str, path: str, body: Any = None, **query: Any) -> httpx.Response:
    """Send `body` as JSON, with the `query` values that are not None. Raise AcclimateError unless the status is 2xx."""
    content = None if body is None else to_json(body)
    query_parameters = {name: value for name, value in query.items() if value is not None}
    try:
        response = client.request(
            method, path, content=content, params=query_parameters, headers={"content-type": "application/json"}
        )
    except httpx.TransportError as error:
        raise HubUnreachable(f"cannot reach the hub at {client.base_url}: {error}") from None
    if response.is_success:
        return response
    has_json_body = response.headers.get("content-type") == "application/json"
    raise AcclimateError(
        response.json()["detail"] if has_json_body else f"the hub responded with HTTP status {response.status_code}"
    )
