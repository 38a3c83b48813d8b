"""The routed experts of a block that the library does not read whole. The rest of the block stays transformers'."""

from __future__ import annotations

import copy
import inspect
import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import dot_natural_key

from .. import FormatError, Layer, Matrix, Options, Plan, UnsupportedError
from ._experts import Layout, exact_options, find_activation
from ._files import Store
from ._formats import ROUNDING, Quantized, dequantize
from ._names import Names

_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_TOP_K_KEYS = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "num_experts_per_token")
# The check runs two experts, which tells them apart, in f32. Rounding leaves 1e-4 at most, and a mistake about 1.
_CHECKED_EXPERTS = 2
_CHECKED_TOKENS = 8
_CHECK_TOLERANCE = 1e-3


def find_top_k(path: str, experts: nn.Module, block: nn.Module) -> int:
    """A router's own number comes first, since some families have one for each layer."""
    routers = [child for name, child in block.named_children() if name in ("gate", "router")]
    for holder in *routers, block, getattr(experts, "config", None), getattr(block, "config", None):
        for key in _TOP_K_KEYS:
            if type(value := getattr(holder, key, None)) is int:
                return int(value)
    raise UnsupportedError(f"{path}: moe-runtime cannot tell how many experts {type(block).__name__} picks")


class StoredExperts:
    """Where one module's experts are stored, one by one or in stacks. It keeps nothing of the module."""

    def __init__(
        self,
        path: str,
        experts: nn.Module,
        keys: list[str],
        names: Names,
        store: Store,
        quantized: dict[str, Quantized],
    ) -> None:
        self._path, self._names, self._store, self._quantized = path, names, store, quantized
        self._label = f"{path} ({type(experts).__name__})"
        self._layout = layout = Layout.of(experts)
        held = {name for name, _ in (*experts.named_parameters(), *experts.named_buffers())}
        if len(inspect.signature(experts.forward).parameters) != 3 or held != set(layout.names):
            raise UnsupportedError(f"{self._label} has weights or arguments that moe-runtime does not know")
        first, down = (getattr(experts, name) for name in layout.stacks)
        if len(first) != len(down):
            raise UnsupportedError(f"{self._label} has experts without weights, which moe-runtime does not run here")
        self.activation = find_activation(experts, self._label)
        self._count = len(down)
        hidden, width = down.shape[:0:-1] if layout.is_transposed else down.shape[1:]
        self._shapes = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
        self._shapes["gate_up_proj"] = 2 * width, hidden
        self._single: dict[int, dict[str, str]] = defaultdict(dict)
        self._stacked = []
        # transformers stacks experts in the order of their stored names.
        for key in sorted(keys, key=dot_natural_key):
            inner = names.renamed(key).removeprefix(f"{path}.")
            inner = re.sub(r"^(\w+_proj)\.(\d+)\.", r"\2.\1.", inner)  # ModelOpt may put the projection first
            if match := re.fullmatch(r"(\d+)\.(\w+)\.(weight|bias)", inner):
                self._single[int(match[1])][f"{_PROJECTIONS.get(match[2], match[2])}.{match[3]}"] = key
            elif not ROUNDING.search(key):
                self._stacked.append(key)
        if self._single and self._stacked:
            raise FormatError(f"{self._label} is stored expert by expert, so {self._stacked[0]!r} has no place in it")
        if self._single and list(self._single) != list(range(self._count)):
            found = "has them in another order" if len(self._single) == self._count else f"has {len(self._single)}"
            raise FormatError(f"{self._label} has {self._count} experts, but the checkpoint {found}")

    def _matrix(self, key: str, shape: tuple[int, ...], bias: Tensor | None) -> Matrix:
        if key in self._quantized:
            matrix = self._quantized[key].read(shape[-1], bias, with_inputs=True)
        else:
            matrix = Matrix.plain(self._store.read(key), bias=bias)
        if tuple(matrix.shape) != shape:
            raise FormatError(f"{key!r} holds {list(matrix.shape)} weights, but {self._label} needs {list(shape)}")
        return matrix

    def _expert(self, index: int) -> tuple[Matrix | None, Matrix, Matrix]:
        keys, layout = self._single[index], self._layout
        is_fused = "gate_up_proj.weight" in keys or not layout.has_gate
        if not is_fused and not layout.is_concatenated:
            # Some writers have stored the halves of the interleaved matrix under these names.
            raise UnsupportedError(
                f"{self._label} interleaves gate and up, so it is unclear how they were stored apart"
            )
        projections = layout.stacks if is_fused else ("gate_proj", "up_proj", "down_proj")
        wanted = {f"{name}.{leaf}" for name in projections for leaf in ("weight", "bias")[: 1 + layout.has_bias]}
        # Some GPTQ writers give every matrix a bias of zeros.
        stored = {name for name in keys if name in wanted or "bias" not in name or self._store.read(keys[name]).any()}
        if stored != wanted:
            raise FormatError(f"expert {index} of {self._label} is stored as {sorted(stored)}, not {sorted(wanted)}")
        *firsts, down = (
            self._matrix(
                keys[f"{name}.weight"],
                self._shapes[name],
                self._store.read(keys[f"{name}.bias"]) if layout.has_bias else None,
            )
            for name in projections
        )
        return layout.split(firsts[0], down) if is_fused else (firsts[0], firsts[1], down)

    def _plain_stacks(self) -> dict[str, Tensor]:
        stored = {key: self._store.read(key) for key in self._stacked if key not in self._quantized}
        stacks = self._names.convert(stored)
        for name, stack in stacks.items():
            if name not in self._names.weights or stack.shape != self._names.weights[name].shape:
                raise FormatError(f"{self._label} has no weight {name!r} of the stored shape, {list(stack.shape)}")
        return {name.removeprefix(f"{self._path}."): stack for name, stack in stacks.items()}

    def _quantized_stack(self, name: str, bias: Tensor | None) -> Matrix | None:
        for key in self._stacked:
            target, is_converted = self._names.target(key)
            if key in self._quantized and target == f"{self._path}.{name}":
                # Only gpt-oss's blocks are known to run along the inputs when the module's stacks do not.
                is_turned = self._layout.is_transposed and f"{key}_blocks" not in self._store.tensors
                if is_converted or is_turned:
                    raise UnsupportedError(f"{key!r} is quantized in a layout that moe-runtime does not know")
                return self._matrix(key, (self._count, *self._shapes[name]), bias)
        return None

    def _stacks(self, plain: dict[str, Tensor]) -> list[Matrix]:
        matrices = []
        for name in self._layout.stacks:
            bias = plain.get(f"{name}_bias")
            matrix = self._layout.plain(plain[name], bias) if name in plain else self._quantized_stack(name, bias)
            if matrix is None or (self._layout.has_bias and bias is None):
                raise FormatError(f"the checkpoint lacks {name}{'' if matrix is None else '_bias'} of {self._label}")
            matrices.append(matrix)
        return matrices

    def prepare(self, top_k: int, options: Options, count: int | None = None) -> Layer:
        """Of the first `count` experts, or of all."""
        return Layer.from_weights(*self._matrices(count), top_k=top_k, activation=self.activation, **options)

    def probe(self, top_k: int, options: Options) -> Plan:
        return Layer.probe(*self._matrices(None), top_k=top_k, activation=self.activation, **options)

    def _matrices(self, count: int | None) -> tuple[Any, Any, Any]:
        gate: Any
        up: Any
        down: Any
        with self._store.reading():
            if self._single:
                gate, up, down = map(list, zip(*map(self._expert, range(count or self._count)), strict=True))
                gate = gate if self._layout.has_gate else None
            else:
                gate, up, down = self._layout.split(*self._stacks(self._plain_stacks()))
                if count:
                    gate, up, down = (None if x is None else [x[i] for i in range(count)] for x in (gate, up, down))
        return gate, up, down

    def _values(self, key: str, projection: str) -> Tensor:
        if key in self._quantized:
            return dequantize(self._quantized[key].read(self._shapes[projection][1]))
        return self._store.read(key).float()

    def _their_weights(self, count: int) -> dict[str, Tensor]:
        """The first experts, as transformers would hold them had they been stored unquantized."""
        layout = self._layout
        if not self._single:
            weights = {name: stack[:count].float() for name, stack in self._plain_stacks().items()}
            for name in layout.stacks:
                if name not in weights and (matrix := self._quantized_stack(name, None)) is not None:
                    # Each half may have a global scale of its own.
                    halves = matrix.split() if name == "gate_up_proj" and layout.is_concatenated else (matrix,)
                    stack = torch.stack([torch.cat([dequantize(x[index]) for x in halves]) for index in range(count)])
                    weights[name] = stack.mT if layout.is_transposed else stack
            return weights
        parts = [self._single[index] for index in range(count)]
        values = {key: self._values(key, name.split(".")[0]) for keys in parts for name, key in keys.items()}
        if all(self._names.target(key)[1] and re.search(r"\.\d+\.\w+\.\w+$", key) for key in values):
            return {name.rpartition(".")[2]: stack for name, stack in self._names.convert(values).items()}
        # transformers saves this family in stacks and has no rule for single experts, so their names decide.
        weights = {}
        for name in layout.names:
            projection, leaf = name.removesuffix("_bias"), "bias" if name.endswith("_bias") else "weight"
            pieces = [projection] if f"{projection}.weight" in parts[0] else ["gate_proj", "up_proj"]
            stacks = [torch.stack([values[keys[f"{piece}.{leaf}"]] for keys in parts]) for piece in pieces]
            stack = torch.cat(stacks, 1)
            weights[name] = stack.mT if layout.is_transposed and leaf == "weight" else stack
        return weights

    def check(self, experts: nn.Module) -> None:
        """Holds our reading of these experts to the module's own code, on the checkpoint's weights."""
        count = min(_CHECKED_EXPERTS, self._count)
        layer = self.prepare(count, exact_options(), count)
        theirs = copy.copy(experts)
        vars(theirs)["_parameters"] = self._their_weights(count)
        random = torch.Generator().manual_seed(0)
        input = torch.randn(_CHECKED_TOKENS, layer.hidden_size, generator=random, dtype=torch.float32)
        weights = torch.rand(_CHECKED_TOKENS, count, generator=random, dtype=torch.float32)
        ids = torch.rand(_CHECKED_TOKENS, count, generator=random).argsort()
        output = layer.run(input, torch.empty_like(input), expert_ids=ids.int(), expert_weights=weights)
        try:
            # Unwrapped, it is the module's eager code whichever implementation is set.
            expected = inspect.unwrap(type(experts).forward)(theirs, input, ids, weights)
            difference, size = float((output - expected).norm()), float(expected.norm())
        except (RuntimeError, IndexError, TypeError) as error:
            raise UnsupportedError(f"{self._label} does not take tokens, ids and weights: {error}") from error
        if not difference <= _CHECK_TOLERANCE * size:
            raise UnsupportedError(
                f"{self._label} computes something that moe-runtime does not: "
                f"its output has the norm {size:.3g}, and ours is {difference:.3g} from it"
            )
