"""A tensor that stands for a weight which is packed, and so cannot be changed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import UnsupportedError

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


def refuse(name: str, verb: str) -> NoReturn:
    raise UnsupportedError(
        f"{name} is packed by moe-runtime and cannot be {verb}. Do that to a model that transformers has loaded, "
        "save it, and load the result with moe_runtime.transformers.from_pretrained"
    )


class ElementSize(float):
    """A packed element takes a fraction of a byte, while a count of them takes whole bytes."""

    def __rmul__(self, count: float) -> Any:
        return round(count * float(self))


class Sealed(Tensor):
    """Has a weight's shape, type and device, so that code which looks for the weight finds it, but no memory.

    Writing to it or to a view of it is refused. So is reading, unless there is a `read` that gives the values.
    """

    label: str
    read: Callable[[], Tensor] | None
    element_bytes: float | None
    origin: object
    """Shared by the tensors that stand for the same values."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment, unused-ignore]

    @staticmethod
    def __new__(
        cls: type[Sealed],
        label: str,
        shape: torch.Size,
        dtype: torch.dtype,
        device: torch.device,
        read: Callable[[], Tensor] | None = None,
        element_bytes: float | None = None,
    ) -> Sealed:
        if torch.is_inference_mode_enabled():
            # Otherwise a model that was loaded or cast in inference mode could not be used outside it.
            with torch.inference_mode(False):
                return Sealed(label, shape, dtype, device, read, element_bytes)
        self = cast(Sealed, Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device))
        self.label, self.read, self.element_bytes, self.origin = label, read, element_bytes, object()
        return self

    @staticmethod
    def holding(label: str, value: Tensor) -> Sealed:
        value = value.detach()
        return Sealed(label, value.shape, value.dtype, value.device, lambda: value)

    def as_parameter(self) -> Any:
        self._is_param = True  # how nn.Parameter knows a subclass
        return self

    def _alias(self) -> Sealed:
        alias = Sealed(self.label, self.shape, self.dtype, self.device, self.read, self.element_bytes)
        alias.origin = self.origin
        return alias

    def values(self) -> Tensor:
        """Not a copy: it must not reach the caller."""
        return self.read() if self.read else refuse(self.label, "read, changed or saved")

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override, unused-ignore]
        kwargs = kwargs or {}
        if op in _ALIASES:
            return args[0]._alias()
        for index, formal in enumerate(op._schema.arguments):
            if formal.alias_info and formal.alias_info.is_write:
                for written in tree_leaves(args[index] if index < len(args) else kwargs.get(formal.name)):
                    if isinstance(written, Sealed):
                        refuse(written.label, "changed")
        plain_args, plain_kwargs = tree_map_only(Sealed, Sealed.values, (args, kwargs))
        result = op(*plain_args, **plain_kwargs)
        if op.is_view and isinstance(args[0], Sealed):
            return tree_map_only(Tensor, lambda view: Sealed.holding(args[0].label, view), result)
        return result

    def element_size(self) -> int:
        """transformers and accelerate size a model by this."""
        return super().element_size() if self.element_bytes is None else cast(int, ElementSize(self.element_bytes))

    @property
    def data(self) -> Tensor:
        return self._alias()

    @data.setter
    def data(self, value: Tensor) -> None:
        if getattr(value, "origin", None) is not self.origin:
            refuse(self.label, "changed")

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:  # type: ignore[override, unused-ignore]
        return refuse(self.label, "trained") if requires_grad else self

    def tolist(self) -> Any:
        return self.values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.values().numpy(force=force)
        array.flags.writeable = False
        return array

    def _has_no_memory(self, *args: object, **keywords: object) -> NoReturn:
        refuse(self.label, "saved or shared")

    data_ptr = untyped_storage = __dlpack__ = __reduce_ex__ = _has_no_memory

    def _use_count(self) -> NoReturn:
        """torch.utils.swap_tensors asks this of both tensors before it changes either."""
        refuse(self.label, "swapped")

    def __deepcopy__(self, memo: object) -> Sealed:
        return self

    def __repr__(self, *, tensor_contents: object = None) -> str:
        return f"<{self.label}, packed by moe-runtime: {list(self.shape)}, {self.dtype}, {self.device}>"
