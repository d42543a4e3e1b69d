"""Small, randomly initialised networks of the architectures that people deploy.

    case = ARCHITECTURES["bert"]()
    torch.export.export(case.module, case.inputs[0], dynamic_shapes=case.dynamic_shapes())

Those of `transformers` are built from their configurations, so nothing is downloaded.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import torch
import transformers
from torch import nn

BATCHES = 2, 3
WORDS = 50
TEXT_AXES, IMAGE_AXES = {0: "batch", 1: "tokens"}, {0: "batch", 2: "height", 3: "width"}
ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


@dataclass
class Case:
    module: nn.Module  # in eval mode. It takes tensors in order, and gives a tuple of them.
    inputs: list[tuple[torch.Tensor, ...]]  # for each batch and size; export with the first
    free: dict[str, dict[int, str]]  # by input, in order: the names of its free axes

    def dynamic_shapes(self):
        """For `torch.export`, which then finds out what the module requires of each length."""
        shapes = torch.export.ShapesCollection()
        for x, axes in zip(self.inputs[0], self.free.values(), strict=True):
            shapes[x] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
        return shapes.dynamic_shapes(self.module, self.inputs[0])


ARCHITECTURES: dict[str, Callable[[], Case]] = {}


def architecture(make):
    def seeded():
        torch.manual_seed(0)
        return make()

    return ARCHITECTURES.setdefault(make.__name__, seeded)


def case(module: nn.Module, example: Callable, sizes: Sequence, **free: dict[int, str]) -> Case:
    inputs = [example(batch, size) for size, batch in product(sizes, BATCHES)]
    return Case(as_if_trained(module), [*inputs, example(1, sizes[-1])], free)


@torch.no_grad()
def as_if_trained(module: nn.Module) -> nn.Module:
    """Fresh weights of 0 and 1, and tiny ones, would hide a missing bias or a wrong attention."""
    for name, values in module.named_parameters():
        if values.ndim > 1 and values[0].numel():
            values.normal_(0, values[0].numel() ** -0.5)
        else:
            values.normal_(0 if "bias" in name else 1, 0.2)
    for name, values in module.state_dict().items():
        if name.endswith(("running_mean", "running_var")):
            values.uniform_(*((0.5, 1.5) if name.endswith("var") else (-0.3, 0.3)))
    return module.eval()


class Called(nn.Module):
    """A model of `transformers`, with its inputs in order and its outputs as a tuple."""

    def __init__(self, model, inputs, outputs=("last_hidden_state",)):
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *inputs):
        results = self.model(**dict(zip(self.inputs, inputs)))
        return tuple(results[name] for name in self.outputs)


def tokens(batch, length):
    """Ids, and a mask by which each sample is padded by a different amount."""
    mask = torch.arange(length) < length - 2 * torch.arange(batch)[:, None] - 1
    return torch.randint(3, WORDS, (batch, length)), mask.long()


def images(batch, size, channels=3):
    return (torch.randn(batch, channels, *size),)


def text_case(model, *outputs):
    free = {"input_ids": TEXT_AXES, "attention_mask": TEXT_AXES}
    return case(Called(model, tuple(free), outputs), tokens, (9, 14), **free)


def image_case(model, sizes, *outputs, axes=IMAGE_AXES):
    return case(Called(model, ("pixel_values",), outputs), images, sizes, pixel_values=axes)


# Text


@architecture
def bert():
    def example(batch, length):
        return *tokens(batch, length), torch.randint(2, (batch, length))

    config = transformers.BertConfig(vocab_size=WORDS, intermediate_size=48, **ENCODER)
    free = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), TEXT_AXES)
    outputs = "last_hidden_state", "pooler_output"
    module = Called(transformers.BertModel(config), tuple(free), outputs)
    return case(module, example, (9, 14), **free)


@architecture
def distilbert():
    config = transformers.DistilBertConfig(
        vocab_size=WORDS, dim=32, n_layers=2, n_heads=4, hidden_dim=48
    )
    return text_case(transformers.DistilBertForSequenceClassification(config), "logits")


@architecture
def gpt2():
    config = transformers.GPT2Config(
        vocab_size=WORDS, n_positions=64, n_embd=32, n_layer=2, n_head=4, use_cache=False
    )
    return text_case(transformers.GPT2LMHeadModel(config), "logits")


@architecture
def roberta():
    config = transformers.RobertaConfig(vocab_size=WORDS, intermediate_size=48, **ENCODER)
    return text_case(transformers.RobertaModel(config), "last_hidden_state")


@architecture
def t5_encoder():
    config = transformers.T5Config(
        vocab_size=WORDS, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4
    )
    model = transformers.T5EncoderModel(config)
    model.set_attn_implementation("eager")  # with the fused kind, PyTorch's exporter fails
    return text_case(model, "last_hidden_state")


@architecture
def llama():
    config = transformers.LlamaConfig(
        vocab_size=WORDS, intermediate_size=48, num_key_value_heads=2, use_cache=False, **ENCODER
    )
    return text_case(transformers.LlamaForCausalLM(config), "logits")


@architecture
def clip_text():
    config = transformers.CLIPTextConfig(
        vocab_size=WORDS, intermediate_size=48, bos_token_id=1, eos_token_id=2, **ENCODER
    )
    return text_case(transformers.CLIPTextModelWithProjection(config), "text_embeds")


# Images


@architecture
def detr():
    def example(batch, size):
        mask = torch.ones(batch, *size, dtype=torch.int64)
        mask[1:, 40:], mask[2:, :, 36:] = 0, 0
        return *images(batch, size), mask

    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 16], depths=[1, 1, 1], out_features=["stage3"]
    )
    sides = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
    both = {f"{side}_{field}": n for side in ("encoder", "decoder") for field, n in sides.items()}
    config = transformers.DetrConfig(backbone_config=backbone, d_model=32, num_queries=5, **both)
    free = {"pixel_values": IMAGE_AXES, "pixel_mask": {0: "batch", 1: "height", 2: "width"}}
    model = transformers.DetrForObjectDetection(config)
    module = Called(model, tuple(free), ("logits", "pred_boxes"))
    return case(module, example, ((64, 80), (90, 61)), **free)


@architecture
def dinov2():
    config = transformers.Dinov2Config(image_size=70, patch_size=14, mlp_ratio=2, **ENCODER)
    sizes = (56, 84), (98, 42)
    return image_case(transformers.Dinov2Model(config), sizes, "last_hidden_state", "pooler_output")


@architecture
def segformer():
    config = transformers.SegformerConfig(
        depths=[1] * 4,
        hidden_sizes=[8, 16, 16, 32],
        num_attention_heads=[1, 2, 2, 4],
        decoder_hidden_size=16,
        num_labels=5,
    )
    model = transformers.SegformerForSemanticSegmentation(config)
    return image_case(model, ((96, 128), (75, 100)), "logits")


@architecture
def clip_vision():
    config = transformers.CLIPVisionConfig(
        image_size=32, patch_size=8, intermediate_size=48, **ENCODER
    )
    model = transformers.CLIPVisionModelWithProjection(config)
    return image_case(model, [(32, 32)], "image_embeds", axes={0: "batch"})


@architecture
def swin():
    config = transformers.SwinConfig(
        image_size=64, embed_dim=8, depths=[2, 2], num_heads=[2, 4], window_size=4
    )
    model = transformers.SwinForImageClassification(config)
    model.set_attn_implementation("eager")  # as for T5
    return image_case(model, [(64, 64)], "logits", axes={0: "batch"})


def convolution(inputs, outputs, window=3, stride=1):
    layer = nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.SiLU())


class CrossStage(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        half = outputs // 2
        self.first, self.last = convolution(inputs, outputs, 1), convolution(3 * half, outputs, 1)
        self.bottleneck = nn.Sequential(convolution(half, half), convolution(half, half))

    def forward(self, x):
        a, b = self.first(x).chunk(2, 1)
        return self.last(torch.cat([a, b, b + self.bottleneck(b)], 1))


class Detector(nn.Module):
    """Like YOLOv8: each side of a box is the mean of a distribution over distances (DFL)."""

    BINS, CLASSES, STRIDES = 8, 5, (8, 16)

    def __init__(self):
        super().__init__()
        down = [convolution(a, b, stride=2) for a, b in ((3, 8), (8, 8), (8, 16), (16, 16))]
        self.fine = nn.Sequential(*down[:3], CrossStage(16, 16))
        self.coarse, self.pool = down[3], nn.MaxPool2d(5, 1, 2)
        self.pyramid, self.up = convolution(48, 16, 1), nn.Upsample(scale_factor=2)
        self.neck = CrossStage(32, 16)
        self.heads = nn.ModuleList(nn.Conv2d(16, 4 * self.BINS + self.CLASSES, 1) for _ in range(2))
        self.register_buffer("bins", torch.arange(float(self.BINS)).view(1, -1, 1, 1))

    def forward(self, images):
        fine = self.fine(images)
        pooled = self.pool(coarse := self.coarse(fine))
        coarse = self.pyramid(torch.cat([coarse, pooled, self.pool(pooled)], 1))
        levels = self.neck(torch.cat([self.up(coarse), fine], 1)), coarse
        found = torch.cat([head(x).flatten(2) for head, x in zip(self.heads, levels)], 2)
        sides, classes = found.split((4 * self.BINS, self.CLASSES), 1)
        batch, _, count = sides.shape
        odds = sides.view(batch, 4, self.BINS, count).transpose(2, 1).softmax(1)
        before, after = torch.conv2d(odds, self.bins).view(batch, 4, count).chunk(2, 1)
        anchors, strides = self.anchors(levels)
        low, high = anchors - before, anchors + after
        boxes = torch.cat([(low + high) / 2, high - low], 1) * strides
        return boxes, classes.sigmoid()

    def anchors(self, levels):
        points, strides = [], []
        for x, stride in zip(levels, self.STRIDES):
            height, width = x.shape[2:]
            down, across = (torch.arange(n, dtype=x.dtype) + 0.5 for n in (height, width))
            down, across = torch.meshgrid(down, across, indexing="ij")
            points.append(torch.stack((across, down), -1).view(-1, 2))
            strides.append(torch.full((height * width, 1), stride, dtype=x.dtype))
        return torch.cat(points).T.unsqueeze(0), torch.cat(strides).T


@architecture
def yolo():
    return case(Detector(), images, ((64, 96), (80, 48)), images=IMAGE_AXES)


class TextRecognizer(nn.Module):
    """A CRNN: convolutions bring the height to 1, and an LSTM reads the columns both ways."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            convolution(1, 8),
            nn.MaxPool2d(2),
            convolution(8, 16),
            nn.MaxPool2d(2, (2, 1), (0, 1)),
            nn.Conv2d(16, 16, (4, 2)),
            nn.ReLU(),
        )
        # PyTorch's default exporter fails on num_layers=2 with a free number of steps.
        self.recurrent = nn.LSTM(16, 12, bidirectional=True)
        self.letters = nn.Linear(24, 11)

    def forward(self, images):
        columns = self.features(images).squeeze(2).permute(2, 0, 1)
        return (self.letters(self.recurrent(columns)[0]).log_softmax(2).transpose(0, 1),)


@architecture
def crnn():
    def example(batch, width):
        return images(batch, (16, width), channels=1)

    return case(TextRecognizer(), example, (24, 37), images={0: "batch", 3: "width"})


class VolumeSegmenter(nn.Module):
    """A 3-D U-Net, with each kind of normalisation and of upsampling that such networks have."""

    def __init__(self):
        super().__init__()

        def block(inputs, outputs, normalization):
            return nn.Sequential(nn.Conv3d(inputs, outputs, 3, 1, 1), normalization, nn.LeakyReLU())

        self.first, self.pool = block(1, 4, nn.BatchNorm3d(4)), nn.MaxPool3d(2)
        self.second = block(4, 8, nn.InstanceNorm3d(8, affine=True))
        self.bottom = nn.Sequential(nn.Conv3d(8, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.ReLU())
        self.third, self.up = block(16, 8, nn.BatchNorm3d(8)), nn.ConvTranspose3d(8, 4, 2, 2)
        self.last = nn.Sequential(block(8, 4, nn.BatchNorm3d(4)), nn.Conv3d(4, 3, 1))

    def forward(self, volumes):
        second = self.second(self.pool(first := self.first(volumes)))
        bottom = nn.functional.interpolate(self.bottom(second), second.shape[2:], mode="trilinear")
        third = self.third(torch.cat([second, bottom], 1))
        return (self.last(torch.cat([first, self.up(third)], 1)),)


@architecture
def unet3d():
    def example(batch, size):
        return images(batch, size, channels=1)

    axes = {0: "batch", 2: "depth", 3: "height", 4: "width"}
    return case(VolumeSegmenter(), example, ((8, 12, 16), (14, 8, 10)), volumes=axes)


# Sound


@architecture
def whisper_encoder():
    """Whisper takes a clip of one length only, so only its batch is free."""
    sides = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
    config = transformers.WhisperConfig(
        d_model=32,
        num_mel_bins=10,
        max_source_positions=20,
        **{f"{side}_{field}": n for side in ("encoder", "decoder") for field, n in sides.items()},
    )
    module = Called(transformers.WhisperModel(config).get_encoder(), ("input_features",))
    return case(module, lambda batch, n: images(batch, [n], 10), [40], input_features={0: "batch"})


@architecture
def wav2vec2():
    config = transformers.Wav2Vec2Config(
        intermediate_size=48,
        conv_dim=(8, 8, 8),
        conv_stride=(5, 2, 2),
        conv_kernel=(10, 3, 2),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=4,
        **ENCODER,
    )
    module = Called(transformers.Wav2Vec2ForCTC(config), ("input_values",), ("logits",))
    axes = {0: "batch", 1: "samples"}
    return case(module, lambda *shape: (torch.randn(shape),), (400, 555), input_values=axes)
