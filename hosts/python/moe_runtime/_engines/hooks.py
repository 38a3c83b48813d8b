"""Ways into an engine that has no hook for what we need."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _AfterImport:
    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback, self._searching = name, callback, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                self._callback(module)

            loader.exec_module = execute_and_call
        return spec


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls back once the module is imported, so that a process which never imports it pays nothing."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, callback))


def rebind(package: str, changes: Mapping[str, tuple[object, object]]) -> None:
    """Replaces old with new for each name: (old, new), in every module of the package that has imported it."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(package):
            names = vars(module)
            for name, (old, new) in changes.items():
                if names.get(name) is old:
                    names[name] = new


@contextlib.contextmanager
def rebound(package: str, changes: Mapping[str, tuple[object, object]]) -> Iterator[None]:
    """As `rebind`, for a while. Modules that are first imported meanwhile get the old ones back too."""
    rebind(package, changes)
    try:
        yield
    finally:
        rebind(package, {name: (new, old) for name, (old, new) in changes.items()})
