"""The modules that run a whole MoE block as one packed layer, and which of them each family takes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.output_capturing import _active_collector

from .. import ArgumentError
from ._locks import mix_in
from ._modules import Packed, Source
from ._sealed import Sealed, refuse


class PackedBlock(Packed):
    """Router, experts and shared expert in one layer. transformers' router runs only if someone wants its output."""

    _router: nn.Module

    @staticmethod
    def keeps_values(name: str) -> bool:
        return name.startswith(("gate.", "router.")) or "." not in name

    def pack(self, path: str, source: Source, dtype: torch.dtype, device: torch.device) -> None:
        parts = dict(self.parts())
        self.__dict__["_router"] = parts.get("gate") or parts["router"]
        super().pack(path, source, dtype, device)

    def _calls(self, module: nn.Module) -> bool:
        return module is self or module is self._router

    def train(self, mode: bool = True) -> Any:
        if mode and self._label:
            for module in self, self._router:
                for name, value in vars(module).items():
                    if "jitter" in name and value:
                        refuse(self._label, f"put in training mode, where {name} would add noise")
        return super().train(mode)

    def _is_observed(self) -> bool:
        """transformers leaves its recording hooks in place for good, so they count only while they record."""
        if "router_logits" in (_active_collector.get() or ()):
            return True
        router = self._router
        for hook in router._forward_hooks.values():
            if getattr(hook, "__name__", "") != "output_capturing_hook":
                return True
        # accelerate wraps `forward` too, only to move the input.
        return len(router._forward_pre_hooks) > 0 or ("forward" in router.__dict__ and not hasattr(router, "_hf_hook"))

    def _route(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The ids, the weights, and what the block returns beside its output."""
        # Some blocks hold their router's bias, and pass it.
        bias = [getattr(self, name) for name in ("e_score_correction_bias", "expert_bias") if hasattr(self, name)]
        first, weights, last = self._router(tokens, *bias)
        return first if last.is_floating_point() else last, weights, weights

    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def _run_observed(self, input: Tensor) -> tuple[Tensor, Tensor | None]:
        tokens = input.reshape(-1, input.shape[-1])
        ids, weights, scores = self._route(tokens.to(self._device))
        return self._run(tokens, ids, weights).view(input.shape), scores

    def forward(self, hidden_states: Tensor) -> Any:
        return self._run_observed(hidden_states)[0] if self._is_observed() else self._run(hidden_states)


class PackedScalingBlock(PackedBlock):
    """The block, and not its router, scales the routed experts."""

    def _route(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        ids, weights, scores = super()._route(tokens)
        return ids, weights.float() * self.routed_scaling_factor, scores


class PackedTokenBlock(PackedBlock):
    """DeepSeek V4's block, which is given the token ids that its first layers route by."""

    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def _run_observed_with(self, input: Tensor, input_ids: Tensor) -> Any:
        tokens = input.reshape(-1, input.shape[-1])
        _, weights, ids = self._router(tokens.to(self._device), input_ids.to(self._device))
        return self._run(tokens, ids, weights).view(input.shape)

    def forward(self, hidden_states: Tensor, input_ids: Tensor | None = None) -> Any:
        if not self.is_hash:
            return super().forward(hidden_states)
        if input_ids is None:
            raise ArgumentError(f"{self._label} routes by token id, so the model needs input_ids")
        if self._is_observed():
            return self._run_observed_with(hidden_states, input_ids)
        return self._run(hidden_states, None, None, None, input_ids)


class PackedAfmoeBlock(PackedBlock):
    """Its router takes a batch of sequences."""

    def _route(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        return super()._route(tokens[None])


class PackedScoringBlock(PackedBlock):
    """gpt-oss's block, which also returns the router's scores. Decoder layers drop them, so they are made on demand."""

    def _scores_width(self) -> int:
        return int(self.layer.top_k)

    def forward(self, hidden_states: Tensor) -> Any:
        if self._is_observed():
            return self._run_observed(hidden_states)
        if torch.compiler.is_compiling():
            return self._run(hidden_states), None
        tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
        shape = torch.Size((len(tokens), self._scores_width()))
        read: Any = lambda: self._route(tokens.to(self._device))[2]  # noqa: E731
        return self._run(hidden_states), Sealed("the router's output", shape, self._dtype, self._device, read)


class PackedLlama4Block(PackedScoringBlock):
    """Its router gives a score for every expert, and the block returns flat tokens and the logits."""

    def _scores_width(self) -> int:
        return int(self.layer.num_experts)

    def _route(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        scores, logits = self._router(tokens)
        weights, ids = scores.topk(self.layer.top_k)
        return ids, weights, logits

    def forward(self, hidden_states: Tensor) -> Any:
        return super().forward(hidden_states.reshape(-1, hidden_states.shape[-1]))


class PackedAveragingBlock(PackedBlock):
    """Cohere's block, which may halve the sum of its routed and shared experts."""

    def _route(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        ids, weights, scores = super()._route(tokens)
        is_halved = self.num_shared_experts and self.shared_expert_combination_strategy == "average"
        return ids, weights / 2 if is_halved else weights, scores


class PackedInklingBlock(PackedBlock):
    """To the layer, its shared experts are the last of the routed ones."""

    def _route(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        _, weights, ids, shared_weights = self._router(tokens)
        last = torch.arange(self.layer.num_experts - shared_weights.shape[1], self.layer.num_experts, device=ids.device)
        return torch.cat([ids, last.expand(len(ids), -1)], 1), torch.cat([weights, shared_weights], 1), None


class PackedLongcatBlock(PackedBlock):
    def _route(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        *_, weights, ids = self._router(tokens)
        return ids, weights, None


class PackedJambaBlock(PackedBlock):
    """In some releases of transformers its router gives only logits, as do those of the next two."""

    def _route(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        if not isinstance(self._router, nn.Linear):
            return super()._route(tokens)
        theirs: Any = self
        ids, weights = theirs.route_tokens_to_experts(tokens, self._router(tokens))
        return ids, weights, None


class PackedDbrxBlock(PackedBlock):
    def _route(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        theirs: Any = self
        weights, ids = theirs.route_tokens_to_experts(self._router(tokens))
        return ids, weights, None


class PackedTopSoftmaxBlock(PackedBlock):
    """Aria's and JetMoE's. The logits are the last of what JetMoE's router gives."""

    def _route(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        if hasattr(self._router, "weight") and not isinstance(self._router, nn.Linear):
            return super()._route(tokens)
        logits = self._router(tokens)
        best, ids = (logits[-1] if isinstance(logits, tuple) else logits).topk(self.layer.top_k)
        return ids, best.softmax(-1), None


GEMMA_NORM = "pre_feedforward_layernorm_2"


class PackedGemmaBlock(PackedBlock):
    """Gemma 4 has no module for its block. This is its experts, which also do the work of two modules beside them."""

    _beside: dict[str, nn.Module]

    @staticmethod
    def keeps_values(name: str) -> bool:
        return not name.startswith("experts.")

    def take_over(self, layer: nn.Module) -> None:
        self._beside = {name: getattr(layer, name) for name in ("router", GEMMA_NORM)}
        vars(layer)["_their_forward"] = type(layer).forward
        mix_in(_GemmaLayer, layer)

    def parts(self) -> Iterator[tuple[str, nn.Module]]:
        for name, module in ({"experts": self} | self._beside).items():
            yield from module.named_modules(prefix=name)

    def _calls(self, module: nn.Module) -> bool:
        return module is self._router

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        refuse(self._label, "called apart from its layer, since it normalizes its own input")

    def run_on_residual(self, residual: Tensor) -> Any:
        return super().forward(residual)


class _GemmaLayerAsOneBlock:
    """What a decoder layer's own code sees as `self`. The residual passes its router and norm, to the packed block."""

    forward = None  # transformers' wrapper of a layer's `forward` looks at the class's

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def router(self, residual: Tensor) -> tuple[None, None, None]:
        return None, None, None

    def pre_feedforward_layernorm_2(self, residual: Tensor) -> Tensor:
        return residual

    def experts(self, residual: Tensor, ids: None, weights: None) -> Any:
        return self._layer.experts.run_on_residual(residual)


class _GemmaLayer(nn.Module):
    """Mixed into the class of a decoder layer."""

    _their_forward: Any
    experts: Any

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("router", GEMMA_NORM, "experts") and value is not getattr(self, name):
            refuse(f"{self.experts._path}.{name}", "changed or adapted")
        super().__setattr__(name, value)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        if recurse:  # first, since the router and the norm refuse to change without them
            self.experts._apply(fn)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, unused-ignore]

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self._their_forward(_GemmaLayerAsOneBlock(self), *arguments, **keywords)


# The folders of transformers.models whose block takes the tokens alone and computes what `Checkpoint.load` does.
_PLAIN = """
    axk1 axk2 bailing_hybrid deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32 dots1 dots3_note ernie4_5_moe exaone_moe
    flex_olmo flint glm4_moe glm4_moe_lite glm4v_moe glm5_next glm_moe_dsa granitemoe granitemoe_swa granitemoehybrid
    granitemoeshared hunyuan_v1_moe hy_v3 hy_v4 hy_v4_vl inkling2 inkling2_loop kimi_linear kolibri1 kolibri1_1
    lara_mini lfm2_moe mellum mimo_v2_flash minicpm5_moe minimax minimax_m2 mistral4 mistral_large4 mixtral nemotron_h
    olmoe phimoe qwen2_moe qwen3_5_moe qwen3_moe qwen3_next qwen3_omni_moe qwen3_vl_moe qwen4_exp qwen4_moe solar_open
    unlimited_ocr
"""
BLOCKS: dict[str, type[PackedBlock]] = dict.fromkeys(_PLAIN.split(), PackedBlock)
BLOCKS |= dict.fromkeys(("beam", "laguna", "minimax_m3_vl", "step3p7"), PackedScalingBlock)
BLOCKS |= dict.fromkeys(("aria", "jetmoe"), PackedTopSoftmaxBlock)
BLOCKS |= dict.fromkeys(("diffusion_gemma", "gemma4"), PackedGemmaBlock)
BLOCKS |= {"afmoe": PackedAfmoeBlock, "cohere2_moe": PackedAveragingBlock, "dbrx": PackedDbrxBlock}
BLOCKS |= {"deepseek_v4": PackedTokenBlock, "gpt_oss": PackedScoringBlock, "inkling": PackedInklingBlock}
BLOCKS |= {"jamba": PackedJambaBlock, "llama4": PackedLlama4Block, "longcat_flash": PackedLongcatBlock}
# The classes of the blocks whose experts we cannot run apart from them.
INDIVISIBLE = ("AriaTextMoELayer", "DbrxFFN", "JetMoeMoE")
