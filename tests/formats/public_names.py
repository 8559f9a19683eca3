"""List the names that users' programs and stored files depend on, one per line.

`python -m tests.formats.public_names` adds this version's names to `public_names.txt`. Run it for each release.
"""

import inspect
from dataclasses import fields
from pathlib import Path
from unittest.mock import Mock

import typer
from pydantic import TypeAdapter

from acclimate import Fleet
from acclimate.client.monitor import ObservedMessage
from acclimate.learners import predict, tables
from acclimate.tasks import TASKS
from acclimate.training.task_registry import TASK_MODULES
from cloud_hub.api import create_app
from cloud_hub.api.metrics import GAUGES
from cloud_hub.federation.state import Snapshot
from cloud_hub.settings import HubSettings
from cloud_hub.storage.tables import Base
from deploy.cli import app
from edge_agent import Agent
from edge_agent.settings import AgentSettings
from schemas.federation import Learned
from schemas.manifest import Manifest, ModelSpec
from schemas.topics import TOPICS

RELEASED_NAMES_PATH = Path(__file__).with_suffix(".txt")
DOCUMENTED_FLEET_METHODS = (
    *("__init__", "provision", "enrol", "configure", "erase", "train", "push", "wait", "federate", "follow", "job"),
    *("stop_job", "learned", "status", "monitor", "check", "diagnose", "dashboard"),
)


def list_schema_names(schema, document, prefix, visited):
    """Yield each field path and enum value of a JSON schema. A type in `visited` is not expanded again."""
    if reference := schema.get("$ref"):
        if reference in visited:
            return
        visited.add(reference)
        schema = document
        for key in reference.split("/")[1:]:
            schema = schema[key]
    for value in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield f"{prefix}={value}"
    for name, child in schema.get("properties", {}).items():
        yield f"{prefix}.{name}"
        yield from list_schema_names(child, document, f"{prefix}.{name}", visited)
    children = [schema.get(key) for key in ("items", "additionalProperties")]
    children += [*schema.get("patternProperties", {}).values(), *schema.get("anyOf", ()), *schema.get("oneOf", ())]
    for child in children:
        if isinstance(child, dict):
            yield from list_schema_names(child, document, prefix, visited)


def list_type_names(model_type, prefix):
    schema = TypeAdapter(model_type).json_schema(mode="serialization")
    return list_schema_names(schema, schema, prefix, set())


def list_command_names(command, prefix):
    yield prefix
    yield from (f"{prefix} {flag}" for parameter in command.params for flag in parameter.opts if flag.startswith("-"))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_command_names(subcommand, f"{prefix} {name}")


def list_route_names():
    document = create_app(Mock()).openapi()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            prefix = f"http {method.upper()} {path}"
            yield prefix
            yield from (f"{prefix} {item['in']} {item['name']}" for item in operation.get("parameters", ()))
            bodies = {"request": operation.get("requestBody", {}), "response": min(operation["responses"].items())[1]}
            for role, body in bodies.items():
                for content in body.get("content", {}).values():
                    yield from list_schema_names(content.get("schema", {}), document, f"{prefix} {role}", set())


def list_python_names():
    functions = {f"Fleet.{name}": getattr(Fleet, name) for name in DOCUMENTED_FLEET_METHODS}
    functions |= {f"Agent.{name}": getattr(Agent, name) for name in ("__init__", "wait_until_ready", "process")}
    functions |= {"learners.predict": predict, "tables.read": tables.read}
    for name, function in functions.items():
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                yield f"python {name}({parameter.name})"
    yield from (f"python Fleet.monitor().{field.name}" for field in fields(ObservedMessage))
    yield from list_type_names(tables.TableOptions, "python TableOptions")


def list_stored_names():
    for table in Base.metadata.tables.values():
        yield from (f"sqlite {table.name}.{column.name}" for column in table.columns)
    for prefix, model_type in {"snapshot": Snapshot, "manifest": Manifest, "learned": Learned}.items():
        yield from list_type_names(model_type, prefix)
    for task, module in TASK_MODULES.items():
        spec = ModelSpec(task=task, classes=("a", "b"), width=64, height=64)
        network = module.Network(spec, TASKS[task].DEFAULT_BACKBONE, pretrained=False)
        for key in network.state_dict():
            depth = 1 if key.startswith(("backbone.", "model.")) else None  # timm defines the remaining parts.
            yield f"checkpoint {task} {'.'.join(key.split('.')[:depth])}"


def list_public_names():
    names = {*list_command_names(typer.main.get_command(app), "acclimate")}
    names.update(list_route_names(), list_python_names(), list_stored_names())
    names.update(list_type_names(AgentSettings, "setting agent"), list_type_names(HubSettings, "setting hub"))
    for topic in TOPICS:
        names.update(list_type_names(topic.message_type, f"mqtt {topic.direction}/{topic.leaf}"))
    names.update(f"metric acclimate_{name} {','.join(labels)}".strip() for name, (_, labels) in GAUGES.items())
    return names


def read_released_names():
    return set(RELEASED_NAMES_PATH.read_text().splitlines())


if __name__ == "__main__":
    RELEASED_NAMES_PATH.write_text("".join(f"{name}\n" for name in sorted(read_released_names() | list_public_names())))
