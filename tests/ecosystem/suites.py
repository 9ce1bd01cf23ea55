"""The models of suite_models.py in their makers' Paddle code. Run this file to write tests/samples/suites again."""

import importlib
import json
import os
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import paddle

import suite_models as small
import xframe_ckpt as xc
from kit import ROOT
from suite_models import CASES, CLASSES, QUERIES, STAGES, STEM, WIDTH

LIBRARIES = ROOT / ".venv-suites"
sys.path.append(str(LIBRARIES))
os.environ.setdefault("PADDLE_PDX_CACHE_HOME", str(LIBRARIES / "cache"))  # not in the home folder
_ROOTS = {"paddlex": LIBRARIES / "paddlex-3.4.3" / "paddlex", "new_paddlex": LIBRARIES / "paddlex"}
_STAGES = {f"stage{number}": stage for number, stage in enumerate(STAGES, 1)}


def module_alone(name, *beside):
    """Without the __init__ files of its packages, or of those `beside` it, which import whole toolkits."""
    for top, *parts in (package.split(".") for package in (name.rpartition(".")[0], *beside)):
        for depth in range(len(parts) + 1):
            if (package := ".".join([top, *parts[:depth]])) not in sys.modules:
                sys.modules[package] = types.ModuleType(package)
                sys.modules[package].__path__ = [str(_ROOTS.get(top, LIBRARIES / top).joinpath(*parts[:depth]))]
    return importlib.import_module(name)


def clas(name):
    return module_alone(f"paddleclas.ppcls.arch.backbone.legendary_models.{name}", "paddleclas.ppcls.utils")


def paddlex(top, task, name):
    beside = (f"{top}.inference.models.{package}" for package in ("common", "image_classification"))
    return module_alone(f"{top}.inference.models.{task}.modeling.{name}", *beside)


def trainable(task, name):
    """PaddleX 3.4 has PaddleOCR's and PaddleDetection's layers under the names that those suites save."""
    return paddlex("paddlex", task, name)


class Chain(paddle.nn.Layer):
    """Named layers that run in turn, as in the suites' own top-level classes."""

    def __init__(self, **layers):
        super().__init__()
        for name, layer in layers.items():
            self.add_sublayer(name, layer)

    def forward(self, x):
        for layer in self.children():
            x = layer(x)
        return x


def hgnet_v2(**settings):
    return clas("pp_hgnet_v2").PPHGNetV2(_STAGES, STEM, **settings)


def hgnet_v2_backbone():
    model = hgnet_v2(class_expand=32, class_num=CLASSES)
    return model, Chain(stem=model.stem, stages=paddle.nn.Sequential(*model.stages))


def detector(size, **settings):
    module = trainable("text_detection", f"pp_ocrv5_{size}_det")
    config = getattr(module, f"PPOCRV5{size.title()}DetConfig")(**settings)
    model = getattr(module, f"PPOCRV5{size.title()}Det")(config)
    model.head.thresh = type(model.head.binarize)(config.neck_out_channels, [3, 2, 2], False)  # as PaddleOCR has
    return Chain(backbone=model.backbone, neck=model.neck, head=model.head)


def recogniser(backbone):
    neck = {"name": "svtr", "dims": 16, "hidden_dims": 16, "depth": 2, "kernel_size": [1, 3], "use_guide": True}
    heads = [{"CTCHead": {"Neck": neck, "Head": {}}}, {"NRTRHead": {"nrtr_dim": 32, "num_decoder_layers": 1}}]
    head = trainable("text_recognition", "pp_ocrv5_rec_modules.rec_multi_head").MultiHead(
        backbone.out_channels, {"CTCLabelDecode": 16, "NRTRLabelDecode": 19}, head_list=heads
    )
    return Chain(backbone=backbone, head=head)


def mobile_rec():
    blocks = {f"blocks{number}": group for number, group in enumerate(small.TEXT_BLOCKS, 2)}
    return recogniser(trainable("text_recognition", "pp_ocrv5_rec_modules.rec_lcnetv3").PPLCNetV3(blocks, 0.25))


def server_rec():
    stages = {name: [*s[:4], True, *s[5:], stride] for (name, s), stride in zip(_STAGES.items(), small.TEXT_STRIDES)}
    module = trainable("text_recognition", "pp_ocrv5_rec_modules.rec_pphgnetv2")
    return recogniser(module.PPHGNetV2(stages, STEM, text_rec=True, class_expand=8, class_num=CLASSES))


def rt_detr(depth=None, expansion=1.0):
    encoder, decoder, hgnet = (
        trainable("object_detection", f"rtdetrl_modules.{name}")
        for name in ("hybrid_encoder", "rtdetr_transformer", "hgnet_v2")
    )
    if depth:
        backbone = module_alone("ppdet.modeling.backbones.resnet").ResNet(depth, variant="d", return_idx=[1, 2, 3])
    else:
        hgnet.PPHGNetV2.arch_configs["small"] = {"stem_channels": STEM, "stage_config": _STAGES}
        backbone = hgnet.PPHGNetV2("small")
    neck = encoder.HybridEncoder(
        [shape.channels for shape in backbone.out_shape],
        hidden_dim=WIDTH,
        encoder_layer=encoder.TransformerLayer(WIDTH, 4, WIDTH, activation="gelu"),
        expansion=expansion,
    )
    transformer = decoder.RTDETRTransformer(
        CLASSES,
        WIDTH,
        QUERIES,
        backbone_feat_channels=[WIDTH] * 3,
        nhead=4,
        num_decoder_layers=2,
        dim_feedforward=WIDTH,
        learnt_init_query=False,
    )
    model = Chain(backbone=backbone, neck=neck, transformer=transformer)

    def run(images):
        boxes, logits, *_ = model({"image": images} if depth else images)
        return logits[-1], boxes[-1]

    return model, run


def by_paddlex(path, model_name):
    """What PaddleX's own converter makes of a file for transformers."""
    converter = module_alone("new_paddlex.modules.base.weight_converter")
    job = {"input_path": str(path), "output_dir": "unused"}
    settings = types.SimpleNamespace(Global=types.SimpleNamespace(model=model_name), Pdparams2safetensors=job)
    return converter.WeightConverter(settings)._convert_weights(*converter._MODEL_REGISTRY[model_name])


def doclayout_v3(state):
    """No package has its training code. PaddleX's converter takes the suite's names to PaddleX's own Paddle class."""
    module = paddlex("new_paddlex", "object_detection", "pp_doclayout_v3")
    model = module.PPDocLayoutV3(module.PPDocLayoutV3Config(**small.DOCLAYOUT))
    with tempfile.TemporaryDirectory() as folder:
        paddle.save(state, f"{folder}/a.pdparams")
        made = by_paddlex(f"{folder}/a.pdparams", "PP-DocLayoutV3")
    assert sorted(made) == sorted(model.get_hf_state_dict())
    linear = model.get_transpose_weight_keys()
    model.set_hf_state_dict({key: value.T if key in linear else value for key, value in made.items()})
    model.eval()

    def run(images):
        result = model.model(images)
        return [
            result[name][:, -1] for name in ("intermediate_logits", "intermediate_reference_points", "out_order_logits")
        ]

    return run


_SERVER = {"stem_channels": STEM, "stage_config": {name: [*stage, 2] for name, stage in _STAGES.items()}}
_MODELS = {
    "lcnet": lambda: clas("pp_lcnet").PPLCNet_x0_25(class_num=CLASSES),
    "hgnet_v2": lambda: hgnet_v2(use_lab=True, use_last_conv=False, class_num=32),
    "hgnet_v2_backbone": hgnet_v2_backbone,
    "timm_lcnet": lambda: clas("pp_lcnet").PPLCNet_x0_5(class_num=CLASSES, dropout_prob=0),
    "timm_lcnet_v2": lambda: clas("pp_lcnet_v2").PPLCNetV2(0.75, [2, 2, 4, 2], class_num=CLASSES),
    "timm_hgnet": lambda: clas("pp_hgnet").PPHGNet_tiny(class_num=CLASSES),
    "timm_hgnet_v2": lambda: clas("pp_hgnet_v2").PPHGNetV2_B0(class_num=CLASSES),
    "mobile_det": lambda: detector("mobile"),
    "server_det": lambda: detector("server", backbone=_SERVER, neck={"out_channels": 32}),
    "mobile_rec": mobile_rec,
    "server_rec": server_rec,
    "rt_detr": rt_detr,
    "rt_detr_r18": lambda: rt_detr(18, 0.5),
    "rt_detr_r50": lambda: rt_detr(50),
    "rt_detr_r101": lambda: rt_detr(101),
}


def build(name):
    """The suite's model, and the function that runs it."""
    made = _MODELS[name]()
    model, run = made if isinstance(made, tuple) else (made, made)
    model.eval()
    return model, run


def outputs(run, images):
    with paddle.no_grad():
        result = run(paddle.to_tensor(images))
    return [small.unmasked(each) for each in (result if isinstance(result, list | tuple) else [result])]


def with_weights(name):
    """The keys and shapes of the suite's model, and a function that runs it with the tests' weights."""
    case = CASES[name]
    if name == "doclayout_v3":
        with tempfile.TemporaryDirectory() as folder:  # only the names, which the converter then has to accept
            path = xc.convert(case.build(), Path(folder) / "a.pdparams", recipe=case.recipe).path
            shapes = {key: list(tensor.shape) for key, tensor in xc.open(path).items()}
        return shapes, doclayout_v3(small.weights(shapes, case.gain))
    model, run = build(name)
    shapes = {key: list(tensor.shape) for key, tensor in model.state_dict().items()}
    assert model.set_state_dict(small.weights(shapes, case.gain)) == ([], [])
    return shapes, run


if __name__ == "__main__":
    small.RECORDS.mkdir(exist_ok=True)
    for name in sys.argv[1:] or CASES:
        shapes, run = with_weights(name)
        text = np.frombuffer(json.dumps(shapes).encode(), np.uint8)
        np.savez_compressed(small.RECORDS / f"{name}.npz", *outputs(run, CASES[name].images()), shapes=text)
