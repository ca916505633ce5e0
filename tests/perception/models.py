import torch
from torch import nn
from torchvision.ops import sigmoid_focal_loss
from transformers.models.deformable_detr.modeling_deformable_detr import MultiScaleDeformableAttention


class Detector(nn.Module):
    """Has a use for deformable attention and for torchvision's focal loss."""

    def __init__(self):
        super().__init__()
        self.project, self.attend = nn.Linear(3, 11), MultiScaleDeformableAttention()

    def forward(self, images):
        value, locations, weights = self.project(images.flatten(2).mT)[:, :, None].split([8, 2, 1], -1)
        samples = locations.sigmoid()[..., None, None, :], weights[..., None]
        logits = self.attend(value, torch.tensor([[8, 8]]), [(8, 8)], torch.tensor([0]), *samples, 64)
        return sigmoid_focal_loss(logits, torch.ones_like(logits))
