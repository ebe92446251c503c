"""What an operator says about how requests are read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ChatSettings:
    template: str | None = None  # in place of the model's own
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # a request's own win
    generation_config: bool = False  # the publisher's sampling, for the fields that a request leaves out
    served_names: Sequence[str] = ()  # over HTTP, beside the model's own
