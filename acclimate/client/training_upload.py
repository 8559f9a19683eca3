"""Upload a dataset to the hub, and wait for the experts that the hub trains on it."""

import time
from collections.abc import Callable
from itertools import islice

import httpx

from acclimate.datasets.dataset import Dataset
from acclimate.errors import AcclimateError
from acclimate.transport.http_client import send_request
from schemas.api import TrainingProgress, TrainingRequest, UploadBatch
from schemas.manifest import Expert

POLL_INTERVAL_S = 0.3
HELD_OUT_PERIOD = 5  # One batch in this many is held out.
MIN_TRAINING_FRAMES = 10


def upload_and_train(
    client: httpx.Client,
    group_path: str,
    dataset: Dataset,
    request: TrainingRequest,
    report_progress: Callable[[str, float], None],
) -> tuple[Expert, ...]:
    if (frame_count := len(dataset.items)) < MIN_TRAINING_FRAMES:
        raise AcclimateError(f"training needs at least {MIN_TRAINING_FRAMES} frames, but the dataset has {frame_count}")
    upload_id = send_request(client, "POST", f"{group_path}/uploads", request).json()["upload"]
    upload_path = f"{group_path}/uploads/{upload_id}"
    batch_size = max(2, min(16, frame_count // 15))
    examples = dataset.iter_examples()
    for batch_index, start_index in enumerate(range(0, frame_count, batch_size)):
        batch = UploadBatch(examples=list(islice(examples, batch_size)), held_out=batch_index % HELD_OUT_PERIOD == 2)
        send_request(client, "POST", f"{upload_path}/frames", batch)
        report_progress("uploading frames", min(1, (start_index + batch_size) / frame_count))
    send_request(client, "POST", f"{upload_path}/training")
    while True:
        progress = TrainingProgress.model_validate_json(send_request(client, "GET", f"{upload_path}/training").content)
        if progress.error:
            raise AcclimateError(progress.error)
        report_progress(progress.stage, progress.share)
        if progress.experts is not None:
            return progress.experts
        time.sleep(POLL_INTERVAL_S)
