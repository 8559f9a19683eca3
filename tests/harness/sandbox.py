"""A network namespace with only loopback, for Ultralytics and Ray, which otherwise contact external hosts."""

import os
from pathlib import Path

from huggingface_hub import snapshot_download

from acclimate import AcclimateError
from acclimate.tasks import TASKS
from cloud_hub.labeling.fitted.plan import CPU_BACKBONE
from cloud_hub.settings import HubSettings
from deploy.demo.sample_video import fetch_sample_video
from deploy.services import binaries

SANDBOXED_VARIABLE = "ACCLIMATE_SANDBOXED"


def get_sandbox_command(data_directory: Path) -> list[Path]:
    """Return a command prefix that runs its arguments in the network namespace."""
    program = Path(os.environ.get("ACCLIMATE_SANDBOX") or data_directory.resolve().parent / "bin/loopback-only")
    if not program.exists():
        raise AcclimateError(
            f"{program} does not exist; set ACCLIMATE_SANDBOX to a program that runs its arguments with only loopback"
        )
    return [program]


def prepare_offline_environment() -> dict[str, str]:
    """Download the binaries, models and video that tests need, and return variables that disable downloads."""
    settings = HubSettings()
    for binary_name in *binaries.PACKAGES, "garage":
        binaries.find_binary(binary_name)
    fetch_sample_video()
    for model_name in (
        settings.labeller.model,
        settings.teacher.get_pretrained_model("detect"),
        CPU_BACKBONE,
        *{f"timm/{task.DEFAULT_BACKBONE}" for task in TASKS.values()},
    ):
        snapshot_download(model_name, allow_patterns=["*.json", "*.model", "*.safetensors"])
    return {"HF_HUB_OFFLINE": "1", SANDBOXED_VARIABLE: "1"}
