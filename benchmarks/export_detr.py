"""Exports DETR with its post-processing: each image's best 20 detections, if they score 0.5.

The inputs are the images, and their heights and widths. A result has a row for each detection.
"""

import sys
import warnings

import torch
from fetch_models import import_timm


def export(path: str) -> None:
    import_timm()
    from transformers import DetrForObjectDetection

    class Detector(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = DetrForObjectDetection.from_pretrained(
                "facebook/detr-resnet-50", use_pretrained_backbone=False
            )

        def forward(self, images, sizes):
            found = self.network(pixel_values=images)
            classes = found.logits.softmax(-1)[..., :-1]  # the last class means no object
            scores, pairs = classes.flatten(1).topk(20)
            labels, queries = pairs % classes.shape[2], pairs // classes.shape[2]
            centres, extents = found.pred_boxes.split(2, -1)
            corners = torch.cat([centres - extents / 2, centres + extents / 2], -1)
            corners = corners * sizes.flip(1).repeat(1, 2)[:, None]
            boxes = corners.gather(1, queries[..., None].expand(-1, -1, 4))
            kept = scores > 0.5
            return kept.nonzero()[:, 0], scores[kept], labels[kept], boxes[kept]

    outputs = ["image", "scores", "labels", "boxes"]
    axes = {"images": {0: "batch", 2: "height", 3: "width"}, "sizes": {0: "batch"}}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            Detector().eval(),
            (torch.zeros(2, 3, 96, 128), torch.ones(2, 2)),
            path,
            input_names=list(axes),
            output_names=outputs,
            dynamic_axes=axes | {name: {0: "detections"} for name in outputs},
            opset_version=17,
            dynamo=False,
        )


if __name__ == "__main__":
    export(sys.argv[1])
