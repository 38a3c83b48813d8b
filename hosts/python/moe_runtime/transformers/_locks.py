"""Keeps the modules whose work a packed layer does from being changed, since it would not notice.

A change is refused when it is made, so that a run has nothing to check.
"""

from __future__ import annotations

import copy
import functools
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from ._sealed import Sealed, refuse


class _LockedDict(dict[Any, Any]):
    """A module's parameters, buffers, children or hooks. Much code writes to these without asking the module."""

    def __init__(self, label: str, verb: str, items: dict[Any, Any]) -> None:
        super().__init__(items)
        self.label, self.verb = label, verb

    def __setitem__(self, key: Any, value: Any) -> None:
        if key not in self or self[key] is not value:
            self._refuse()

    def _refuse(self, *args: object, **keywords: object) -> NoReturn:
        refuse(self.label, self.verb)

    __delitem__ = pop = popitem = update = setdefault = _refuse

    def clear(self) -> None:
        if self:
            self._refuse()

    def __reduce__(self) -> Any:
        return _LockedDict, (self.label, self.verb, dict(self))


@functools.cache
def _subclass(mixin: type, original: type) -> type:
    """It keeps the name, by which transformers and accelerate choose modules."""
    return type(original.__name__, (mixin, original), {})


def mix_in(mixin: type, module: nn.Module) -> None:
    classes: Any = mixin, type(module)
    module.__class__ = _subclass(*classes)


def placement_after(convert: Any, dtype: torch.dtype, device: torch.device) -> tuple[torch.dtype, torch.device]:
    """What `Module._apply(convert)` would make of a tensor. All casts and moves of a module go through that."""
    result = convert(torch.empty(0, dtype=dtype, device=device))
    return result.dtype, result.device


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in (module._parameters | module._buffers).items() if tensor is not None}


def check_state_dict(tensors: dict[str, Tensor], state_dict: dict[str, Any], prefix: str) -> None:
    """A sealed tensor can be loaded only from itself."""
    for name, tensor in tensors.items():
        given = state_dict.get(prefix + name, tensor)
        if isinstance(tensor, Sealed) and getattr(given, "origin", None) is not tensor.origin:
            refuse(tensor.label, "changed")


class Locked(nn.Module):
    """Mixed into the class of one of transformers' modules. It has no effect before `lock`."""

    _label = ""

    @classmethod
    def adopt(cls, module: nn.Module) -> Self:
        mix_in(cls, module)
        assert isinstance(module, cls)
        return module

    def lock(self, label: str, *, is_called: bool) -> None:
        """A module that is no longer called would never run a hook, so it takes none."""
        fields = self.__dict__
        for name in "_parameters", "_buffers", "_modules":
            fields[name] = _LockedDict(label, "changed or adapted", fields[name])
        for name in () if is_called else ("_forward_hooks", "_forward_pre_hooks"):
            fields[name] = _LockedDict(label, "hooked", fields[name])
        fields.update(_label=label, _is_called=is_called)

    def __setattr__(self, name: str, value: Any) -> None:
        # New and private attributes are other libraries' notes. The rest are settings, such as a router's top_k.
        is_public = name[0] != "_" or name == "__class__"
        is_setting = self._label and is_public and name != "training" and hasattr(self, name)
        if is_setting and not (name == "forward" and self._is_called):
            present = getattr(self, name)
            if value is present or (isinstance(value, int | float | str) and value == present):
                return
            refuse(f"{self._label}.{name}", "changed or adapted")
        super().__setattr__(name, value)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        for tensor in (*self.parameters(), *self.buffers()):
            if placement_after(fn, tensor.dtype, tensor.device) != (tensor.dtype, tensor.device):
                refuse(self._label, "cast or moved apart from its block")
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:  # type: ignore[override, unused-ignore]
        _, _, missing, unexpected, _ = args
        tensors = own_tensors(self)
        check_state_dict(tensors, state_dict, prefix)
        saved = [name for name in tensors if name not in self._non_persistent_buffers_set]
        missing += [prefix + name for name in saved if prefix + name not in state_dict]
        for key in state_dict:
            if key.startswith(prefix) and key[len(prefix) :].partition(".")[0] not in (*saved, *self._modules):
                unexpected.append(key)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        refuse(self._label, "pickled")

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy shares the packed weights, which never change."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin
