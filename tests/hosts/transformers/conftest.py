"""Lets these tests use the comparison of the package's tests."""

import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parents[1] / "python"))


@pytest.fixture(autouse=True)
def _inference() -> Iterator[None]:
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def qwen(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A saved model with shared experts, whose blocks the library reads whole."""
    import tiny

    return tiny.save("qwen2_moe", tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="session")
def laguna(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A saved model whose routers stay transformers'."""
    import tiny

    return tiny.save("laguna", tmp_path_factory.mktemp("laguna"))
