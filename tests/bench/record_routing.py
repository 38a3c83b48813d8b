"""Records which experts a trained model picks on several kinds of text, for `moe bench --trace` and bench_cache_policy.

A model routes a token in the same way whether it reads or generates it, so one forward pass gives the trace of decoding
that text. docs/offloading.md describes the files.
"""

import argparse
import inspect
import json
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers


def texts() -> dict[str, str]:
    """Text that any machine with Python has."""
    return {
        "prose": topics["execmodel"],
        "code": inspect.getsource(json.decoder),
        "legal": (Path(sysconfig.get_path("stdlib")) / "LICENSE.txt").read_text()[2500:],
        "numbers": "\n".join(f"{i * 37 % 101} * {i * 53 % 89} = {i * 37 % 101 * (i * 53 % 89)}" for i in range(300)),
    }


def record(model: transformers.PreTrainedModel, tokens: torch.Tensor) -> torch.Tensor:
    picks: list[torch.Tensor] = []
    hooks = [
        module.register_forward_pre_hook(lambda _, arguments: picks.append(arguments[1]))
        for name, module in model.named_modules()
        if name.endswith(".experts")
    ]
    with torch.no_grad():
        model(tokens, use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(picks, dim=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=1024)
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModel.from_pretrained(options.model)
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts().items():
        ids = record(model, tokenizer(text, return_tensors="pt").input_ids[:, : options.tokens])
        lines = (" ".join(",".join(map(str, layer)) for layer in token) + "\n" for token in ids.tolist())
        (options.folder / f"{name}.txt").write_text("".join(lines))
        print(name, tuple(ids.shape))


if __name__ == "__main__":
    main()
