"""The `install` command."""

from enum import Enum
from typing import Annotated

import typer


class Component(str, Enum):
    HUB = "hub"
    DEVICE = "device"
    TUNE = "tune"
    YOLO = "yolo"
    RAY = "ray"
    DEMO = "demo"
    RKNN = "rknn"


def install_components(components: Annotated[list[Component], typer.Argument()]) -> None:
    """Install the libraries that a hub, a device or an optional feature needs.

    All components but rknn are pip extras, and are installed into the current virtual environment. If its Python is
    too new for ONNX Runtime, the environment is switched to a supported version. rknn is Rockchip's converter for the
    hub, under Rockchip's license, and is installed into a separate environment.
    """
    from deploy.services import environments, rknn_toolkit

    names = [component.value for component in components]
    if "rknn" in names:
        print(f"rknn-toolkit2 is installed in {rknn_toolkit.install_toolkit()}")
    if extras := [name for name in names if name != "rknn"]:
        print(f"Installed {', '.join(extras)} into {environments.install_extras(extras)}")
