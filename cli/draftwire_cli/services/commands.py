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
    from draftwire_verifier.api.verifier import Verifier


@options.with_flags(DrafterConfig)
def drafter(**flags: Any) -> None:
    """Serve drafts. A bearer token can also come from DRAFTWIRE_DRAFTER_TOKEN."""
    from draftwire_cli.services.build import build_drafter, load_provider
    from draftwire_cli.services.lifecycle import ServiceProcess
    from draftwire_drafter import service

    config = DrafterConfig(**flags)

    def load() -> "DraftEngine":
        engine = build_drafter(config, lambda config: load_provider(config, process.say, process.await_turn))
        info = engine.describe(None)
        process.loaded(model=info.model, namespace=info.checkpoint_namespace)
        return engine

    with ServiceProcess("drafter", config) as process:
        process.run(service.serve, load)


@options.with_flags(VerifierConfig)
def verifier(**flags: Any) -> None:
    """Serve the target.

    Bearer tokens can also come from DRAFTWIRE_VERIFIER_TOKEN and DRAFTWIRE_VERIFIER_DRAFTER_TOKEN.
    """
    from draftwire.compute import Ranks
    from draftwire_cli.services.build import build_verifier, load_target
    from draftwire_cli.services.lifecycle import ServiceProcess
    from draftwire_verifier.api import service

    config = VerifierConfig(**flags)

    def fetch_and_load(files: "ModelFiles", config: VerifierConfig) -> "Model":
        files.weight_files()
        process.tell_parent(fetched=True)
        return load_target(files, config)

    def load() -> "Verifier":
        loaded = build_verifier(config, fetch_and_load)
        info = loaded.info()
        if_free = config.drafter and config.lookahead is None and info.plan.mode != "disabled"
        process.loaded(
            plan=info.plan.model_dump(),
            lookahead="where the drafter has compute of its own" if if_free else config.lookahead,
            max_draft_tokens=getattr(info.plan, "max_draft_tokens", 0),
            max_context=info.max_context,
            threads=config.threads,
            backend=info.backend,
            exact=info.exact,
        )
        return loaded

    with ServiceProcess("verifier", config) as process:
        ranks = Ranks.from_environment()
        config = replace(config, device=ranks.device(config.device), threads=ranks.threads(config.threads))
        if ranks.rank:
            _follow(config)
        else:
            process.run(service.serve, load)


def _follow(config: VerifierConfig) -> None:
    """All that a rank other than 0 does."""
    from draftwire.runtime.backends.sharded import ShardedOps
    from draftwire.sources.files import ModelFiles
    from draftwire_cli.services.build import load_target

    ops = load_target(ModelFiles.open(config.model, config.tokenizer), config).ops
    assert isinstance(ops, ShardedOps)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)  # torchrun signals every rank, and rank 0 needs the others to drain
    ops.run_worker()
