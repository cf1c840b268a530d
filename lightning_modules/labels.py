"""Labels in the forms that data sets give them: whole numbers of any type, in a row or a column, or one-hot."""

import torch
from torch import Tensor

from certgap.errors import InputError


def class_labels(labels: Tensor, on_cpu: Tensor, images: int, classes: int, *, allow_soft: bool) -> Tensor:
    """`labels` as int64 class numbers. The checks read their copy `on_cpu`, and so never wait for a GPU.

    With `allow_soft`, rows of class probabilities that are not one-hot, as MixUp makes them, stay as they are.
    """
    if labels.shape[:1] != (images,) or labels.numel() not in (images, images * labels.shape[-1]):
        raise InputError(f"{images} images have labels of shape {list(labels.shape)}: give one class for each")
    if labels.numel() == images:
        if on_cpu.is_floating_point() and len(broken := on_cpu[on_cpu != on_cpu.round()]):
            raise InputError(f"labels must be whole numbers, not {float(broken[0]):.4g}")
        _check_range(on_cpu.long(), classes)
        return labels.reshape(images).long()

    rows = on_cpu.reshape(images, -1).float()
    if not ((rows >= 0).all() and ((rows.sum(1) - 1).abs() < 0.01).all()):  # bf16 rounds by up to 0.004
        raise InputError(f"labels of shape {list(labels.shape)} must be one-hot, with one class for each image")
    if (rows.count_nonzero(1) == 1).all():
        _check_range(rows.argmax(1), classes)
        return labels.reshape(images, -1).float().argmax(1)
    if not allow_soft:
        raise InputError("labels are soft, which validation and this method's loss cannot use: give one class an image")
    if rows.shape[1] != classes:
        raise InputError(f"soft labels have {rows.shape[1]} columns, for a network of {classes} classes")
    return labels.reshape(images, -1).float()


def _check_range(labels: Tensor, classes: int) -> None:
    low, high = map(int, torch.aminmax(labels))
    if low < 0 or high >= classes:
        raise InputError(f"labels from {low} to {high} are out of range for a network of {classes} classes")
