"""Connects `generate`, `chat` and `bench` to a verifier: at an address, or in a pair that they start."""

import contextlib
import os
import secrets
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from draftwire.errors import Code, DraftwireError, require
from draftwire.serving.logs import printable
from draftwire_cli import options, progress_line, terminal
from draftwire_cli.pair import Pair, reserve_address

if TYPE_CHECKING:
    from draftwire import Client

_HANDSHAKE_SECONDS = 10.0  # the verifier tries four times a second


@dataclass(frozen=True, kw_only=True)
class Connection:
    model: options.OptionalModel = None
    tokenizer: options.Tokenizer = None
    quantization: options.TargetQuantization = options.Quantization.none
    chat_template: options.ChatTemplate = None
    device: options.Device = "cpu"
    threads: options.Threads = None
    max_draft_tokens: options.MaxDraftTokens = None
    fixed_depth: options.FixedDepth = False
    address: Annotated[str | None, Option(help="HOST:PORT of running verifiers, instead of starting a pair.")] = None
    token_file: options.TokenFile = None
    tls: options.UseTLS = False
    tls_ca: options.CA = None
    tls_cert: options.Cert = None
    tls_key: options.Key = None

    def open(
        self, draft_model: str | None = None, plan: str | None = None
    ) -> "contextlib.AbstractContextManager[Client]":
        require(
            sum(each is not None for each in (draft_model, plan, self.address)) <= 1,
            "give one of --draft-model, --plan and --address",
        )
        if self.address is None:
            if draft_model == "none" or self.max_draft_tokens == 0:
                return replace(self, max_draft_tokens=0)._private_pair(None, plan)
            return self._private_pair(None if plan else draft_model or "auto", plan)
        for name in ("tokenizer", "quantization", "chat_template", "device", "threads", "fixed_depth"):
            as_default = getattr(self, name) == getattr(Connection, name)
            require(as_default, f"--{name.replace('_', '-')} belongs to the server at --address")

        from draftwire import Client

        tls = options.tls_config(self.tls_ca, self.tls_cert, self.tls_key, self.tls)
        token = options.read_token(self.token_file, "DRAFTWIRE_TOKEN")
        return Client(self.address, token=token, tls=tls, model=self.model)

    @contextlib.contextmanager
    def _private_pair(self, draft_model: str | None, plan: str | None) -> "Iterator[Client]":
        """Start a pair on free loopback ports, and yield a client once the handshake is done."""
        # A deployment's tokens, certificates and ports are not meant for this pair.
        ignored = "DRAFTWIRE_DRAFTER_", "DRAFTWIRE_VERIFIER_"
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(ignored) or name == "DRAFTWIRE_VERIFIER_WEIGHT_CACHE_BUDGET"
        }
        token = secrets.token_hex(32)  # so that no other user of the machine can call the pair
        for name in ("DRAFTER", "VERIFIER", "VERIFIER_DRAFTER") if draft_model else ("VERIFIER",):
            environment[f"DRAFTWIRE_{name}_TOKEN"] = token
        model, link = self.model or options.TARGET, reserve_address() if draft_model else None
        both = {"tokenizer": self.tokenizer, "device": self.device, "threads": self.threads}
        both |= {"metrics_listen": "off", "log_level": "error"}
        names = "quantization", "chat_template", "max_draft_tokens", "fixed_depth"
        own = {name: getattr(self, name) for name in names}
        own |= {"model": model, "plan": plan, "drafter": link, "listen": "127.0.0.1:0", "http_listen": "off"}
        drafters = [both | {"model": draft_model, "target": model, "listen": link}] if link else []
        with Pair(both | own, drafters, environment, drafter_start="downloaded") as pair:
            if sys.stderr.isatty():
                terminal.note(f"Starting {model}")

            from draftwire import Client

            addresses: dict[str, str] = {}
            while len(addresses) < 1 + len(pair.drafters):
                report = pair.next_report()
                report.check()
                if "note" in report.fields:
                    terminal.note(printable(report.fields["note"]))
                if "serving" in report.fields:
                    addresses[report.service] = report.fields["serving"]["grpc"]
            progress_line.clear()
            with Client(addresses["verifier"], token=token) as client:
                if link and "drafter" in addresses:
                    _await_handshake(client, link, token)
                yield client


def _await_handshake(client: "Client", drafter: str, token: str) -> None:
    """Wait for the handshake, or raise why it fails. The verifier only retries, so the checks are repeated here."""
    from draftwire import DrafterClient
    from draftwire.link.admission import mismatches

    info, deadline = client.info(), time.monotonic() + _HANDSHAKE_SECONDS
    with DrafterClient(drafter, token=token) as asked:
        described = asked.describe(info.target)
    problems = list(mismatches(described, info.target))
    if described.target_tap_layers and "Observation" not in info.mechanisms:
        problems.append(f"{described.model!r} reads hidden states, which {info.target.model!r} does not give")
    require(not problems, "; ".join(problems), Code.FAILED_PRECONDITION)
    while not client.info().drafters:
        if time.monotonic() > deadline:
            message = f"the verifier did not take {described.model!r} as its drafter; `draftwire serve` logs why"
            raise DraftwireError(message, Code.FAILED_PRECONDITION)
        time.sleep(0.02)
