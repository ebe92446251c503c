"""Options that several commands share, and their parsers."""

import math
import os
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from draftwire.channels import TLS
from draftwire.errors import DraftwireError, require
from draftwire.inputs.textfile import read_text
from draftwire.plan import MAX_DRAFT_TOKENS

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"

DRAFTER_NAMES = "A Hub name, a folder, ngram, ngram+MODEL, mtp+MODEL, module:Class or an entry point."

_SECURITY = "Security"


class LogFormat(StrEnum):
    text = "text"
    json = "json"


class LogLevel(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


class KVDtype(StrEnum):
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"


class Quantization(StrEnum):
    int8 = "int8"
    none = "none"


Model = Annotated[str, Option(help="The target: a Hub name or a folder.")]
DraftModel = Annotated[
    str | None,
    Option(help=DRAFTER_NAMES, show_default=DRAFTER),
]
PlanOption = Annotated[str | None, Option(help="A drafting plan: a file or inline JSON.")]
MaxDraftTokens = Annotated[
    int | None, Option(min=0, max=MAX_DRAFT_TOKENS, help="The most drafts in a round; 0 is none.")
]
FixedDepth = Annotated[bool, Option("--fixed-depth", help="Always draft the most, instead of what pays.")]
DraftTimeout = Annotated[str, Option(help="How long a round waits for its draft: auto, SECONDS or inf.")]
Lookahead = Annotated[
    bool | None,
    Option(help="Draft ahead while the target verifies.", show_default="if the drafter has compute of its own"),
]
Threads = Annotated[int | None, Option(min=1, max=1024, help="Compute threads.", show_default="the usable cores")]
Device = Annotated[str, Option(help="A torch device.")]
Listen = Annotated[str, Option(help="HOST:PORT for gRPC.")]
HttpListen = Annotated[str, Option(help="HOST:PORT for the OpenAI-compatible front, or off.")]
MetricsListen = Annotated[str, Option(help="HOST:PORT for /metrics, or off.")]
CheckpointDir = Annotated[Path | None, Option(help="Keep the drafter's checkpoints here across restarts.")]
KVBudget = Annotated[str, Option(help="Memory for the state of open rows, such as 512MiB.")]
PrefixBudget = Annotated[str, Option(help="Memory for finished rows' state, kept for later prompts that start alike.")]
StallSeconds = Annotated[float, Option(min=0.1, help="Exit if one step of the engine takes longer.")]
LogFormatOption = Annotated[LogFormat, Option(help="How log lines are written.")]
LogLevelOption = Annotated[LogLevel, Option(help="The least severe level that is logged.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Supervised = Annotated[bool, Option("--supervised", hidden=True)]

TokenFile = Annotated[Path | None, Option(help="A file that holds the bearer token.", rich_help_panel=_SECURITY)]
Cert = Annotated[Path | None, Option(help="A PEM certificate chain to show. Turns TLS on.", rich_help_panel=_SECURITY)]
Key = Annotated[Path | None, Option(help="The certificate's PEM key.", rich_help_panel=_SECURITY)]
CA = Annotated[Path | None, Option(help="Trust peers that this CA signed. Turns TLS on.", rich_help_panel=_SECURITY)]
UseTLS = Annotated[bool, Option("--tls", help="Use TLS, trusting the system's CAs.", rich_help_panel=_SECURITY)]

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def size(flag: str, text: str) -> int:
    """Bytes from 1024, 512MiB or 2GB."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", text.strip().lower(), re.ASCII)
    if not match:
        raise DraftwireError(f"{flag}: {text!r} is not a size; write bytes, or such as 512MiB or 2GB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2] or ""])


def timeout(text: str) -> float | None:
    if text == "auto":
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    require(seconds >= 0, f"--draft-timeout: {text!r} is not auto, a number of seconds or inf")
    return seconds


def optional_address(text: str) -> str | None:
    return None if text in ("", "off") else text


def token(file: Path | None, variable: str) -> str | None:
    """No flag takes the token itself, since any user can read a process's arguments."""
    if file is None:
        return os.environ.get(variable, "").strip() or None
    secret = read_text(file).strip()
    require(secret, f"the token file {file} is empty")
    return secret


def tls(ca: Path | None, cert: Path | None, key: Path | None, on: bool = False) -> TLS | None:
    return TLS(ca, cert, key) if on or ca or cert or key else None
