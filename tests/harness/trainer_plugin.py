"""A trainer plug-in that follows the documented API. Its weights are a serialized torch state dict."""

import io
from itertools import islice

import torch

from tests.harness.sample_models import SampleYolo, export_onnx


def load_network(weights):
    network = SampleYolo()
    network.load_state_dict(torch.load(io.BytesIO(weights)))
    return network


def serialize_network(network):
    torch.save(network.state_dict(), buffer := io.BytesIO())
    return buffer.getvalue()


def train(weights, work):
    """Assign the white boxes to the most frequent class in the labels, by swapping two output channels."""
    network = load_network(weights)
    annotations = [annotation for _, annotation in islice(work.frames(), 20)]
    class_names = [name for annotation in annotations for name in annotation.output.names]
    head = network.heads[0]
    target_channel = 4 + work.spec.classes.index(max(class_names, key=class_names.count))
    detecting_channel = int(head.weight[:, 0].argmax())
    for tensor in head.weight.data, head.bias.data:
        tensor[[detecting_channel, target_channel]] = tensor[[target_channel, detecting_channel]]
    work.progress(1)
    return serialize_network(network)


def export(weights):
    return export_onnx(load_network(weights)).SerializeToString()
