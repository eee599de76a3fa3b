"""timm's common families need no argument, and `MuonAdamW` leaves their heads to AdamW."""

import importlib
import re
import sys
from unittest import mock

import pytest
import torch
from torch import nn

from fusestep import MuonAdamW

FAMILIES = [
    *("resnet18", "vit_tiny_patch16_224", "convnext_atto", "efficientnet_b0", "vgg11"),
    *("mobilenetv3_small_050", "swin_tiny_patch4_window7_224", "regnety_002", "mixer_s32_224"),
]
VISION = "ops ops.misc transforms transforms.functional datasets models models.feature_extraction"


@pytest.fixture(scope="module")
def timm():
    """Without torchvision, which only its data loading needs."""
    if not importlib.util.find_spec("timm"):
        pytest.skip("timm is not installed")
    names = ["torchvision", *(f"torchvision.{x}" for x in VISION.split())]
    stand_ins = {x: mock.MagicMock() for x in names}
    stand_ins["torchvision.ops.misc"].FrozenBatchNorm2d = type("Frozen", (nn.Module,), {})
    stand_ins["torchvision"].transforms.configure_mock(RandomCrop=object, ToTensor=object)
    sys.modules.update(stand_ins)
    try:
        return importlib.import_module("timm")
    finally:
        for name in names:
            del sys.modules[name]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_classifier_goes_to_adamw_and_hidden_layers_to_muon(timm, family):
    with torch.device("meta"):
        model = timm.create_model(family, num_classes=10)
    rules = MuonAdamW(model).choices
    named = dict(model.named_parameters())
    head = [name for name, x in named.items() if x is model.get_classifier().weight]
    assert [rules[name].rule for name in head] == ["AdamW"]
    for name, layer in model.named_modules():
        is_dense = isinstance(layer, nn.Linear | nn.Conv2d) and getattr(layer, "groups", 1) == 1
        if is_dense and layer is not model.get_classifier() and not re.search("head|embed", name):
            assert rules[f"{name}.weight"].rule == "Muon", name
