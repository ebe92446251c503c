"""Speculative decoding as two gRPC services.

Public: the names below and the modules `draft`, `mtp`, `plan`, `provider`, `verify`, `vllm` and `v1`.
"""

from draftwire.channels import TLS
from draftwire.client import AsyncClient, Client, DrafterClient
from draftwire.errors import Code, DraftwireError
from draftwire.generation import Completion, Info
from draftwire.sampling import Sampling

__all__ = ["TLS", "AsyncClient", "Client", "Code", "Completion", "DrafterClient", "DraftwireError", "Info", "Sampling"]
