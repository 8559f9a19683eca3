"""A real stack that uses `tests.harness.tiny_models`, with methods for operator and device actions."""

import os
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from acclimate.transport.mqtt_client import MqttClient
from acclimate.utils import filesystem
from edge_agent.credentials import DeviceIdentity
from schemas.api import TrainingExample, UploadBatch
from schemas.messages import Alarm, DomainAssignment, Frame, FrameRequest, Presence
from schemas.topics import PREFIX
from tests.harness.stacks import run_empty_stack
from tests.harness.support import run_command, wait_for_message
from tests.harness.tiny_models import ANNOTATION, build_expert_graph, make_jpeg

GROUP = "default"


class Deployment:
    """A hub, its broker and its object store, which start and stop together."""

    def __init__(self, state_directory):
        self.state_directory = state_directory
        self._exit_stack = ExitStack()

    def start(self):
        self._exit_stack.enter_context(filesystem.lock_directory(self.state_directory / "hub", "hub"))
        self.stack = self._exit_stack.enter_context(run_empty_stack(self.state_directory))
        self.hub = self.stack.hub
        self.fleet = self._exit_stack.enter_context(self.stack.fleet)

    def stop(self):
        self._exit_stack.close()

    def run_command(self, *arguments):
        """Run the CLI on this deployment, assert that it succeeds, and return its standard output."""
        result = run_command(*arguments, "--dir", self.state_directory)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def push_expert(self, seed):
        """Push a root expert with random weights, and return its hash."""
        model_path = self.state_directory / "expert.onnx"
        model_path.write_bytes(build_expert_graph(seed))
        return self.fleet.push(model_path, now=True).expert.hash

    def upload_frames(self, domain, seeds):
        examples = [TrainingExample(jpeg=make_jpeg(domain, seed), annotation=ANNOTATION) for seed in seeds]
        batch = UploadBatch(examples=examples, held_out=False)
        self.hub.frame_pool.add_upload(self.hub.model_registry.groups[GROUP], "up", batch)

    def join_device(self, name, token=None):
        return DeviceIdentity(self.state_directory / name / "device", token or self.fleet.provision(name).get(name))

    @contextmanager
    def connect_device(self, name):
        """Yield an MQTT client that is connected with the credentials of the device `name`."""
        identity = self.join_device(name)
        subscriptions = [f"{PREFIX}/down/{name}/+"]
        with MqttClient("127.0.0.1", identity.credentials.broker.port, identity.tls, subscriptions) as mqtt_client:
            assert mqtt_client.connected.wait(30)
            yield mqtt_client
            mqtt_client.publish_message(name, Presence(status="stopped", boot="b"))

    def send_alarm_frames(self, name, domain, seeds):
        """Raise an alarm from the device `name`, upload one frame of `domain` for each seed, and return the JPEGs."""
        jpegs = [make_jpeg(domain, seed) for seed in seeds]
        alarm = Alarm(
            id=f"a{seeds[0]}",
            camera="main",
            reason="novel",
            domain=(),
            signature=(0,),
            probe=self.hub.model_registry.groups[GROUP].embedding_model.sha256,
            frames=len(jpegs),
        )
        with self.connect_device(name) as mqtt_client:
            mqtt_client.publish_message(name, alarm)
            request = wait_for_message(mqtt_client, FrameRequest).message
            for index, jpeg in enumerate(jpegs):
                mqtt_client.publish_message(name, Frame(request=request.id, index=index, jpeg=jpeg))
            assert wait_for_message(mqtt_client, DomainAssignment).message.domain == domain
        return jpegs

    def has_stored_bytes(self, content):
        """Return whether any hub file contains `content`. Skip MinIO's trash, which it empties every five minutes."""
        for directory, _, file_names in os.walk(self.state_directory / "hub"):
            for file_name in file_names if ".trash" not in directory else ():
                with suppress(FileNotFoundError):
                    if content in Path(directory, file_name).read_bytes():
                        return True
        return False

    def get_presence(self, name):
        return self.stack.get_device_status(name).presence
