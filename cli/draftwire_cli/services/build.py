"""Builds a service from its settings. Whatever can be refused cheaply is refused before torch is imported."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from draftwire.channels import Endpoint
from draftwire.compute import Compute, Ranks
from draftwire.errors import Code, DraftwireError, require
from draftwire.inputs.address import Address
from draftwire.inputs.textfile import read_text
from draftwire.link import Link, admission
from draftwire.link.remote import RemoteLink
from draftwire.plan import Disabled, External, OnDevice, Plan, Remote
from draftwire.provider import Provider
from draftwire.request import Request
from draftwire.runtime.weight_cache import WeightCache
from draftwire.sources import context
from draftwire.sources.files import ModelFiles, digest_files
from draftwire.sources.implementation import max_context
from draftwire_cli import options
from draftwire_cli.services import auto, planning
from draftwire_cli.services.config import DrafterConfig, ServiceConfig, VerifierConfig
from draftwire_cli.services.fit import check_fit
from draftwire_cli.services.memory import BudgetFlags, DeviceMemory
from draftwire_drafter.providers.spec import ProviderSpec
from draftwire_verifier.api.jobs import ModelWorkers
from draftwire_verifier.api.settings import ChatSettings, VerifierSettings
from draftwire_verifier.speculation.settings import DraftSettings

if TYPE_CHECKING:
    from draftwire.runtime.models.model import Model
    from draftwire_drafter.engine import DraftEngine
    from draftwire_verifier.api.verifier import Verifier

log = logging.getLogger(__name__)

_LOOPBACK = ("127.0.0.1", "::1", "localhost")


def _compute(config: ServiceConfig) -> Compute:
    from draftwire.runtime.backends.devices import device_identity

    device = config.device
    with contextlib.suppress(DraftwireError):  # a provider that has no model never opens its device
        device = device_identity(device)
    return config.compute or Compute.here(device, config.threads)


def load_provider(config: DrafterConfig, say: Callable[[str], None] = log.info) -> tuple[str, Provider]:
    """Return the provider's name and the provider. `say` is told what `auto` chooses."""

    def load(spec: ProviderSpec) -> tuple[str, Provider]:
        return spec.name, spec.build(
            device=config.device,
            threads=config.threads,
            quantization=config.quantization,
            vocabulary_file=config.draft_vocabulary,
        )

    def target() -> ModelFiles:
        require(config.target, "--model auto and --tokenizer need --target")
        return ModelFiles.open(str(config.target), config.tokenizer)

    if config.model == "auto":
        return auto.choose(target(), load, say)
    spec = ProviderSpec.find(config.model, target() if config.tokenizer else config.target)
    if config.target and not isinstance(spec.source, ModelFiles) and spec.source.tokenizer_fingerprint:
        spec.pairing(target())  # a draft model suits any target, and need not open it
    return load(spec)


def build_drafter(
    config: DrafterConfig, load: Callable[[DrafterConfig], tuple[str, Provider]] = load_provider
) -> "DraftEngine":
    budgets = BudgetFlags.parse(config)
    if config.device == "cuda:last":
        import torch

        config = replace(config, device=f"cuda:{max(torch.cuda.device_count() - 1, 0)}")
    name, provider = load(config)

    from draftwire_drafter.engine import DraftEngine

    has_model = provider.bytes_per_token > Provider.bytes_per_token  # any other provider never opens its device
    memory = DeviceMemory.measure(config.device if has_model else "cpu")
    caches = budgets.settings(memory.for_drafter_caches(beside_verifier=config.supervised), memory.is_gpu)
    return DraftEngine(name, provider, caches, _compute(config), config.window)


def with_context_flags(files: ModelFiles, config: VerifierConfig) -> ModelFiles:
    """Return the model with the rope that --yarn-factor and --max-context ask for."""
    require(config.yarn_factor or not config.yarn_original_context, "--yarn-original-context needs --yarn-factor")
    changed = files.config
    if config.yarn_factor:
        changed = context.with_yarn(changed, config.yarn_factor, config.yarn_original_context)
    changed = context.with_context(changed, config.max_context)
    longest = max_context(context.with_long_factors(changed))
    if config.max_context is None and longest > max_context(changed):
        log.warning("the context is %d tokens; --max-context can raise it to %d", max_context(changed), longest)
    return replace(files, config=changed)


def load_target(files: ModelFiles, config: VerifierConfig) -> "Model":
    """Load the whole target, or under torchrun this rank's part of it."""
    from draftwire.runtime.backends.devices import open_ops
    from draftwire.runtime.models.loading import load_model
    from draftwire.runtime.weights.formats import FORMATS

    ops, ranks = open_ops(config.device, config.threads), Ranks.from_environment()
    quantization = None if config.quantization == "none" else FORMATS[config.quantization.upper()]
    if ranks.count == 1:
        budget = options.parse_size("--weight-cache-budget", config.weight_cache_budget)
        cache = WeightCache(files.weight_files(), budget) if budget else None
        ops.use_weight_cache(cache)
        model = load_model(files, ops, kv_dtype=config.kv_dtype, quantization=quantization)
        ops.use_weight_cache(None)
        if cache:
            cache.save()
        return model

    from draftwire.runtime.backends.sharded import ShardedOps

    sharded = ShardedOps(ops, ranks, files.config_digest[:16])
    model = load_model(files, sharded, kv_dtype=config.kv_dtype, quantization=quantization)
    sharded.finish_loading()
    linear_bytes = sum(matrix.data.nbytes for matrix in sharded.slices)
    log.info("sharded", extra={"fields": {"rank": ranks.rank, "ranks": ranks.count, "linear_bytes": linear_bytes}})
    return model


def build_verifier(
    config: VerifierConfig, load: Callable[[ModelFiles, VerifierConfig], "Model"] = load_target
) -> "Verifier":
    budgets = BudgetFlags.parse(config)
    tap_bytes = options.parse_size("--tap-buffer", config.tap_buffer)
    history_bytes = options.parse_size("--history-budget", config.history_budget)
    timeout = options.parse_draft_timeout(config.draft_timeout)
    adapters, chat = parse_adapters(config), _chat(config)
    plan = planning.plan_from_flags(config.drafter, config.plan, config.max_draft_tokens)
    memory = DeviceMemory.measure(config.device)
    check_fit(config.model, memory, drafts_here(plan), config.quantization, Ranks.from_environment().count)
    review = planning.review(config.model, plan, config.device, tokenizer=config.tokenizer)
    files = with_context_flags(review.admitted(), config)
    if config.pair_drafter and not _has_drafter(config.pair_drafter, files):
        config, plan = replace(config, drafter=None), Disabled()
    planning.warn_of_idle_lookahead(plan, config.lookahead)
    link = _remote_link(plan, files, config)
    limits = replace(config.limits, max_rows=config.max_rows, max_waiting_requests=config.max_waiting)
    limits = replace(limits, idle_row_seconds=config.idle_row_seconds)
    workers = ModelWorkers(files, chat, limits)
    model = load(files, config)
    memory = DeviceMemory.measure(config.device)
    caches = budgets.settings(config.cache_bytes or memory.for_verifier_caches(drafts_here(plan)), memory.is_gpu)
    files_digest = files.config_digest + digest_files(files.weight_files()) if caches.folder else ""
    # Only a loaded model knows whether it can be tapped.
    unsupported = review.unsupported | ({} if model.supports_taps else {admission.Mechanism.Observation: "this target"})
    planning.refuse(admission.missing(review.needs, unsupported))
    if review.draft:
        link = _local_link(plan, review.draft, model, config)

    from draftwire_verifier.api.verifier import Verifier

    drafting = DraftSettings(
        plan=plan,
        compute=_compute(config),
        tap_bytes=tap_bytes,
        history_bytes=history_bytes if caches.prefix_bytes else 0,  # with no prefix cache, requests share nothing
        fixed_depth=config.fixed_depth,
        timeout_seconds=timeout,
        lookahead="auto" if config.drafter and config.lookahead is None else config.lookahead,
        max_draft_tokens=0 if config.plan is not None and isinstance(plan, Disabled) else config.max_draft_tokens,
    )
    mechanisms = admission.available(unsupported)
    settings = VerifierSettings(drafting, caches, files_digest, config.max_context, adapters, limits, chat, mechanisms)
    return Verifier(files, model, settings, link, workers)


def _has_drafter(name: str, target: ModelFiles) -> bool:
    """Whether a pair needs its drafter's process. A name that is plainly wrong raises, while nothing is served yet."""
    if name == "auto":
        return any(auto.choices(target))
    try:
        ProviderSpec.find(name, target, headers_only=True)
    except DraftwireError as error:
        if error.code is not Code.UNAVAILABLE:
            raise
    return True


def drafts_here(plan: Plan) -> bool:
    """Whether the plan's drafter shares this process's memory limit."""
    if isinstance(plan, External) and isinstance(plan.placement, Remote):
        return any(Address.parse(address).host in _LOOPBACK for address in plan.placement.addresses)
    return not isinstance(plan, Disabled)


def _chat(config: VerifierConfig) -> ChatSettings:
    variables = options.parse_template_kwargs(config.chat_template_kwargs)
    template = read_text(config.chat_template) if config.chat_template else None
    require(template is None or template.strip(), f"--chat-template: {config.chat_template} is empty")
    flags = {name: getattr(config, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    sampling = Request.read(flags).model_dump(include=set(flags), exclude_unset=True)
    return ChatSettings(template, variables, config.generation_config, sampling)


def parse_adapters(config: VerifierConfig) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for entry in config.adapter or []:
        name, _, source = entry.partition("=")
        require(name and source, f"--adapter: {entry!r} is not NAME=FOLDER")
        require(name not in (config.model, *adapters), f"--adapter: the name {name!r} is taken")
        adapters[name] = source
    return adapters


def _remote_link(plan: Plan, target: ModelFiles, config: VerifierConfig) -> Link | None:
    if not (isinstance(plan, External) and isinstance(plan.placement, Remote)):
        return None
    token = options.read_token(config.drafter_token_file, "DRAFTWIRE_VERIFIER_DRAFTER_TOKEN")
    tls = options.tls_config(config.drafter_tls_ca, config.drafter_tls_cert, config.drafter_tls_key)
    endpoints = [Endpoint(address, token, tls) for address in plan.placement.addresses]
    file = config.drafter_token_file
    token_file = file if file and file.is_file() else None
    return RemoteLink(endpoints, plan.model, target.tokenizer_json, token_file, starts_later=bool(config.pair_drafter))


def _local_link(plan: Plan, draft: ProviderSpec, target: "Model", config: VerifierConfig) -> Link:
    from draftwire_drafter.local_link import LocalLink

    own_device = (
        plan.placement.device.device if isinstance(plan, External) and isinstance(plan.placement, OnDevice) else None
    )

    def load(local: DrafterConfig) -> tuple[str, Provider]:
        target_model = None if own_device else target
        return draft.name, draft.build(device=local.device, threads=local.threads, target_model=target_model)

    local = DrafterConfig(model=draft.name, device=own_device or config.device, threads=config.threads, supervised=True)
    local = replace(local, checkpoint_dir=config.checkpoint_dir, checkpoint_budget=config.checkpoint_budget)
    return LocalLink(build_drafter(local, load), own_queue=own_device is not None)
