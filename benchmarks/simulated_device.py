"""An accelerator that is simulated on the CPU. It can't mix its tensors with the host's, and reports what crosses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from conftuner_trl import ConfTunerConfig
from conftuner_trl.hub import reloading
from conftuner_trl.models.loading import ModelSource

DEVICE = torch.device("cpu", 1)
MOVES = {"to", "cpu", "copy_", "type_as"}
# These take indices from the host, or only a shape from their other tensor.
MIXES = {"__getitem__", "__setitem__", "view_as", "expand_as", "_has_compatible_shallow_copy_type"}
# These hand values to Python.
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal", "allclose"}
# These wait for the size of their result, or to learn whether they failed.
WAITS = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
WAITS |= {"linalg_cholesky", "linalg_solve", "linalg_inv", "linalg_eigh", "linalg_svd", "linalg_lstsq"}
MAKES_FROM_LISTS = {"tensor", "as_tensor", "new_tensor"}


def is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and vars(value).get("on_device", False)


class Simulated(TorchFunctionMode):
    """Everything is computed on the CPU. A tensor that would be on the device is marked, and says that it is there.

    Args:
        has_float64: False for a device like Apple's.
    """

    def __init__(self, has_float64: bool = True) -> None:
        super().__init__()
        self.has_float64, self.operations = has_float64, 0

    def waited(self, tensor: Tensor | None) -> None:
        """Called each time that the host would wait for the device, with any tensor that it then reads."""

    def uploaded(self, tensor: Tensor) -> None:
        """Called with each tensor that would be copied to the device."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if function == Tensor.device.__get__ and is_on_device(args[0]):
            return DEVICE
        if name in ("_parse_to", "device"):
            return function(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        goes = _goes_to_device(name, args, kwargs, tensors)
        args, kwargs = tree_map(
            lambda v: torch.device("cpu") if isinstance(v, torch.device) and v == DEVICE else v, (args, kwargs)
        )
        result = function(*args, **kwargs)
        self._report(name, args, tensors, result, goes)
        if function == Tensor.data.__set__:  # type: ignore[attr-defined]
            args[0].on_device = goes
        if name in MOVES and result is args[0] and goes != is_on_device(result):
            result = result.clone()
        for tensor in filter(torch.is_tensor, result if isinstance(result, tuple | list) else [result]):
            if goes and tensor.dtype == torch.float64 and not self.has_float64:
                raise TypeError(f"{name} makes float64 on the device")
            tensor.on_device = goes
        self.operations += goes
        return result

    def _report(self, name: str, args: Any, tensors: list[Tensor], result: Any, goes: bool) -> None:
        if name in MOVES:
            source = tensors[-1 if name == "copy_" else 0]
            if is_on_device(source) != goes:
                self.uploaded(source) if goes else self.waited(source)
        elif goes and name in READS | WAITS:
            self.waited(tensors[0] if name in READS else None)
        elif goes and name in MAKES_FROM_LISTS and not is_on_device(args[name == "new_tensor"]):
            self.uploaded(result)
        elif goes and name in ("__getitem__", "__setitem__"):
            for index in args[1] if isinstance(args[1], tuple) else [args[1]]:
                if is_on_device(index) and index.dtype == torch.bool:
                    self.waited(None)
                elif isinstance(index, list | Tensor) and not is_on_device(index):
                    self.uploaded(torch.as_tensor(index))


def _goes_to_device(name: str, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> bool:
    """Whether the operation's result is on the device. It fails where a real device would."""
    named = (value for value in args[1:] if name == "to" and isinstance(value, str | torch.device))
    if target := "cpu" if name == "cpu" else kwargs.get("device") or next(named, None):
        goes = torch.device(target) == DEVICE
    elif name in MOVES | MIXES | {"__set__"}:
        goes = is_on_device(tensors[-1 if name in ("to", "type_as", "__set__") else 0])
    else:
        goes = any(map(is_on_device, tensors))
        assert not goes or all(is_on_device(t) or not t.dim() for t in tensors), f"{name} mixes devices"
    assert not (goes and name in ("numpy", "__array__")), "NumPy can't read the device"
    if name == "__getitem__":
        assert goes or not any(map(is_on_device, tensors)), "a tensor on the CPU is indexed from the device"
    return goes


@contextmanager
def runs_on(simulated: Simulated) -> Iterator[None]:
    """Put each model that a run loads on the simulated device, and train it there."""
    load = ModelSource.load
    with (
        patch.object(ModelSource, "load", lambda *given: load(*given).to(DEVICE)),
        patch.object(ConfTunerConfig, "device", DEVICE),
        patch.object(Accelerator, "device", DEVICE),
        patch.object(reloading, "device", lambda: DEVICE),
        simulated,
    ):
        yield
