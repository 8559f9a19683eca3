"""A real stack in the test process, optionally with a small trained detector and real agents."""

import threading
from contextlib import ExitStack, contextmanager

import onnx
from onnx import numpy_helper

from acclimate import Fleet
from acclimate.datasets.dataset import BoxLabels, Dataset, DatasetItem
from acclimate.media.images import encode_jpeg
from cloud_hub import server
from cloud_hub.settings import DEFAULT_PRETRAINED_TEACHERS, HubSettings
from deploy.services.local_stack import run_local_servers
from edge_agent import Agent
from edge_agent.settings import AgentSettings
from tests.harness.support import make_box_image, wait_until

FAST_SETTINGS = {
    "rollout": {"soak_s": 0.5, "max_slowdown": 20},
    "pool": {"audit_frames": 0},
    "teacher": {"side": 128, "detect": DEFAULT_PRETRAINED_TEACHERS["detect"]},  # A configured teacher needs no fitting.
}
# The margin makes the labeler always abstain, so every frame is in the root domain.
SINGLE_DOMAIN_DIMENSIONS = [{"name": "time", "values": ["day", "night"], "margin": 1000}]


class Stack:
    """A hub and a client. `start` and `stop` affect only the hub, not `servers`."""

    def __init__(self, state_directory, servers):
        self.state_directory = state_directory
        self.servers = servers
        self._exit_stack = ExitStack()
        self.start()
        self.fleet = Fleet(state_directory, user="ada")

    def start(self):
        self.hub = self._exit_stack.enter_context(
            server.serve_hub(self.servers.hub_directory, self.servers.settings, self.servers.authority)
        )

    def stop(self):
        self._exit_stack.close()

    def get_device_status(self, name):
        return next(device for device in self.fleet.status().devices if device.name == name)

    def write_modified_expert(self, name, edge_bias=0.0):
        """Save the first expert with a different hash, and return the path. Positive `edge_bias` enlarges its boxes."""
        model = onnx.load_from_string(self.first_expert_graph)
        model.doc_string = name
        bias = next(initializer for initializer in model.graph.initializer if initializer.name == "edges.bias")
        bias.raw_data = (numpy_helper.to_array(bias) + edge_bias).astype("f4").tobytes()
        onnx.save(model, path := self.state_directory / f"{name}.onnx")
        return path

    @contextmanager
    def run_agent(self, name, state_directory=None, **settings):
        """Yield an agent that continuously processes frames, and that has its last result in `latest_result`."""
        token = self.fleet.provision(name).get(name)
        stop_event = threading.Event()
        with Agent(
            state_directory or self.state_directory / name, token, AgentSettings(threads=1, **settings)
        ) as agent:

            def feed_frames():
                while not stop_event.wait(0.05):
                    agent.latest_result = agent.process(make_box_image(1000)[0])

            agent.latest_result = None
            camera_thread = threading.Thread(target=feed_frames)
            camera_thread.start()
            try:
                wait_until(lambda: agent.latest_result)
                yield agent
            finally:
                stop_event.set()
                camera_thread.join()


@contextmanager
def run_empty_stack(state_directory, **settings):
    overrides = {"dimensions": SINGLE_DOMAIN_DIMENSIONS} | FAST_SETTINGS | settings
    with run_local_servers(state_directory, HubSettings.load_settings(state_directory, **overrides)) as servers:
        stack = Stack(state_directory, servers)
        try:
            yield stack
        finally:
            stack.stop()


def make_box_dataset(image_count=120):
    items = [
        DatasetItem(encode_jpeg(image), BoxLabels([("car", box)]))
        for image, box in map(make_box_image, range(image_count))
    ]
    return Dataset(items, ("car",))


@contextmanager
def run_trained_stack(state_directory):
    with run_empty_stack(state_directory) as stack:
        (stack.first_expert,) = stack.fleet.train(make_box_dataset(), size=128, steps=60)
        stack.first_expert_graph = stack.fleet.pull_model("root")
        assert stack.first_expert.validation.score > 0.9
        yield stack
