"""FastAPI dependencies that the routes share."""

from typing import Annotated
from urllib.parse import unquote

from fastapi import Depends, Header, Request

from cloud_hub.hub import Hub
from schemas.base import to_single_line


async def _get_hub(request: Request) -> Hub:
    return request.app.state.hub


async def _get_actor(
    acclimate_user: Annotated[str, Header(description="The user name to record in the audit log.")] = "",
) -> str:
    return to_single_line(unquote(acclimate_user).strip() or "an API client")


HubDependency = Annotated[Hub, Depends(_get_hub)]
Actor = Annotated[str, Depends(_get_actor)]
