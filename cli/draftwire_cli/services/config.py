"""Each service's settings. An annotated field is also a flag and an environment variable."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from draftwire_cli import options
from draftwire_verifier.limits import Limits

if TYPE_CHECKING:
    from draftwire.compute import Compute

FIRST_MODEL_FLAGS = (
    "tokenizer",
    "chat_template",
    "adapter",
    "served_model_name",
    "yarn_factor",
    "yarn_original_context",
)
SMALL_DRAFTER_BUDGETS = {"KV": 384 << 20, "PREFIX": 128 << 20}  # of each drafter, where there are several models

Listen = Annotated[str, Option(help="HOST:PORT for gRPC.")]
MetricsListen = Annotated[str, Option(help="HOST:PORT for /metrics, or off.")]


@dataclass(frozen=True, kw_only=True)
class ServiceConfig:
    threads: options.Threads = None
    device: options.Device = "cpu"
    tokenizer: options.Tokenizer = None
    kv_budget: Annotated[
        str, Option(help="Memory for the KV cache of running requests, such as 512MiB. auto follows the machine.")
    ] = "auto"
    prefix_budget: Annotated[
        str, Option(help="Memory for the prefix cache. auto is what the running requests leave.")
    ] = "auto"
    checkpoint_dir: Annotated[
        Path | None, Option(help="Keep the prefix cache here too, across restarts. The files hold prompts.")
    ] = None
    checkpoint_budget: Annotated[str, Option(help="Disk space for that folder.")] = "4GiB"
    stall_seconds: Annotated[float, Option(min=0.1, help="Exit if one engine step takes longer than this.")] = 120
    log_format: Annotated[options.LogFormat, Option(help="How log lines are written.")] = options.LogFormat.text
    log_level: Annotated[options.LogLevel, Option(help="The lowest level that is logged.")] = options.LogLevel.info
    health_listen: Annotated[str, Option(help="HOST:PORT for gRPC health checks alone, with no TLS, or off.")] = "off"
    token_file: Annotated[
        Path | None,
        Option(help="A file with one token, or lines of NAME TOKEN."),
    ] = None
    tls_cert: options.Cert = None
    tls_key: options.Key = None
    tls_client_ca: options.CA = None
    supervised: Annotated[bool, Option("--supervised", hidden=True)] = False  # ends when its input closes
    report: Annotated[bool, Option("--report", hidden=True)] = False  # reports its progress and errors to its parent
    compute: "Compute | None" = None  # where it says that it runs, if not on `device` with `threads`


@dataclass(frozen=True, kw_only=True)
class DrafterConfig(ServiceConfig):
    device: Annotated[str, Option(help="A torch device, or cuda:last.")] = "cpu"
    model: Annotated[str, Option("--model", "-m", help=f"{options.DRAFTER_NAMES} With --target, auto chooses one.")]
    target: Annotated[str | None, Option(help="The model that it drafts for. auto and EAGLE-3 heads need it.")] = None
    listen: Listen = "127.0.0.1:50052"
    metrics_listen: MetricsListen = "127.0.0.1:9465"
    quantization: options.DrafterQuantization = options.DraftQuantization.int8
    window: Annotated[
        int | None,
        Option(
            min=0,
            help="Of a long row, a draft model reads the start and at least this many last tokens. 0 reads all.",
            show_default="256",
        ),
    ] = None
    draft_vocabulary: Annotated[Path | None, Option(help="A JSON list of the only token ids to draft.")] = None


@dataclass(frozen=True, kw_only=True)
class VerifierConfig(ServiceConfig):
    model: options.Model
    other_model: Annotated[
        list[str] | None, Option(help="One more target. May be repeated. Each then loads on its first request.")
    ] = None
    drafter: Annotated[
        str | None, Option(help="HOST:PORT of drafters, with commas between. A name stands for all its addresses.")
    ] = None
    plan: options.PlanOption = None
    listen: Listen = "127.0.0.1:50051"
    http_listen: Annotated[str, Option(help="HOST:PORT for the HTTP APIs and the page, or off.")] = "127.0.0.1:8000"
    metrics_listen: MetricsListen = "127.0.0.1:9464"
    quantization: options.TargetQuantization = options.Quantization.none
    max_draft_tokens: options.MaxDraftTokens = None
    fixed_depth: options.FixedDepth = False
    draft_timeout: Annotated[str, Option(help="How long a round waits for its draft: auto, SECONDS or inf.")] = "auto"
    lookahead: Annotated[
        bool | None,
        Option(help="Draft ahead while the target verifies.", show_default="if the drafter has compute of its own"),
    ] = None
    adapter: Annotated[list[str] | None, Option(help="NAME=FOLDER of a LoRA adapter. May be repeated.")] = None
    served_model_name: Annotated[
        list[str] | None,
        Option(help="Another name for the model over HTTP, or a pattern such as 'claude-*'. May be repeated."),
    ] = None
    chat_template: options.ChatTemplate = None
    chat_template_kwargs: options.ChatTemplateKwargs = "{}"
    generation_config: Annotated[
        bool | None,
        Option(help="Use the publisher's sampling settings where a request states none.", show_default="over HTTP"),
    ] = None
    temperature: Annotated[float | None, Option(help="The temperature of a request that states none.")] = None
    top_k: Annotated[int | None, Option(help="The top-k of a request that states none.")] = None
    top_p: Annotated[float | None, Option(help="The top-p of a request that states none.")] = None
    min_p: Annotated[float | None, Option(help="The min-p of a request that states none.")] = None
    kv_dtype: Annotated[
        options.KVDtype, Option(help="The type of the KV cache. auto is int16 on x86 CPUs, and otherwise float16.")
    ] = options.KVDtype.auto
    history_budget: Annotated[
        str, Option(help="Memory for earlier answers, which later ones with the same salt draft from. 0 keeps none.")
    ] = "16MiB"
    weight_cache_budget: Annotated[
        str, Option(help="Disk space for repacked weights, which make a model's next start quick. 0 keeps none.")
    ] = "20GiB"
    tap_buffer: Annotated[str, Option(help="Memory per request for the hidden states that heads read.")] = "64MiB"
    max_context: Annotated[int | None, Option(min=2, help="The context, in tokens. It cannot exceed the model's.")] = (
        None
    )
    yarn_factor: Annotated[
        float | None, Option(min=1, max=128, help="Lengthen the model's context this many times, by YaRN scaling.")
    ] = None
    yarn_original_context: Annotated[
        int | None, Option(min=2, help="The context that --yarn-factor multiplies.", show_default="the model's")
    ] = None
    max_rows: Annotated[int, Option(min=1, help="The most sequences in a batch.")] = Limits.max_rows
    max_waiting: Annotated[int, Option(min=0, help="The most requests that may wait.")] = Limits.max_waiting_requests
    idle_row_seconds: Annotated[int, Option(min=1, help="How long a Verify row may idle.")] = Limits.idle_row_seconds
    drain_seconds: Annotated[float, Option(min=0, help="How long SIGTERM lets running requests finish.")] = 30
    drain_delay: Annotated[
        float, Option(min=0, help="How long SIGTERM fails health checks before it refuses requests, for a proxy.")
    ] = 0
    cors_origin: Annotated[
        list[str] | None,
        Option(help="An origin whose pages may call the HTTP port, or *. May be repeated."),
    ] = None
    drafter_token_file: options.TokenFile = None
    drafter_tls_ca: options.CA = None
    drafter_tls_cert: options.Cert = None
    drafter_tls_key: options.Key = None
    pair_drafter: Annotated[str | None, Option(hidden=True)] = None  # the model that the parent starts at --drafter
    other_drafter: Annotated[list[str] | None, Option(hidden=True)] = None  # as --drafter, for each --other-model
    cache_bytes: int | None = None  # this model's share, where there are several
    limits: Limits = field(default_factory=Limits)  # for those that have no flag
