"""One network in both frameworks, for docs/tutorial.md."""


def in_paddle():
    import paddle

    return paddle.vision.models.mobilenet_v2(num_classes=10)


def in_torch():
    import timm

    return timm.create_model("mobilenetv2_100", num_classes=10)
