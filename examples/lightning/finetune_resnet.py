"""Fine-tunes a pretrained ResNet on real images, stock and then with HyperAccCallback.

By default it learns the handwritten digits that ship with scikit-learn (E. Alpaydin and C. Kaynak, UCI
Machine Learning Repository). The weights come from Hugging Face.
"""

import argparse
from pathlib import Path

import lightning
import timm
import torch
import torch.nn.functional as F
from comparison import compare
from sklearn.datasets import load_digits
from torchvision import datasets, transforms


class Classifier(lightning.LightningModule):
    def __init__(self, name, classes):
        super().__init__()
        self.model = timm.create_model(name, pretrained=True, num_classes=classes)

    def training_step(self, batch):
        images, labels = batch
        return F.cross_entropy(self.model(images), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-4)


def build(arguments):
    size = arguments.size
    normalize = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    if arguments.data:
        steps = [transforms.Resize(size), transforms.CenterCrop(size), transforms.ToTensor(), normalize]
        dataset = datasets.ImageFolder(arguments.data, transforms.Compose(steps))
        classes = len(dataset.classes)
    else:
        digits = load_digits()
        grey = F.interpolate(torch.tensor(digits.images).float()[:, None] / 16, size, mode="bilinear")
        dataset = torch.utils.data.TensorDataset(
            normalize(grey.repeat(1, 3, 1, 1)), torch.tensor(digits.target)
        )
        classes = 10
    loader = torch.utils.data.DataLoader(dataset, batch_size=arguments.batch_size, shuffle=True)
    return Classifier(arguments.model, classes), loader


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a timm model")
    parser.add_argument("--data", type=Path, help="a folder with one subfolder of images for each class")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--size", type=int, default=96, help="image side in pixels")
    parsed = parser.parse_args()
    if parsed.data and not parsed.data.is_dir():
        parser.error(f"--data: {parsed.data} is not a folder")
    compare(build, parsed)
