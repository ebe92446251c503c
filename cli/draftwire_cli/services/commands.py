"""`draftwire drafter` and `draftwire verifier`."""

import signal
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from draftwire_cli import options
from draftwire_cli.services.config import DrafterConfig, VerifierConfig

if TYPE_CHECKING:
    from draftwire.runtime.models.model import Model
    from draftwire.sources.files import ModelFiles
    from draftwire_drafter.engine import DraftEngine
    from draftwire_verifier.api.models import ModelRegistry
    from draftwire_verifier.api.verifier import Verifier


@options.with_flags(DrafterConfig)
def drafter(**flags: Any) -> None:
    """Serve drafts. A bearer token can also come from DRAFTWIRE_DRAFTER_TOKEN."""
    from draftwire_cli.services.build import build_drafter, load_provider
    from draftwire_cli.services.lifecycle import ServiceProcess
    from draftwire_drafter import service

    config = DrafterConfig(**flags)

    def load() -> "DraftEngine":
        engine = build_drafter(config, lambda config: load_provider(config, process.say))
        info = engine.describe(None)
        process.loaded(model=info.model, namespace=info.checkpoint_namespace)
        return engine

    with ServiceProcess("drafter", config) as process:
        process.run(service.serve, load)


@options.with_flags(VerifierConfig)
def verifier(**flags: Any) -> None:
    """Serve the target, or several.

    Bearer tokens can also come from DRAFTWIRE_VERIFIER_TOKEN and DRAFTWIRE_VERIFIER_DRAFTER_TOKEN.
    """
    from draftwire_verifier.api.root_worker import root_server

    root_server.prepare_in_background()  # it imports on another core while this process does

    from draftwire.compute import Ranks
    from draftwire.plan import Disabled
    from draftwire_cli.services.auto import LOOKUP_NOTE
    from draftwire_cli.services.build import build_verifier, load_target
    from draftwire_cli.services.lifecycle import ServiceProcess
    from draftwire_cli.services.loaders import build_registry
    from draftwire_verifier.api import service

    config = VerifierConfig(**flags)

    def fetch_and_load(files: "ModelFiles", config: VerifierConfig) -> "Model":
        files.weight_files()
        if config.pair_drafter == "auto" and not config.drafter:
            process.say(LOOKUP_NOTE)
        if config.drafter:
            process.tell_parent(downloaded=config.model)
        return load_target(files, config)

    def load_one(config: VerifierConfig) -> "Verifier":
        loaded = build_verifier(config, fetch_and_load)
        if not isinstance(loaded.info().plan, Disabled):
            process.tell_parent(loaded=config.model)
        return loaded

    def load() -> "ModelRegistry":
        registry = build_registry(config, load_one, release=lambda each: process.tell_parent(unloaded=each.model))
        only = registry.models[0].verifier
        process.loaded(threads=config.threads, **(_effective_settings(only) if only else {}))
        return registry

    with ServiceProcess("verifier", config) as process:
        ranks = Ranks.from_environment()
        config = replace(config, device=ranks.device(config.device), threads=ranks.threads(config.threads))
        if ranks.rank:
            _run_worker_rank(config)
        else:
            process.run(service.serve, load)


def _effective_settings(loaded: "Verifier") -> dict[str, object]:
    info = loaded.info()
    return {
        "plan": info.plan.model_dump(),
        "max_draft_tokens": getattr(info.plan, "max_draft_tokens", 0),
        "max_context": info.max_context,
        "cache_bytes": loaded.cache_bytes,
        "backend": info.backend,
        "exact": info.exact,
    }


def _run_worker_rank(config: VerifierConfig) -> None:
    """Load this rank's part of a sharded target, and compute for rank 0 until it closes."""
    from draftwire.runtime.backends.sharded import ShardedOps
    from draftwire.sources.files import ModelFiles
    from draftwire_cli.services.build import load_target, with_context_flags

    ops = load_target(with_context_flags(ModelFiles.open(config.model, config.tokenizer), config), config).ops
    assert isinstance(ops, ShardedOps)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)  # torchrun signals every rank, and rank 0 needs the others to drain
    ops.run_worker()
