"""Moving tensors between the host and an accelerator. Each read makes the host wait until the device has caught up."""

from collections.abc import Sequence

import torch
from torch import Tensor

HOST = torch.device("cpu")


def to_host(*tensors: Tensor) -> Sequence[Tensor]:
    """The tensors in main memory, in one transfer whatever their shapes and dtypes."""
    away = [tensor for tensor in tensors if tensor.device != HOST and tensor.numel()]
    if not away:
        return [tensor.new_empty(tensor.shape, device=HOST) if tensor.device != HOST else tensor for tensor in tensors]
    joined = torch.cat([tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in away]).cpu()
    parts = zip(away, joined.split([tensor.nbytes for tensor in away]), strict=True)
    read = {id(tensor): part.clone().view(tensor.dtype).view(tensor.shape) for tensor, part in parts}
    return to_host(*(read.get(id(tensor), tensor) for tensor in tensors))


def solving_device(device: torch.device) -> torch.device:
    """Where to solve regressions: on the device, unless like Apple's it lacks float64 and with it the solvers."""
    try:
        torch.zeros((), dtype=torch.float64, device=device)
    except TypeError:
        return HOST
    return device
