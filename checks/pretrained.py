"""Factories for pretrained classifiers: `edgeexport convert checks/pretrained.py:vit`."""

from torch import nn

from edgeexport.capture.weights import load_weights
from edgeexport.models.resnet import BasicBlock, ResNet


class ResNet18(ResNet):
    def __init__(self):
        super().__init__(BasicBlock, (2, 2, 2, 2))
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(self.channels[-1], 1000)

    def forward(self, image):
        return {"logits": self.fc(self.pool(super().forward(image)[-1]).flatten(1))}


def resnet18():
    model = ResNet18()
    load_weights(model, "hf://timm/resnet18.a1_in1k")
    return model


def resnet50():
    from transformers import ResNetForImageClassification

    return ResNetForImageClassification.from_pretrained("microsoft/resnet-50")


def vit():
    from transformers import ViTForImageClassification

    return ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
