"""The modules that run a packed layer: routed experts, or a dense matrix. _blocks.py has whole MoE blocks.

Each is transformers' own module with one of these classes mixed in. So the model keeps its tree, its names and its
classes, and whatever looks for a weight finds a sealed tensor and is refused, where it would otherwise find nothing.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from .. import UnsupportedError
from ..torch import MoE
from ._files import Store
from ._locks import Locked, check_state_dict, own_tensors, placement_after
from ._sealed import Sealed, refuse

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Source:
    """Where a module's weights came from. It holds no weights, and nothing of the model."""

    store: Store
    prepare: Callable[[torch.dtype, torch.device], Any]
    """Returns a module of moe_runtime.torch."""
    stored_dtypes: frozenset[tuple[str, torch.dtype]] = frozenset()
    """Of the weights that are not quantized: by name for those that keep their values, and under "" for the rest."""

    def __deepcopy__(self, memo: object) -> Source:
        return self


def _layer_of(runner: Any) -> Any:
    return runner.layer if isinstance(runner, MoE) else runner.linear


def check_placement(label: str, dtype: torch.dtype, device: torch.device) -> None:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"{label} cannot run in {dtype}: moe-runtime takes bfloat16, float16 and float32")
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"{label} cannot be put on {device}: moe-runtime takes cpu and cuda devices")


class Packed(Locked):
    """The module that holds a packed layer, as its child `packed`. A cast or a move packs it again from its files."""

    _source: Source
    _path: str
    _runner: Any
    _dtype: torch.dtype
    _device: torch.device

    @property
    def layer(self) -> Any:
        return _layer_of(self._runner)

    @staticmethod
    def keeps_values(name: str) -> bool:
        """Whether the tensor of this name, under this module, is still loaded and can be read."""
        return False

    def parts(self) -> Iterator[tuple[str, nn.Module]]:
        """The modules whose work the layer does, by their names under the `path` that `pack` is given."""
        yield from self.named_modules()

    def tensors(self) -> dict[str, tuple[Any, str, Tensor]]:
        """Each of their tensors by such a name, with its module and its name in that."""
        return {
            f"{prefix}.{name}".lstrip("."): (module, name, tensor)
            for prefix, module in self.parts()
            for name, tensor in own_tensors(module).items()
        }

    def pack(self, path: str, source: Source, dtype: torch.dtype, device: torch.device) -> None:
        self._source, self._path = source, path
        self._replace_layer(dtype, device, lambda tensor: tensor.to(device))
        for name, module in self.parts():
            if module is self or (module is not self._runner and not isinstance(module, Locked)):
                locked = self if module is self else Locked.adopt(module)
                locked.lock(f"{path}.{name}".rstrip("."), is_called=self._calls(module))

    def _calls(self, module: nn.Module) -> bool:
        return module is self

    def wanted_placement(self, convert: Any) -> tuple[torch.dtype, torch.device] | None:
        """None if `convert` changes nothing."""
        placement = placement_after(convert, self._dtype, self._device)
        if placement == (self._dtype, self._device):
            return None
        check_placement(self._label, *placement)
        if placement[0] != self._dtype:
            self._check_unrounded(placement[0])
        self._source.store.check_unchanged()
        return placement

    def _check_unrounded(self, wanted: torch.dtype) -> None:
        """transformers would cast the rounded weights, while the files give them as they were before."""
        tensors = self.tensors()
        for name, stored in self._source.stored_dtypes:
            held = tensors[name][2].dtype if name in tensors else self._dtype
            if held not in (stored, torch.float32):
                raise UnsupportedError(
                    f"{self._label} cannot be cast to {wanted}: its weights were rounded from {stored} to {held}, and "
                    f"packing them again would undo that. Load the model with dtype={wanted}"
                )

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        if placement := self.wanted_placement(fn):
            self._replace_layer(*placement, fn)
        return self

    def _replace_layer(self, dtype: torch.dtype, device: torch.device, convert: Any) -> None:
        runner = self._source.prepare(dtype, device)
        path, tensors = self._path, [(label, *held) for label, held in self.tensors().items()]
        elements = sum(tensor.numel() for label, _, _, tensor in tensors if not self.keeps_values(label))
        for label, module, name, tensor in tensors:
            if self.keeps_values(label):
                values = tensor.values() if isinstance(tensor, Sealed) else tensor.detach()
                sealed = Sealed.holding(f"{path}.{label}", convert(values))
            else:
                share = _layer_of(runner).resident_bytes / elements
                sealed = Sealed(f"{path}.{label}", tensor.shape, dtype, device, element_bytes=share)
            # These go past the lock.
            if name in module._parameters:
                dict.__setitem__(module._parameters, name, sealed.as_parameter())
            else:
                dict.__setitem__(module._buffers, name, sealed)
        dict.__setitem__(self._modules, "packed", runner.train(self.training))
        self.__dict__.update(_runner=runner, _dtype=dtype, _device=device)

    def _run(self, input: Tensor, *routing: Tensor | None) -> Any:
        if (_global_forward_hooks or _global_forward_pre_hooks) and len(self._modules) > 1:
            raise UnsupportedError(f"a global forward hook would miss the modules in {self._label}, which is packed")
        if input.dtype is self._dtype and input.device == self._device:
            return self._runner.forward(input, *routing)
        # Under autocast, or where device_map leaves the weights on another device than the one that feeds them.
        moved = (None if tensor is None else tensor.to(self._device) for tensor in routing)
        return self._runner.forward(input.to(self._device, self._dtype), *moved).to(input.device, input.dtype)


class PackedLinear(Packed):
    def forward(self, input: Tensor) -> Any:
        return self._run(input)


class PackedExperts(Packed):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        if top_k_weights.requires_grad and not hidden_states.requires_grad:
            # An empty sum ties the output to the router, whose backward pass is then refused and not left out.
            hidden_states = hidden_states + top_k_weights[..., :0].sum().to(hidden_states.dtype)
        top_k = self._runner.layer.top_k
        if top_k_index.shape[-1] == top_k:
            return self._run(hidden_states, top_k_index, top_k_weights)
        # The router picks another number than the layer was packed for. An id of -1 is skipped.
        padding = 0, -top_k_index.shape[-1] % top_k
        ids, weights = functional.pad(top_k_index, padding, value=-1), functional.pad(top_k_weights, padding)
        pairs = zip(ids.split(top_k, -1), weights.split(top_k, -1), strict=True)
        return torch.stack([self._run(hidden_states, *routing) for routing in pairs]).sum(0)


class _Guard:
    """Stands in a model's attributes for one of its methods, without a reference cycle that would keep it alive."""

    def __init__(self, model: nn.Module, method: Callable[..., Any]) -> None:
        self._model, self._method = weakref.ref(model), method

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if (model := self._model()) is None:
            raise UnsupportedError("this is a shallow copy of a model that is gone: use copy.deepcopy, which is cheap")
        return self._method(model, *args, **keywords)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Guard:
        return _Guard(memo[id(self._model())], self._method)

    def __reduce__(self) -> NoReturn:
        refuse(type(self._model()).__name__, "pickled")


def _apply_all_or_nothing(model: Any, convert: Any, recurse: bool = True) -> Any:
    for module in model.modules() if recurse else ():
        if isinstance(module, Packed):
            module.wanted_placement(convert)
    return type(model)._apply(model, convert, recurse)


def _save_only_adapters(model: Any, *args: Any, **keywords: Any) -> Any:
    if not model._hf_peft_config_loaded:
        refuse(type(model).__name__, "saved")
    return type(model).save_pretrained(model, *args, **keywords)


def _load_all_or_nothing(model: nn.Module, state_dict: dict[str, Any], prefix: str, *others: object) -> None:
    check_state_dict(dict(model.named_parameters()) | dict(model.named_buffers()), state_dict, prefix)


def guard(model: nn.Module) -> None:
    """Makes the model and those inside it refuse at the start what a packed module would refuse halfway.

    By then a cast has converted other weights, and save_pretrained has deleted the shards that were in its folder.
    """
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and any(isinstance(m, Packed) for m in module.modules()):
            vars(module)["_apply"] = _Guard(module, _apply_all_or_nothing)
            vars(module)["save_pretrained"] = _Guard(module, _save_only_adapters)
            module.register_load_state_dict_pre_hook(_load_all_or_nothing)
