"""The hub's checks for `acclimate doctor`: that the broker and the object store work, and isolate devices."""

import secrets
import socket
import time
from collections.abc import Iterator

import httpx

from acclimate.transport.mqtt_client import MqttClient
from acclimate.transport.tls import create_tls_context
from acclimate.utils.checks import CheckError, run_check
from cloud_hub.security import acl
from cloud_hub.security.broker_admin import CONNECT_TIMEOUT_S, BrokerAdmin
from cloud_hub.storage.object_store import MODELS, ObjectStore
from schemas.messages import CheckResult, ClockSync, Diagnosis
from schemas.topics import PREFIX, TOPIC_BY_MESSAGE_TYPE

BROKER_ADVICE = "Start the broker, and check host, port and ca in hub.broker."
ANONYMOUS_ADVICE = "Configure the broker's listener to require a client certificate."
ISOLATION_ADVICE = "Install the broker configuration and the ACL that `acclimate hub --prepare` writes, and reload it."
STORE_ADVICE = "Check the host names, keys and ca in hub.store, and keep the bucket private."


def run_checks(broker_admin: BrokerAdmin, mqtt_client: MqttClient, object_store: ObjectStore) -> list[CheckResult]:
    def check_connection() -> str:
        if not mqtt_client.connected.is_set():
            raise CheckError(f"the hub is not connected to {broker_admin.endpoint}")
        return f"the hub is connected to {broker_admin.endpoint}"

    return [
        run_check("broker", check_connection, BROKER_ADVICE),
        run_check("anonymous", lambda: _check_certificate_required(broker_admin), ANONYMOUS_ADVICE),
        run_check("isolation", lambda: _check_isolation(broker_admin, mqtt_client), ISOLATION_ADVICE),
        run_check("store", lambda: _check_object_store(object_store), STORE_ADVICE),
    ]


def _check_certificate_required(broker_admin: BrokerAdmin) -> str:
    endpoint = broker_admin.endpoint
    with socket.create_connection((endpoint.host, endpoint.port), CONNECT_TIMEOUT_S) as tcp_socket:
        try:
            tls_context = create_tls_context(broker_admin.trusted_cas)
            with tls_context.wrap_socket(tcp_socket, server_hostname=endpoint.host) as tls_socket:
                tls_socket.recv(1)
        except TimeoutError:
            raise CheckError("the broker accepts a client with no certificate") from None
        except OSError:
            pass
    return "the broker rejects a client with no certificate"


def _check_isolation(broker_admin: BrokerAdmin, hub_client: MqttClient) -> str:
    """Send a forbidden message and then an allowed one. Delivery is ordered, so the allowed one must arrive first."""
    device, other_device = acl.CHECK_DEVICE_NAMES
    uplink_topic = TOPIC_BY_MESSAGE_TYPE[Diagnosis]
    downlink_topic = TOPIC_BY_MESSAGE_TYPE[ClockSync]
    device_subscriptions = [downlink_topic.build_path(other_device), f"{PREFIX}/down/{device}/+"]
    observer_subscriptions = [uplink_topic.build_path(device), uplink_topic.build_path(other_device)]
    with (
        broker_admin.create_client(device, device_subscriptions) as device_client,
        broker_admin.create_client(acl.CHECK_OBSERVER_NAME, observer_subscriptions) as observer_client,
    ):
        if not all(client.connected.wait(CONNECT_TIMEOUT_S) for client in (device_client, observer_client)):
            raise CheckError("the broker rejects certificates from the hub's CA")
        for owner in other_device, device:
            hub_client.publish_message(owner, ClockSync(time=0))
            device_client.publish_message(owner, Diagnosis(id="check", checks=()))
        if next(_iterate_topic_owners(device_client)) != device:
            raise CheckError("one device can read another's messages")
        if next(_iterate_topic_owners(observer_client)) != device:
            raise CheckError("one device can publish as another")
    return "a device can neither read nor forge another's messages"


def _iterate_topic_owners(mqtt_client: MqttClient) -> Iterator[str]:
    deadline_s = time.monotonic() + CONNECT_TIMEOUT_S
    while time.monotonic() < deadline_s:
        if received := mqtt_client.receive_message(0.1):
            yield received.owner
    raise CheckError(f"a device cannot use its own topics: no message arrived within {CONNECT_TIMEOUT_S} s")


def _check_object_store(object_store: ObjectStore) -> str:
    data = secrets.token_bytes(32)
    sha256 = object_store.put_object(MODELS, data).sha256
    try:
        with httpx.Client(verify=create_tls_context(object_store.trusted_cas), trust_env=False) as client:
            if client.get(object_store.presign_url(sha256)).content != data:
                raise CheckError(f"a signed URL does not work at {object_store.public_endpoint}")
            if client.get(object_store.presign_url(sha256).partition("?")[0]).is_success:
                raise CheckError("the bucket allows anonymous reads")
    finally:
        object_store.delete_object(MODELS, sha256)
    return f"signed URLs work at {object_store.public_endpoint}, and unsigned URLs are rejected"
