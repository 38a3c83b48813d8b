"""An engine's parameters, once we hold their weights."""

from typing import NoReturn

from torch import Tensor, nn

from .. import UnsupportedError


def tensors_of(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """The module's own parameters that have this prefix, without it. They outlive `release`."""
    named = module.named_parameters(recurse=False)
    return {name.removeprefix(prefix): parameter.data for name, parameter in named if name.startswith(prefix)}


def refuse_loads(parameter: nn.Parameter, advice: str) -> None:
    """A write to this parameter would never reach the packed copy."""

    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise UnsupportedError(f"moe-runtime has packed this weight, so it cannot be loaded in place: {advice}")

    parameter.weight_loader = refuse


def release(parameter: nn.Parameter, advice: str) -> None:
    """Frees the memory. The parameter stays, since an engine's reload looks for it."""
    parameter.data = parameter.data.new_empty(0)
    refuse_loads(parameter, advice)
