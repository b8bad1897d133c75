"""Today's vision architectures in small configurations, and their export from PyTorch."""

import warnings

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn

ARCHITECTURES = {}
"""By name: the function that makes the module, and its input's shape."""

EXPORTERS = ("torchscript", "dynamo")


def architecture(*shape):
    def register(make):
        ARCHITECTURES[make.__name__] = make, shape
        return make

    return register


def _timm(name, **options):
    return pytest.importorskip("timm").create_model(name, num_classes=10, **options)


def _torchvision():
    return pytest.importorskip("torchvision").models


class Fields(nn.Module):
    """A model that gives a mapping, as one that gives some of its values."""

    def __init__(self, model, *names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, x):
        results = self.model(x)
        return tuple(results[name] for name in self.names)


@architecture(2, 3, 64, 64)
def convnext():
    return _timm("convnext_atto", depths=(1, 1, 1, 1), dims=(16, 32, 48, 64), conv_mlp=False, ls_init_value=0.5)


@architecture(2, 3, 64, 64)
def efficientnet():
    module = _torchvision().efficientnet
    stages = [(1, 3, 1, 16, 8, 1), (6, 3, 2, 8, 24, 2), (6, 5, 2, 24, 40, 1)]
    return module.EfficientNet([module.MBConvConfig(*stage) for stage in stages], 0.2, num_classes=10)


@architecture(2, 3, 64, 64)
def mobilenet_v3():
    module = _torchvision().mobilenetv3
    blocks = [(16, 3, 16, 16, True, "RE", 2), (16, 3, 72, 24, False, "RE", 2), (24, 5, 96, 24, True, "HS", 1)]
    return module.MobileNetV3([module.InvertedResidualConfig(*block, 1, 1.0) for block in blocks], 64, 10)


@architecture(2, 3, 64, 64)
def regnet():
    module = _torchvision().regnet
    return module.RegNet(module.BlockParams([1, 2], [24, 48], [8, 8], [1.0, 1.0], [2, 2], 0.25), num_classes=10)


@architecture(2, 3, 64, 64)
def shufflenet_v2():
    return _torchvision().ShuffleNetV2([2, 2, 2], [24, 116, 48, 96, 64], num_classes=10)


@architecture(2, 3, 64, 64)
def densenet():
    return _torchvision().DenseNet(8, (2, 3), 16, num_classes=10)


@architecture(1, 3, 65, 81)
def deeplab_v3():
    models = _torchvision()
    resnet = models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1])
    backbone = models._utils.IntermediateLayerGetter(resnet, {"layer2": "out"})
    pyramid = models.segmentation.deeplabv3.ASPP(128, (2, 4, 12), 32)
    head = nn.Sequential(pyramid, _block(32, 32), nn.Conv2d(32, 5, 1))
    return Fields(models.segmentation.DeepLabV3(backbone, head), "out")


def _block(inputs, outputs, activation=nn.ReLU, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), activation())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([_block(3, 8), _block(8, 16), _block(16, 32)])
        self.grow = nn.ModuleList([nn.ConvTranspose2d(32, 16, 2, 2), nn.Upsample(None, 2, "bilinear", True)])
        self.up = nn.ModuleList([_block(32, 16), _block(24, 8)])
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        maps = [self.down[0](x)]
        for block in self.down[1:]:
            maps.append(block(torch.max_pool2d(maps[-1], 2)))
        x = maps.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([maps.pop(), grow(x)], 1))
        return self.head(x)


@architecture(2, 3, 32, 48)
def unet():
    return UNet()


@architecture(2, 3, 64, 64)
def vit():
    return _timm("vit_tiny_patch16_224", img_size=64, embed_dim=64, depth=2, num_heads=2)


@architecture(2, 3, 64, 64)
def vit_torchvision():
    return _torchvision().VisionTransformer(64, 16, 2, 2, 64, 128, num_classes=10)


@architecture(2, 3, 64, 64)
def swin():
    sizes = {"img_size": 64, "window_size": 4, "embed_dim": 32, "depths": (2, 2), "num_heads": (2, 4)}
    return _timm("swin_tiny_patch4_window7_224", **sizes)


@architecture(2, 3, 48, 64)
def swin_torchvision():
    return _torchvision().SwinTransformer([4, 4], 32, [2, 2], [2, 4], [4, 4], num_classes=10)


@architecture(2, 3, 42, 70)
def dinov2():
    """The picture's size is not the one that the position embeddings have, so they are resized."""
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=64, num_hidden_layers=2, num_attention_heads=2, image_size=56)
    return Fields(transformers.Dinov2Model(config), "last_hidden_state")


@architecture(2, 3, 64, 96)
def detr():
    transformers = pytest.importorskip("transformers")
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 32, 48], depths=[1, 1, 1], out_features=["stage3"]
    )
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    halves = {f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in sizes.items()}
    defaults = {"use_timm_backbone": False, "use_pretrained_backbone": False, "backbone": None}
    config = transformers.DetrConfig(backbone_config=backbone, d_model=32, num_queries=10, **halves, **defaults)
    return Fields(transformers.DetrForObjectDetection(config), "logits", "pred_boxes")


class AnchorFreeHead(nn.Module):
    """As YOLOv8's: each side of a box is the mean of a distribution over bins, measured from its cell's centre."""

    BINS, CLASSES = 16, 5

    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(_block(inputs, 16, nn.SiLU, 2) for inputs in (3, 16, 16))
        self.heads = nn.ModuleList(nn.Conv2d(16, 4 * self.BINS + self.CLASSES, 1) for _ in self.stages)
        self.mean = nn.Conv2d(self.BINS, 1, 1, bias=False)

    def forward(self, x):
        rows, centres, strides = [], [], []
        for level, (stage, head) in enumerate(zip(self.stages, self.heads, strict=True), 1):
            x = stage(x)
            rows.append(head(x).flatten(2))
            down, across = torch.meshgrid(torch.arange(x.shape[2]), torch.arange(x.shape[3]), indexing="ij")
            centres.append(torch.stack([across, down]).flatten(1) + 0.5)
            strides.append(torch.full_like(centres[-1][:1], 2**level))
        bins, scores = torch.cat(rows, 2).split([4 * self.BINS, self.CLASSES], 1)
        before, after = self.mean(bins.unflatten(1, (4, -1)).transpose(1, 2).softmax(1)).squeeze(1).chunk(2, 1)
        boxes = torch.cat([torch.cat(centres, 1) + (after - before) / 2, before + after], 1)
        return torch.cat([boxes * torch.cat(strides, 1), scores.sigmoid()], 1)


@architecture(2, 3, 32, 48)
def yolo_v8_head():
    return AnchorFreeHead()


class Crnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(_block(1, 8), nn.MaxPool2d(2), _block(8, 16), nn.MaxPool2d((8, 2)))
        self.lstm, self.letters = nn.LSTM(16, 24, 2, bidirectional=True), nn.Linear(48, 37)

    def forward(self, x):
        return self.letters(self.lstm(self.features(x).squeeze(2).permute(2, 0, 1))[0]).log_softmax(2)


@architecture(2, 1, 16, 24)
def crnn():
    return Crnn()


def seeded(name):
    """The module and an input. Fresh weights hide faults (zero biases, faint attention), so they are all drawn anew."""
    make, shape = ARCHITECTURES[name]
    torch.manual_seed(0)
    module = make().eval()
    with torch.no_grad():
        for label, weights in module.named_parameters():
            if weights.dim() > 1:
                weights.normal_(0, weights[0].numel() ** -0.5)
            else:
                weights.normal_(float(label.endswith("weight")), 0.2)
    return module, torch.randn(shape)


def export(module, x, path, exporter, opset=None, free=()):
    """`free` lists the input's axes that may have any size."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if exporter == "dynamo":
            pytest.importorskip("onnxscript")
            sizes = {"dynamic_shapes": (dict.fromkeys(free, torch.export.Dim.DYNAMIC),)}
        else:
            sizes = {"dynamic_axes": {"x": {axis: f"size{axis}" for axis in free}}}
        torch.onnx.export(
            module.eval(),
            (x,),
            path,
            input_names=["x"],
            dynamo=exporter == "dynamo",
            opset_version=opset,
            verbose=False,
            **(sizes if free else {}),
        )
    return path
