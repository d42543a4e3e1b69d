"""Each architecture, through from_torch, against PyTorch."""

import pytest
import timm
import torch
import torchvision

import layerbook as lb
from checks.architectures import ARCHITECTURES, as_if_trained
from tests.helpers.torch_modules import assert_same_gradients, assert_same_outputs

# By name in timm, the side of an image.
TIMM = {
    "resnet18": 64, "test_vit": 160, "convnext_atto": 64, "efficientnet_b0": 64, "test_nfnet": 64,
    "levit_128s": 224, "swin_tiny_patch4_window7_224": 224, "eva02_tiny_patch14_224": 224,
    "maxvit_pico_rw_256": 256,
}  # fmt: skip


def assert_converted(model, module, calls, folder):
    lb.save(model, folder / "model.json")
    loaded = lb.load(folder / "model.json")
    for inputs in calls:
        assert_same_outputs(loaded, module, *inputs, device="cpu", tolerance=1e-4)
    state = module.state_dict()
    assert all(x.shape == state[key].shape for key, x in loaded.parameters().items())


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures_agree_with_pytorch(name, tmp_path):
    case = ARCHITECTURES[name]()
    model = lb.from_torch(case.module, *case.inputs[0], dynamic_shapes=case.dynamic_shapes())
    assert_converted(model, case.module, case.inputs, tmp_path)
    assert_same_gradients(model, case.module, *case.inputs[1])


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama"])
def test_text_models_take_a_single_token(name):
    case = ARCHITECTURES[name]()
    model = lb.from_torch(case.module, *case.inputs[0], dynamic_shapes=case.dynamic_shapes())
    assert_same_outputs(model, case.module, *(x[:1, :1] for x in case.inputs[0]))


@pytest.mark.parametrize("side", [70, 56])
def test_dinov2_takes_both_the_size_of_its_position_table_and_others(side):
    case = ARCHITECTURES["dinov2"]()
    shapes = case.dynamic_shapes()
    model = lb.from_torch(case.module, torch.randn(1, 3, side, side), dynamic_shapes=shapes)
    for size in (70, 70), (42, 98):
        assert_same_outputs(model, case.module, torch.randn(2, 3, *size))


@pytest.mark.parametrize("name", TIMM)
def test_timm_models_agree_with_pytorch_at_any_batch(name, tmp_path):
    module = timm.create_model(name).eval()
    calls = [[torch.randn(batch, 3, TIMM[name], TIMM[name])] for batch in (1, 2)]
    assert_converted(lb.from_torch(module, *calls[0]), module, calls, tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("lraspp_mobilenet_v3_large", {"weights_backbone": None}, (3, 65, 80)),
        ("r2plus1d_18", {}, (3, 4, 32, 32)),
    ],
)
def test_torchvision_models_agree_with_pytorch_at_any_batch(name, options, shape, tmp_path):
    module = as_if_trained(torchvision.models.get_model(name, **options))
    calls = [[torch.randn(batch, *shape)] for batch in (1, 2)]
    assert_converted(lb.from_torch(module, *calls[0]), module, calls, tmp_path)
