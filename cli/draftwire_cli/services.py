"""`draftwire drafter`, `verifier` and `serve`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from draftwire.compute import Compute, Ranks
from draftwire.errors import require
from draftwire.plan import Disabled
from draftwire_cli import options as o

if TYPE_CHECKING:
    from draftwire_drafter.engine import DraftEngine
    from draftwire_verifier.api.verifier import Verifier


def drafter(
    context: Context,
    model: Annotated[str, Option(help=o.DRAFTER_NAMES)],
    target: Annotated[str | None, Option(help="The model that an EAGLE-3 head drafts for.")] = None,
    listen: o.Listen = "127.0.0.1:50052",
    metrics_listen: o.MetricsListen = "127.0.0.1:9465",
    checkpoint_dir: o.CheckpointDir = None,
    checkpoint_budget: Annotated[str, Option(help="Disk for the checkpoints.")] = "4GiB",
    kv_budget: o.KVBudget = "2GiB",
    prefix_budget: o.PrefixBudget = "512MiB",
    quantization: Annotated[
        o.Quantization, Option(help="How the draft model's weights are held.")
    ] = o.Quantization.int8,
    draft_vocabulary: Annotated[Path | None, Option(help="A JSON list of the only token ids to draft.")] = None,
    threads: o.Threads = None,
    device: o.Device = "cpu",
    stall_seconds: o.StallSeconds = 120,
    log_format: o.LogFormatOption = o.LogFormat.text,
    log_level: o.LogLevelOption = o.LogLevel.info,
    token_file: o.TokenFile = None,
    tls_cert: o.Cert = None,
    tls_key: o.Key = None,
    tls_client_ca: o.CA = None,
    supervised: o.Supervised = False,
) -> None:
    """Serve drafts. A bearer token can also come from DRAFTWIRE_DRAFTER_TOKEN."""
    from draftwire.serving.host import Host, HostSettings
    from draftwire.serving.security import Security
    from draftwire_cli import lifecycle
    from draftwire_drafter import service
    from draftwire_drafter.providers.spec import ProviderSpec

    def load() -> "DraftEngine":
        budgets = [
            o.size(f"--{name}-budget", context.params[f"{name}_budget"]) for name in ("kv", "prefix", "checkpoint")
        ]
        provider = ProviderSpec.find(model, target).build(
            device=device,
            threads=threads,
            int8=quantization == "int8",
            vocabulary_file=draft_vocabulary,
            progress=not supervised,
        )
        from draftwire_drafter.checkpoints.store import Checkpoints
        from draftwire_drafter.engine import DraftEngine

        engine = DraftEngine(
            model,
            provider,
            Checkpoints(provider, budgets[1], checkpoint_dir, budgets[2]),
            budgets[0],
            Compute.here(device, threads),
        )
        lifecycle.loaded(context.params, namespace=provider.checkpoint_namespace(), token=security.token is not None)
        return engine

    with lifecycle.service_process("drafter", context.params):
        security = Security(o.token(token_file, "DRAFTWIRE_DRAFTER_TOKEN"), o.tls(tls_client_ca, tls_cert, tls_key))
        host: Host[service.Drafter] = Host(
            HostSettings(listen, o.optional_address(metrics_listen), None, security, 0, stall_seconds)
        )
        lifecycle.run_host(host, lambda: service.serve(host, load))


def verifier(
    context: Context,
    model: o.Model,
    drafter: Annotated[
        str | None, Option(help="HOST:PORT of drafters, with commas between. A name stands for all its addresses.")
    ] = None,
    plan: o.PlanOption = None,
    listen: o.Listen = "127.0.0.1:50051",
    http_listen: o.HttpListen = "127.0.0.1:8000",
    metrics_listen: o.MetricsListen = "127.0.0.1:9464",
    max_draft_tokens: o.MaxDraftTokens = None,
    fixed_depth: o.FixedDepth = False,
    draft_timeout: o.DraftTimeout = "auto",
    lookahead: o.Lookahead = None,
    adapter: Annotated[list[str] | None, Option(help="NAME=FOLDER of a LoRA adapter. May be repeated.")] = None,
    kv_dtype: Annotated[o.KVDtype, Option(help="The precision of the KV cache.")] = o.KVDtype.float16,
    kv_budget: o.KVBudget = "4GiB",
    prefix_budget: o.PrefixBudget = "1GiB",
    tap_buffer: Annotated[str, Option(help="Hidden states that a row keeps for a tapped drafter.")] = "64MiB",
    max_context: Annotated[int | None, Option(min=2, help="Cap the model's context, in tokens.")] = None,
    max_rows: Annotated[int, Option(min=1, help="The most rows in a pass.")] = 64,
    max_waiting: Annotated[int, Option(min=0, help="Refuse requests when this many more are waiting.")] = 1024,
    idle_row_seconds: Annotated[int, Option(min=1, help="Close a Verify row that is idle for longer.")] = 300,
    threads: o.Threads = None,
    device: o.Device = "cpu",
    drain_seconds: Annotated[float, Option(min=0, help="How long SIGTERM lets running requests finish.")] = 30,
    stall_seconds: o.StallSeconds = 120,
    log_format: o.LogFormatOption = o.LogFormat.text,
    log_level: o.LogLevelOption = o.LogLevel.info,
    token_file: o.TokenFile = None,
    tls_cert: o.Cert = None,
    tls_key: o.Key = None,
    tls_client_ca: o.CA = None,
    drafter_token_file: o.TokenFile = None,
    drafter_tls_ca: o.CA = None,
    drafter_tls_cert: o.Cert = None,
    drafter_tls_key: o.Key = None,
    supervised: o.Supervised = False,
) -> None:
    """Serve the target.

    Bearer tokens can also come from DRAFTWIRE_VERIFIER_TOKEN and DRAFTWIRE_VERIFIER_DRAFTER_TOKEN.
    """
    from draftwire.serving.host import Host, HostSettings
    from draftwire.serving.security import Security
    from draftwire_cli import lifecycle, planning
    from draftwire_verifier.api import service

    def load(ranks: Ranks, device: str, threads: int) -> "Verifier":
        kv_bytes, prefix_bytes = o.size("--kv-budget", kv_budget), o.size("--prefix-budget", prefix_budget)
        tap_bytes = o.size("--tap-buffer", tap_buffer)
        timeout, adapters = o.timeout(draft_timeout), _adapters(adapter or [], model)
        chosen = planning.plan_from_flags(drafter, plan, max_draft_tokens, lookahead)
        review = planning.review(model, chosen, device, read_remote_model=False)
        files, chosen = review.admitted(), planning.effective(chosen)
        link_token = o.token(drafter_token_file, "DRAFTWIRE_VERIFIER_DRAFTER_TOKEN")
        link_tls = o.tls(drafter_tls_ca, drafter_tls_cert, drafter_tls_key)
        link = planning.open_link(chosen, review.draft, device, threads, link_token, link_tls)

        from draftwire_cli.target import load_target
        from draftwire_verifier.api.verifier import Settings, Verifier
        from draftwire_verifier.limits import Limits
        from draftwire_verifier.speculation.drafting import DraftSettings

        limits = Limits(max_rows=max_rows, max_waiting_requests=max_waiting, idle_row_seconds=idle_row_seconds)
        if_free = drafter is not None and lookahead is None and chosen.mode != "disabled"
        drafting = DraftSettings(chosen, fixed_depth, timeout, Compute.here(device, threads), tap_bytes, if_free)
        settings = Settings(drafting, kv_bytes, prefix_bytes, max_context, adapters, limits)
        loaded = Verifier(files, load_target(files, ranks, device, threads, kv_dtype), settings, link)
        info = loaded.info()
        lifecycle.loaded(
            context.params,
            plan=chosen.model_dump(),
            lookahead="where the drafter has compute of its own" if if_free else lookahead,
            max_draft_tokens=settings.drafting.depth,
            max_context=info.max_context,
            threads=threads,
            backend=info.backend,
            exact=info.exact,
            token=security.token is not None,
        )
        return loaded

    with lifecycle.service_process("verifier", context.params):
        ranks = Ranks.from_environment()
        place = ranks, ranks.device(device), ranks.threads(threads)
        if ranks.rank:
            from draftwire_cli.target import follow

            follow(planning.review(model, Disabled(), device, read_remote_model=False).admitted(), *place)
            return
        security = Security(o.token(token_file, "DRAFTWIRE_VERIFIER_TOKEN"), o.tls(tls_client_ca, tls_cert, tls_key))
        others = o.optional_address(metrics_listen), o.optional_address(http_listen)
        host: Host[Verifier] = Host(HostSettings(listen, *others, security, drain_seconds, stall_seconds))
        lifecycle.run_host(host, lambda: service.serve(host, lambda: load(*place)))


def _adapters(entries: list[str], model: str) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for entry in entries:
        name, _, source = entry.partition("=")
        require(name and source, f"--adapter: {entry!r} is not NAME=FOLDER")
        require(name not in (model, *adapters), f"--adapter: the name {name!r} is taken")
        adapters[name] = source
    return adapters


def serve(
    model: o.Model = o.TARGET,
    draft_model: o.DraftModel = None,
    listen: Annotated[str | None, Option(help="HOST:PORT for gRPC.", show_default="127.0.0.1:50051")] = None,
    http_listen: Annotated[
        str | None, Option(help="HOST:PORT for HTTP, or off.", show_default="127.0.0.1:8000")
    ] = None,
    max_draft_tokens: o.MaxDraftTokens = None,
    fixed_depth: o.FixedDepth = False,
    checkpoint_dir: o.CheckpointDir = None,
    threads: o.Threads = None,
) -> None:
    """Run both services as two processes.

    Their other settings come from the DRAFTWIRE_DRAFTER_* and DRAFTWIRE_VERIFIER_* variables.
    """
    from draftwire_cli.pair import Processes, admit, serve_pair

    draft_model = draft_model or o.DRAFTER
    admit(model, draft_model=draft_model)
    with Processes() as processes:
        status = serve_pair(
            processes,
            {"model": draft_model, "target": model, "checkpoint_dir": checkpoint_dir, "threads": threads},
            {
                "model": model,
                "listen": listen,
                "http_listen": http_listen,
                "max_draft_tokens": max_draft_tokens,
                "fixed_depth": fixed_depth,
                "threads": threads,
            },
        )
    sys.exit(status)
