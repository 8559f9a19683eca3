"""Tests that slow work does not delay messages, on one hub with real Mosquitto and MinIO."""

import secrets
import threading
from contextlib import contextmanager

import pytest

from cloud_hub.storage.object_store import ObjectStore
from schemas import messages
from tests.harness import tiny_models
from tests.harness.deployment import Deployment
from tests.harness.support import wait_for_message, wait_until
from tests.harness.tiny_models import NIGHT


@pytest.fixture(scope="module")
def deployment(state_directory):
    deployment = Deployment(state_directory)
    with tiny_models.use_tiny_models():
        deployment.start()
        try:
            deployment.push_expert(0)
            yield deployment
        finally:
            deployment.stop()


@contextmanager
def block_calls(owner, method_name):
    """Block all calls of a method until the context exits. Yield an event that the first call sets."""
    original_method = getattr(owner, method_name)
    call_started = threading.Event()
    released = threading.Event()

    def call_after_release(*arguments):
        call_started.set()
        released.wait()
        return original_method(*arguments)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(owner, method_name, call_after_release)
        try:
            yield call_started
        finally:
            released.set()


def make_alarm():
    alarm_id = secrets.token_hex(4)
    return messages.Alarm(
        id=alarm_id, camera="main", reason="novel", domain=(), signature=(0,), probe="0" * 64, frames=1
    )


def request_reply(mqtt_client, device, message, reply_type):
    mqtt_client.publish_message(device, message)
    return wait_for_message(mqtt_client, reply_type, timeout_s=10).message


def make_frame(request, seed):
    return messages.Frame(request=request.id, index=0, jpeg=tiny_models.make_jpeg(NIGHT, seed))


@pytest.mark.parametrize(("component", "seed"), [("decoder", 0), ("store", 10), ("database", 20)])
def test_blocked_component_does_not_delay_other_messages(deployment, component, seed):
    hub = deployment.hub
    blocked_method = {
        "decoder": (hub.frame_pool, "validate_image"),
        "store": (ObjectStore, "_open_client"),
        "database": (hub._engine.dialect, "do_execute"),
    }[component]
    uploader = f"{component}-uploader"
    other = f"{component}-other"
    with deployment.connect_device(uploader) as uploader_client, deployment.connect_device(other) as other_client:
        expert_hash = wait_until(lambda: hub.manifest_issuer.get_manifest(other)).experts[0].hash
        request = request_reply(other_client, other, answered_alarm := make_alarm(), messages.FrameRequest)
        assignment = request_reply(other_client, other, make_frame(request, seed), messages.DomainAssignment)
        request = request_reply(uploader_client, uploader, make_alarm(), messages.FrameRequest)

        with block_calls(*blocked_method) as call_started:
            uploader_client.publish_message(uploader, make_frame(request, seed + 1))
            assert call_started.wait(30)
            assert request_reply(other_client, other, messages.Presence(status="online", boot="b"), messages.ClockSync)
            url_request = messages.BlobUrlRequest(sha256=expert_hash)
            assert expert_hash in request_reply(other_client, other, url_request, messages.BlobUrl).url
            assert request_reply(other_client, other, answered_alarm, messages.DomainAssignment) == assignment
            new_alarm = make_alarm()
            assert request_reply(other_client, other, new_alarm, messages.FrameRequest).alarm == new_alarm.id

        assert wait_for_message(uploader_client, messages.DomainAssignment).message.domain == NIGHT
