"""Small models with the output layouts of users' exports, and with fixed weights that detect white boxes."""

import io
import warnings

import onnx
import torch
import torchvision
from torch import nn

YOLO_METADATA = {"names": "{0: 'dog', 1: 'Car', 2: 'pedestrian'}", "stride": "32"}
# The size of the box that `support.make_box_image` draws.
BOX_WIDTH = 50
BOX_HEIGHT = 40


class SampleYolo(nn.Module):
    """The finest level scores the class Car by the white fraction of a box's area. The other levels detect nothing."""

    def __init__(self, layout="yolov8", nms=None, channel_count=3):
        super().__init__()
        torch.manual_seed(0)
        self.layout = layout
        self.nms = nms
        self.stem = nn.Conv2d(channel_count, 4, (BOX_HEIGHT, BOX_WIDTH), 8, (16, 21))
        self.down = nn.Conv2d(4, 4, 3, 2, 1)
        self.middle = nn.ModuleList(nn.Conv2d(4, 4, 3, 1, 1) for _ in range(3))
        self.heads = nn.ModuleList(nn.Conv2d(4, 7, 1) for _ in range(3))
        self.pool = nn.MaxPool2d(1)
        with torch.no_grad():
            self.stem.weight[0] = 1 / (channel_count * BOX_WIDTH * BOX_HEIGHT)
            self.stem.bias[0] = 0
            self.middle[0].weight[0] = 0
            self.middle[0].bias[0] = 0
            self.middle[0].weight[0, 0, 1, 1] = 1
            for head in self.heads:
                head.weight *= 0.01
                head.bias[:4] = 0
                head.bias[4:] = -8 + torch.rand(3) / 10
            self.heads[0].weight[5, 0] = 30
            self.heads[0].bias[5] = -24

    def forward(self, images):
        feature_maps = [self.pool(self.stem(images))]
        feature_maps += [self.down(feature_maps[0]), self.down(self.down(feature_maps[0]))]
        level_outputs = [
            head(middle(feature_map).relu()).flatten(2)
            for head, middle, feature_map in zip(self.heads, self.middle, feature_maps, strict=True)
        ]
        raw_output = torch.cat(level_outputs, 2)
        grids = (
            torch.meshgrid(*(torch.arange(side) for side in feature_map.shape[2:]), indexing="ij")
            for feature_map in feature_maps
        )
        cell_centers = torch.cat(
            [(torch.stack(grid[::-1]).flatten(1) + 0.5) * 8 * 2**level for level, grid in enumerate(grids)], 1
        )
        centers = raw_output[:, :2] + cell_centers
        sizes = raw_output[:, 2:4] + torch.tensor([[BOX_WIDTH], [BOX_HEIGHT]])
        scores = raw_output[:, 4:].sigmoid()
        corners = torch.cat([centers - sizes / 2, centers + sizes / 2], 1)
        if self.layout == "yolov5":
            return (
                torch.cat([centers, sizes, scores.amax(1, keepdim=True).sqrt(), scores.sqrt()], 1)
                .repeat(1, 1, 3)
                .transpose(1, 2)
            )
        if self.nms == "hidden":  # No tensor before the NMS contains both the boxes and the scores.
            best_scores, class_indices = scores[0].max(0)
            selected = torchvision.ops.nms(corners[0].T, best_scores, 0.45)
            columns = [corners[0].T[selected], best_scores[selected, None], class_indices[selected, None].float()]
            return torch.cat(columns, 1)[None]
        rows = torch.cat([corners, scores] if self.nms == "corners" else [centers, sizes, scores], 1)
        if not self.nms:
            return rows
        best_scores, class_indices = rows[0, 4:].max(0)
        selected = torchvision.ops.nms(rows[0, :4].T, best_scores, 0.45)
        columns = [rows[0, :4].T[selected], best_scores[selected, None], class_indices[selected, None].float()]
        return torch.cat(columns, 1)[None]


def export_onnx(network, shape=(1, 3, 128, 128), metadata=YOLO_METADATA, dynamic=False, dtype=torch.float32, opset=17):
    options = {"dynamic_axes": {"images": {0: "batch", 2: "height", 3: "width"}}} if dynamic else {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example_input = torch.zeros(shape, dtype=dtype)
        buffer = io.BytesIO()
        torch.onnx.export(
            network.eval(),
            (example_input,),
            buffer,
            input_names=["images"],
            opset_version=opset,
            dynamo=False,
            **options,
        )
    model = onnx.load_from_string(buffer.getvalue())
    onnx.helper.set_model_props(model, metadata)
    return model
