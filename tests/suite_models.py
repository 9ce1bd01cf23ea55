"""Small models of Paddle's vision suites, on PyTorch's side, with weights and images that are the same in every run."""

import json
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kit import SAMPLES, array, values

RECORDS = SAMPLES / "suites"
CLASSES = 5
# For each stage: in, middle and out channels, blocks, whether it shrinks, whether it is light, kernel size, layers.
STEM, STAGES = (
    [3, 8, 8],
    [
        [8, 8, 16, 1, False, False, 3, 2],
        [16, 8, 16, 1, True, False, 3, 2],
        [16, 8, 16, 2, True, True, 5, 2],
        [16, 8, 32, 1, True, True, 5, 2],
    ],
)
# For each block: kernel size, in and out channels, stride, whether it has squeeze and excitation.
TEXT_BLOCKS = [
    [[3, 16, 32, 1, False]],
    [[3, 32, 64, 1, False], [3, 64, 64, 1, False]],
    [[3, 64, 128, [2, 1], False], [3, 128, 128, 1, False]],
    [[3, 128, 256, [1, 2], False], [5, 256, 256, 1, False]],
    [[5, 256, 512, [2, 1], True], [5, 512, 512, 1, True], [5, 512, 512, [2, 1], False]],
]
TEXT_STRIDES = [[2, 1], [1, 2], [2, 1], [2, 1]]
WIDTH, QUERIES = 32, 12  # of the detection transformers


def weights(shapes, gain):
    """Paddle's tensors by their keys. The gain keeps an image's effect on the output from fading or exploding."""
    made = {}
    for key, shape in shapes.items():
        noise = values(shape, seed=zlib.crc32(key.encode()))
        if len(shape) > 1:
            inputs = shape[0] if len(shape) == 2 else np.prod(shape[1:])
            made[key] = noise * np.float32((1 if len(shape) == 2 else gain) / inputs**0.5)
        else:
            is_factor = key.endswith(("weight", "scale", "_variance"))
            made[key] = np.exp(noise / 8) if is_factor else noise / 8
        if key.endswith("stem1.lab.bias"):  # transformers pads the pooling after it with zeros, which must not win
            made[key] = np.abs(made[key])
    return made


def recorded(name):
    """The keys and shapes of the suite's model, and its outputs."""
    with np.load(RECORDS / f"{name}.npz") as record:
        return json.loads(record["shapes"].tobytes()), [record[key] for key in record if key != "shapes"]


def unmasked(output):
    """Without the -10000 of masked logits, beside which any error would look small."""
    return np.where(array(output) < -1000, 0, array(output))


def hgnet(**more):
    names = "in_channels mid_channels out_channels num_blocks downsample light_block kernel_size numb_of_layers"
    stages = {f"stage_{name}": list(column) for name, column in zip(names.split(), zip(*STAGES))}
    every = {"out_features": ["stage1", "stage2", "stage3", "stage4"], "hidden_sizes": stages["stage_out_channels"]}
    return {"model_type": "hgnet_v2", "stem_channels": STEM, **stages, **every, **more}


def detr(backbone, channels, **more):
    sizes = dict.fromkeys(["d_model", "encoder_hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"], WIDTH)
    return sizes | {
        "backbone_config": backbone,
        "encoder_in_channels": channels,
        "decoder_in_channels": [WIDTH] * 3,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 4,
        "decoder_layers": 2,
        "num_queries": QUERIES,
        "num_labels": CLASSES,
        **more,
    }


def resnet(kind, depths, sizes):
    backbone = {"model_type": "rt_detr_resnet", "layer_type": kind, "depths": depths, "hidden_sizes": sizes}
    return backbone | {"out_indices": [2, 3, 4]}, sizes[1:]


def lcnet_v3(scale, **more):
    return {"model_type": "pp_lcnet_v3", "scale": scale, "divisor": 16, "out_indices": [2, 3, 4, 5], **more}


def intraclass_block():
    settings = {"reduce_channel": [1, 1, 0], "return_channel": [1, 1, 0]}
    for name, size in (("long", 7), ("mid", 5), ("short", 3)):
        for kind, kernel in (
            ("vertical_long_to_small_conv", [size, 1]),
            ("horizontal_small_to_long_conv", [1, size]),
            ("symmetric_conv_long", [size, size]),
        ):
            settings[f"{kind}_{name}ratio"] = [kernel, 1, [each // 2 for each in kernel]]
    return settings


def transformers(class_name, **settings):
    def build():
        import transformers

        kind = getattr(transformers, class_name)
        return kind(kind.config_class(**json.loads(json.dumps(settings))))

    return build


def timm(name):
    def build():
        from tiny import import_timm

        return import_timm().create_model(name, num_classes=CLASSES)

    return build


class Case(NamedTuple):
    recipe: str
    build: Callable
    outputs: tuple[str, ...] = ()  # of a transformers model
    gain: float = 1.4
    size: tuple[int, int] = (64, 64)

    def images(self, seed=0):
        return values((1, 3, *self.size), seed=seed)

    def run(self, model):
        import torch

        for name, layer in model.named_modules():
            if "svtr_block" in name and isinstance(layer, torch.nn.LayerNorm):
                layer.eps = 1e-5  # PaddleOCR's
        with torch.no_grad():
            result = model.eval()(torch.tensor(self.images()))
        found = [result[name] for name in self.outputs] or [result]
        return [unmasked(each[-1] if isinstance(each, tuple) else each) for each in found]


_LOGITS, _MAP, _BOXES = ("logits",), ("last_hidden_state",), ("logits", "pred_boxes")
_TEXT = {"hidden_size": 16, "head_out_channels": 16, "mlp_ratio": 2.0}
_LAST_THREE = {"out_features": ["stage2", "stage3", "stage4"]}
DOCLAYOUT = detr(hgnet(), [16, 16, 32], mask_feature_channels=[8, 8], x4_feat_dim=16, global_pointer_head_size=16)

CASES = {
    "lcnet": Case(
        "paddleclas", transformers("PPLCNetForImageClassification", scale=0.25, num_labels=CLASSES), _MAP, 1.75
    ),
    "hgnet_v2": Case(
        "paddleclas",
        transformers("HGNetV2ForImageClassification", **hgnet(use_learnable_affine_block=True, num_labels=32)),
        _LOGITS,
    ),
    "hgnet_v2_backbone": Case("paddleclas", transformers("HGNetV2Backbone", **hgnet()), ("feature_maps",)),
    "timm_lcnet": Case("paddleclas-timm", timm("lcnet_050"), gain=1.75),
    "timm_lcnet_v2": Case("paddleclas-timm", timm("lcnetv2_small")),
    "timm_hgnet": Case("paddleclas-timm", timm("hgnet_tiny")),
    "timm_hgnet_v2": Case("paddleclas-timm", timm("hgnetv2_b0")),
    "mobile_det": Case("paddleocr", transformers("PPOCRV5MobileDetForObjectDetection"), _MAP, 0.55, (32, 64)),
    "server_det": Case(
        "paddleocr",
        transformers(
            "PPOCRV5ServerDetForObjectDetection",
            backbone_config=hgnet(),
            neck_out_channels=32,
            intraclass_block_config=intraclass_block(),
            scale_factor_list=[1, 2, 4, 8],
            kernel_list=[3, 2, 2],
        ),
        _MAP,
        0.9,
        (32, 64),
    ),
    "mobile_rec": Case(
        "paddleocr",
        transformers(
            "PPOCRV5MobileRecForTextRecognition", backbone_config=lcnet_v3(0.25, block_configs=TEXT_BLOCKS), **_TEXT
        ),
        _MAP,
        0.6,
        (48, 64),
    ),
    "server_rec": Case(
        "paddleocr",
        transformers(
            "PPOCRV5ServerRecForTextRecognition",
            backbone_config=hgnet(
                stage_downsample=[True] * 4, stem_strides=[2, 1, 1, 1, 1], stage_downsample_strides=TEXT_STRIDES
            ),
            **_TEXT,
        ),
        _MAP,
        size=(48, 64),
    ),
    "rt_detr": Case(
        "paddledetection", transformers("RTDetrForObjectDetection", **detr(hgnet(**_LAST_THREE), [16, 16, 32])), _BOXES
    ),
    "rt_detr_r18": Case(
        "paddledetection",
        transformers(
            "RTDetrForObjectDetection",
            **detr(*resnet("basic", [2, 2, 2, 2], [64, 128, 256, 512]), hidden_expansion=0.5),
        ),
        _BOXES,
    ),
    "rt_detr_r50": Case(
        "paddledetection",
        transformers("RTDetrForObjectDetection", **detr(*resnet("bottleneck", [3, 4, 6, 3], [256, 512, 1024, 2048]))),
        _BOXES,
    ),
    "rt_detr_r101": Case(
        "paddledetection",
        transformers("RTDetrForObjectDetection", **detr(*resnet("bottleneck", [3, 4, 23, 3], [256, 512, 1024, 2048]))),
        _BOXES,
        1.0,
    ),
    "doclayout_v3": Case(
        "paddledetection", transformers("PPDocLayoutV3ForObjectDetection", **DOCLAYOUT), (*_BOXES, "order_logits")
    ),
}
