"""Speculative decoding as two gRPC services.

Public: the names below and the modules `draft`, `mtp`, `plan`, `provider`, `verify`, `vllm` and `v1`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from draftwire.errors import Code, DraftwireError
from draftwire.sampling import Sampling

if TYPE_CHECKING:
    from draftwire.channels import TLS
    from draftwire.client import AsyncClient, Client, DrafterClient
    from draftwire.generation import Completion, Info

__all__ = ["TLS", "AsyncClient", "Client", "Code", "Completion", "DrafterClient", "DraftwireError", "Info", "Sampling"]


def __getattr__(name: str) -> Any:
    """Import the public names on first use, so that importing any one module does not load gRPC and pydantic."""
    if name in ("draft", "plan", "provider", "verify", "v1"):
        return importlib.import_module(f"draftwire.{name}")
    if name in __all__:
        return getattr(importlib.import_module("draftwire.client"), name)
    raise AttributeError(f"module 'draftwire' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
