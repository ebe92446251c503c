"""The operator's settings of a verifier."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from draftwire.link.admission import Mechanism
from draftwire.runtime.prefix.settings import CacheSettings
from draftwire_verifier.limits import Limits
from draftwire_verifier.speculation.settings import DraftSettings


@dataclass(frozen=True)
class ChatSettings:
    template: str | None = None  # in place of the model's own
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # a request's own win
    generation_config: bool | None = None  # whether the publisher's sampling is the default; None means over HTTP alone
    sampling: Mapping[str, float] = field(default_factory=dict)  # defaults, which win over the publisher's


@dataclass(frozen=True)
class VerifierSettings:
    drafting: DraftSettings
    caches: CacheSettings
    files_digest: str  # of the model's config and weights, if checkpoints are kept on disk
    max_context: int | None
    adapters: Mapping[str, str]  # name to folder or Hub name
    limits: Limits
    chat: ChatSettings
    mechanisms: frozenset[Mechanism]  # what admission found this backend and model to have
