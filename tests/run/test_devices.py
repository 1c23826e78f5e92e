"""A simulated accelerator that, like Apple's, has no float64 and can't mix its tensors with the CPU's."""

import pytest
import torch
from accelerate import Accelerator
from conftest import weights
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from conftuner_trl import ConfTunerConfig
from conftuner_trl.cli import main
from conftuner_trl.hub import reloading
from conftuner_trl.models.loading import ModelSource

DEVICE = torch.device("cpu", 1)
MOVES = {"to", "cpu", "copy_", "type_as"}
# These take indices from the CPU, or only a shape from their other tensor.
MIXES = {"__getitem__", "__setitem__", "view_as", "expand_as", "_has_compatible_shallow_copy_type"}


def is_on_device(value):
    return isinstance(value, torch.Tensor) and vars(value).get("on_device", False)


class Simulated(TorchFunctionMode):
    """Everything is computed on the CPU. A tensor that would be on the device is marked, and says that it is there."""

    operations = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if function == torch.Tensor.device.__get__ and is_on_device(args[0]):
            return DEVICE
        if name in ("_parse_to", "device"):
            return function(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if target := "cpu" if name == "cpu" else kwargs.get("device") or named_device(args[1:] if name == "to" else ()):
            goes = torch.device(target) == DEVICE
        elif name in MOVES | MIXES | {"__set__"}:
            goes = is_on_device(tensors[-1 if name in ("to", "type_as", "__set__") else 0])
        else:
            goes = any(map(is_on_device, tensors))
            assert not goes or all(is_on_device(t) or not t.dim() for t in tensors), f"{name} mixes devices"
        assert not (goes and name in ("numpy", "__array__")), "NumPy can't read the device"
        if name == "__getitem__":
            assert goes or not any(map(is_on_device, tensors)), "a tensor on the CPU is indexed from the device"

        args, kwargs = tree_map(
            lambda v: torch.device("cpu") if isinstance(v, torch.device) and v == DEVICE else v, (args, kwargs)
        )
        result = function(*args, **kwargs)
        if function == torch.Tensor.data.__set__:
            args[0].on_device = goes
        if name in MOVES and result is args[0] and goes != is_on_device(result):
            result = result.clone()
        for tensor in filter(torch.is_tensor, result if isinstance(result, tuple | list) else [result]):
            assert not (goes and tensor.dtype == torch.float64), f"{name} makes float64 on the device"
            tensor.on_device = goes
        self.operations += goes
        return result


def named_device(values):
    return next((value for value in values if isinstance(value, str | torch.device)), None)


def test_the_simulation_refuses_what_the_device_would():
    with Simulated():
        there = torch.ones(2, device=DEVICE)
        assert (there * 2).device == DEVICE and there.cpu().double().sum() == 2
        for fault, message in [
            (there.double, "float64"),
            (lambda: there + torch.ones(2), "mixes"),
            (there.numpy, "NumPy"),
        ]:
            with pytest.raises(AssertionError, match=message):
                fault()


@pytest.mark.parametrize("options", [["smollm2"], ["rater"], ["rater", "--fast_paths", "false"]], ids=" ".join)
def test_a_run_keeps_float64_and_the_cpus_tensors_off_the_device(options, flags, tmp_path, monkeypatch):
    load = ModelSource.load
    monkeypatch.setattr(ModelSource, "load", lambda *given: load(*given).to(DEVICE))
    for owner in (ConfTunerConfig, Accelerator):
        monkeypatch.setattr(owner, "device", DEVICE)
    monkeypatch.setattr(reloading, "device", lambda: DEVICE)
    with Simulated() as simulated:
        assert main(["run", *options, *flags]) == 0
    assert simulated.operations > 1000 and weights(tmp_path / "run").any()
