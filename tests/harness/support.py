"""Polling and CLI helpers, and factories for test data."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager

import numpy as np
import pytest

from acclimate.utils.filesystem import describe_blob
from schemas.manifest import Expert, Manifest, ModelBundle, ModelSpec
from schemas.outputs import Annotation, Detections
from schemas.taxonomy import Taxonomy, TaxonomyNode
from tests.harness.processes import ACCLIMATE_EXECUTABLE

SPEC = ModelSpec(task="detect", classes=("car", "person"), width=128, height=96)
EMBEDDING_MODEL_BLOB = describe_blob(b"probe")


def require_program(name):
    """Return the path of a program that `.ci/run` installs. If it is missing, fail in CI and skip elsewhere."""
    if not (path := shutil.which(name) or shutil.which(name, path=ACCLIMATE_EXECUTABLE.parent)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def make_box_image(seed):
    """Return a noise image with a white box that represents a car, and the box's (left, top, right, bottom)."""
    rng = np.random.default_rng(seed)
    image = rng.integers(0, 90, (96, 128, 3), np.uint8)
    left, top = rng.integers(8, 48, 2).tolist()
    image[top : top + 40, left : left + 50] = 255
    return image, (left, top, left + 50, top + 40)


def wait_until(condition, timeout_s=30):
    """Return the first truthy result of `condition`."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"the condition was not true within {timeout_s} s"
        time.sleep(0.02)
    return value


def wait_for_message(mqtt_client, message_type, predicate=lambda message: True, timeout_s=30):
    """Return the next ReceivedMessage of `message_type` that satisfies `predicate`. Discard all messages before it."""

    def receive_match():
        while received := mqtt_client.receive_message(0.05):
            if isinstance(received.message, message_type) and predicate(received.message):
                return received
        return None

    return wait_until(receive_match, timeout_s)


def run_command(*arguments, timeout_s=600):
    """Run the `acclimate` CLI, and return the completed process."""
    command = [ACCLIMATE_EXECUTABLE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout_s)


def run_failing_command(*arguments):
    """Assert that the CLI exits with status 1 and prints exactly one error line, and return that line."""
    result = run_command(*arguments)
    assert result.returncode == 1, result.stderr
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    return line


@contextmanager
def run_in_background(*arguments, log_path):
    """Yield a running CLI process that writes its output to `log_path`."""
    with log_path.open("w") as log_file:
        process = subprocess.Popen([ACCLIMATE_EXECUTABLE, *map(str, arguments)], stdout=log_file, stderr=log_file)
    try:
        yield process
    finally:
        process.terminate()
        process.wait(30)


def make_detections(*rows):
    """Each row is (name, box) or (name, box, score). The default score is 1."""
    return Detections(
        names=[row[0] for row in rows], boxes=[row[1] for row in rows], scores=[(*row, 1)[2] for row in rows]
    )


def make_annotation(*rows, known_classes=SPEC.classes, source="user"):
    return Annotation(output=make_detections(*rows), known=known_classes, source=source)


def make_expert(*domain, version=0):
    return Expert(domain=domain, bundle=ModelBundle(graph=describe_blob(repr((domain, version)).encode()), spec=SPEC))


def make_manifest(*experts, device="cam", serial=1):
    return Manifest(device=device, serial=serial, probe=EMBEDDING_MODEL_BLOB, experts=experts)


def make_taxonomy(embeddings, version=1):
    """`embeddings` maps domains to 2-D points. The whitening matrix is the identity, so distances are Euclidean."""
    nodes = tuple(
        TaxonomyNode(domain=domain, frames=100, signature=embedding) for domain, embedding in embeddings.items()
    )
    return Taxonomy(
        version=version,
        dimensions=("time", "weather"),
        probe=EMBEDDING_MODEL_BLOB.sha256,
        whitening=np.eye(2, dtype="<f4").tobytes(),
        nodes=nodes,
    )
