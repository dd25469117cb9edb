"""The recipe's resizing and cropping, scaled to any image size."""

from torchvision.transforms import v2

from spdlib.datasets.catalog import record_of


def make_view(dataset_name: str, image_size: int, *, train: bool = False) -> v2.Compose:
    """The part of an image that the network sees, as a square; for PIL images and tensors."""
    view = record_of(dataset_name).view
    side = round(image_size * view.margin)
    steps = [v2.Resize(side if view.keep_shape else (side, side))]
    if view.keep_shape or side > image_size:
        steps.append(v2.CenterCrop(image_size))
    if train and view.random_crop:
        steps = [v2.RandomResizedCrop(image_size)]
    return v2.Compose([*steps, v2.RandomHorizontalFlip()] if train else steps)
