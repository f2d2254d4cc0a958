"""Torchvision's detectors, with small backbones and random weights."""

from collections import OrderedDict
from functools import partial

import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.ops import MultiScaleRoIAlign

SIDE, CLASSES = 64, 4
SIZES = {"min_size": SIDE, "max_size": SIDE, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}


class Backbone(nn.Module):
    """Of a black image it makes zeros."""

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 32, 8, 8, bias=False), nn.Conv2d(32, 32, 2, 2, bias=False)
        self.out_channels = 32

    def forward(self, x):
        found = OrderedDict()
        found["0"] = self.fine(x).relu()
        found["1"] = self.coarse(found["0"])
        return found


def anchors():
    return AnchorGenerator(((16, 24), (32, 48)), ((1.0,),) * 2)


def pool(side):
    return MultiScaleRoIAlign(["0", "1"], side, 2, canonical_scale=24)


def two_stage(kind, **more):
    head, predictor = detection.faster_rcnn.TwoMLPHead(32 * 9, 16), detection.faster_rcnn.FastRCNNPredictor(16, CLASSES)
    parts = {"rpn_anchor_generator": anchors(), "box_roi_pool": pool(3), "box_head": head, "box_predictor": predictor}
    limits = {"rpn_post_nms_top_n_test": 20, "box_detections_per_img": 9, "box_score_thresh": 0.3}
    return kind(Backbone(), **SIZES, **parts, **limits, rpn_score_thresh=0.51, **more)


def mask_rcnn():
    head, predictor = (
        detection.mask_rcnn.MaskRCNNHeads(32, [8], 1),
        detection.mask_rcnn.MaskRCNNPredictor(8, 8, CLASSES),
    )
    return two_stage(detection.MaskRCNN, mask_roi_pool=pool(4), mask_head=head, mask_predictor=predictor)


def ssdlite():
    boxes = DefaultBoxGenerator([[2], [2]])
    head = detection.ssdlite.SSDLiteHead([32, 32], boxes.num_anchors_per_location(), CLASSES, nn.BatchNorm2d)
    backbone = Backbone()
    backbone.out_channels = [32, 32]
    limits = {"score_thresh": 0.3, "topk_candidates": 20, "detections_per_img": 9}
    return detection.ssd.SSD(backbone, boxes, (SIDE, SIDE), CLASSES, [0.0] * 3, [1.0] * 3, head, **limits)


def retinanet():
    limits = {"score_thresh": 0.55, "topk_candidates": 20, "detections_per_img": 9}
    return detection.RetinaNet(Backbone(), CLASSES, anchor_generator=anchors(), **SIZES, **limits)


DETECTORS = {
    "faster_rcnn": partial(two_stage, detection.FasterRCNN),
    "mask_rcnn": mask_rcnn,
    "ssdlite": ssdlite,
    "retinanet": retinanet,
}


def detector(name):
    """With scores that are spread out, and that are all below the thresholds for a black image."""
    torch.manual_seed(0)
    model = DETECTORS[name]().eval().requires_grad_(False)
    for label, weights in model.named_parameters():
        if label.endswith("bias"):
            weights.zero_()
        elif weights.dim() > 1:
            nn.init.kaiming_normal_(weights).mul_(0.2 if "bbox" in label else 1)
    return model


def images(seed):
    """None is for a black one."""
    shape = (3, 48, 56)
    return [torch.zeros(shape) if seed is None else torch.randn(shape, generator=torch.Generator().manual_seed(seed))]
