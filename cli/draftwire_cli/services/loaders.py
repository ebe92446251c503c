"""Turns the verifier's settings into a loader for each of its models, and gives each a share of the memory."""

import itertools
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from draftwire.compute import Ranks
from draftwire.errors import DraftwireError, require
from draftwire.sources.files import read_config
from draftwire_cli.services import build, planning
from draftwire_cli.services.config import FIRST_MODEL_FLAGS, VerifierConfig
from draftwire_cli.services.fit import check_fit, loaded_weight_bytes
from draftwire_cli.services.memory import BudgetFlags, DeviceMemory, ModelShares
from draftwire_verifier.api.dialects.parsing import ModelNames
from draftwire_verifier.api.models import ModelRegistry

if TYPE_CHECKING:
    from draftwire_verifier.api.verifier import Verifier

log = logging.getLogger(__name__)

Load = Callable[[VerifierConfig], "Verifier"]
Release = Callable[[VerifierConfig], None]


class TargetLoader:
    def __init__(self, config: VerifierConfig, shares: ModelShares, load: Load, release: Release) -> None:
        self._config, self._shares, self._load, self._release = config, shares, load, release
        self.name = config.model
        self.names = ModelNames.of(config.model, config.served_model_name or (), build.parse_adapters(config))
        self._plan = planning.plan_from_flags(config.drafter, config.plan, config.max_draft_tokens)
        self._with_drafter = build.drafts_here(self._plan)
        self._budgets = BudgetFlags.parse(config)

    def note_size(self) -> None:
        weights = loaded_weight_bytes(self.name, self._config.quantization)
        self._shares.add(self.name, weights, self._with_drafter, self._budgets)

    def download(self) -> int:
        config = self._config
        check_fit(self.name, DeviceMemory.measure(config.device), self._with_drafter, config.quantization)
        planning.review(self.name, self._plan, config.device, tokenizer=config.tokenizer).admitted().weight_files()
        self.note_size()
        self._config = replace(config, cache_bytes=self._shares.cache_bytes(self.name))
        return self._shares.total_bytes(self.name)

    def load(self) -> "Verifier":
        return self._load(self._config)

    def release(self) -> None:
        self._release(self._config)
        if self._config.device.startswith("cuda"):
            import torch

            torch.cuda.empty_cache()


def _configs(config: VerifierConfig) -> list[VerifierConfig]:
    """Return the settings of each model. They are the same, apart from those that describe the first."""
    shared = replace(config, **{name: getattr(VerifierConfig, name) for name in FIRST_MODEL_FLAGS})
    drafters = config.other_drafter or itertools.repeat(config.drafter)
    others = zip(config.other_model or (), drafters, strict=False)
    return [config, *(replace(shared, model=model, drafter=drafter) for model, drafter in others)]


def build_registry(config: VerifierConfig, load: Load, release: Release = lambda _: None) -> ModelRegistry:
    shares = ModelShares(DeviceMemory.measure(config.device))
    loaders = [TargetLoader(each, shares, load, release) for each in _configs(config)]
    if len(loaders) > 1:
        _prepare_several(loaders)
    return ModelRegistry(loaders, config.limits, shares.capacity)


def _prepare_several(loaders: list[TargetLoader]) -> None:
    """Check what can be checked without weights, and do now the imports that a first request would wait for."""
    require(Ranks.from_environment().count == 1, "a sharded verifier serves one model")
    for first, second in itertools.combinations(loaders, 2):
        same = first.names.all & second.names.all
        require(not same, f"two models have the name {min(same, default='')!r}")
    for loader in loaders:
        try:
            read_config(loader.name, headers_only=True)
        except DraftwireError as error:
            log.warning("requests for %r will fail while this lasts: %s", loader.name, error.message)
        else:
            loader.note_size()
    import draftwire.runtime.models.loading  # noqa: F401
    import draftwire_verifier.api.verifier  # noqa: F401
