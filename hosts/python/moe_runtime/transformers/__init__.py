"""Makes a transformers model use moe-runtime.

`from_pretrained` loads a model with its experts and its quantized matrices packed. Importing this module also registers
"moe_runtime" with ExpertsInterface, for a model that is in memory already:
`model.set_experts_implementation("moe_runtime")`.
"""

from transformers.integrations.moe import ExpertsInterface

from ._interface import experts_forward
from ._load import from_pretrained

__all__ = ["from_pretrained"]

ExpertsInterface.register("moe_runtime", experts_forward)
