"""Options that several commands share, and their parsers."""

import copy
import inspect
import math
import os
from collections.abc import Callable, Collection
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, get_args, get_origin

from typer import Argument, Option

from draftwire.errors import DraftwireError, require
from draftwire.inputs.textfile import parse_json, read_text
from draftwire.inputs.tokens import MAX_DRAFT_TOKENS

if TYPE_CHECKING:
    from draftwire.channels import TLS

F = TypeVar("F", bound=Callable[..., None])

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"

TARGET_NAMES = "The target: ORG/REPO, ORG/REPO@REVISION, a folder, FILE.gguf, ORG/REPO:Q4_K_M or ollama:NAME:TAG."
DRAFTER_NAMES = "A model, named as a target is, or ngram, ngram+MODEL, mtp+MODEL, module:Class or an entry point."

HIDDEN_FLAGS = ("supervised", "report", "pair_drafter", "other_drafter")  # which only `pair.py` gives


class LogFormat(StrEnum):
    text = "text"
    json = "json"


class LogLevel(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


class KVDtype(StrEnum):
    auto = "auto"
    int8 = "int8"
    int16 = "int16"
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"


class Quantization(StrEnum):
    none = "none"
    q8_0 = "q8_0"


class DraftQuantization(StrEnum):
    int8 = "int8"
    q8_0 = "q8_0"
    q5_0 = "q5_0"
    q4_0 = "q4_0"
    none = "none"


Model = Annotated[str, Option("--model", "-m", help=TARGET_NAMES)]
OptionalModel = Annotated[str | None, Option("--model", "-m", help=TARGET_NAMES, show_default=TARGET)]
Source = Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.", show_default=False)]
DraftModel = Annotated[str | None, Option(help=f"auto, none, or a drafter. {DRAFTER_NAMES}", show_default="auto")]
Tokenizer = Annotated[
    str | None, Option(help="Take the target's tokenizer from this model, folder or tokenizer.json instead.")
]
TargetQuantization = Annotated[
    Quantization, Option(help="Quantise the target's 16- or 32-bit weights at load. Answers change a little.")
]
DrafterQuantization = Annotated[DraftQuantization, Option(help="The type that float weights are quantised to.")]
PlanOption = Annotated[str | None, Option(help="A drafting plan: a file or inline JSON.")]
MaxDraftTokens = Annotated[
    int | None, Option(min=0, max=MAX_DRAFT_TOKENS, help="The most draft tokens in a round; 0 turns speculation off.")
]
FixedDepth = Annotated[bool, Option("--fixed-depth", help="Always draft the most tokens; do not adapt the depth.")]
Threads = Annotated[int | None, Option(min=1, max=1024, help="Compute threads.", show_default="the usable cores")]
Device = Annotated[str, Option(help="A torch device.")]
Temperature = Annotated[float, Option(help="The sampling temperature; 0 is greedy.")]
ChatTemplate = Annotated[Path | None, Option(help="A Jinja file, to use instead of the model's chat template.")]
ChatTemplateKwargs = Annotated[
    str, Option(help='Variables for the chat template, as JSON, such as {"enable_thinking": false}.')
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]

TokenFile = Annotated[Path | None, Option(help="A file that holds the bearer token.")]
Cert = Annotated[Path | None, Option(help="Our PEM certificate chain. Turns TLS on.")]
Key = Annotated[Path | None, Option(help="The certificate's PEM key.")]
CA = Annotated[Path | None, Option(help="Trust peers that this CA signed. Turns TLS on.")]
UseTLS = Annotated[bool, Option("--tls", help="Use TLS, trusting the system's CAs.")]


def flags_of(settings: type) -> dict[str, inspect.Parameter]:
    """Return the fields of a dataclass that are annotated as options, its own before those of its base."""
    fields = inspect.signature(settings).parameters
    names = dict.fromkeys([*inspect.get_annotations(settings), *fields])
    return {name: fields[name] for name in names if get_origin(fields[name].annotation) is Annotated}


def with_flags(settings: type, *, unset: bool = False, without: Collection[str] = ()) -> Callable[[F], F]:
    """Give a command the options of a dataclass, in its `**flags`. With `unset`, one that is not given is None."""

    def left_unset(flag: inspect.Parameter) -> inspect.Parameter:
        if flag.default is None or flag.default is False:
            return flag
        kind, option = get_args(flag.annotation)
        option = copy.copy(option)
        option.show_default = str(flag.default)
        return flag.replace(default=None, annotation=Annotated[kind, option])

    def decorate(command: Any) -> Any:
        *own, _ = inspect.signature(command).parameters.values()
        more = [flag for name, flag in flags_of(settings).items() if name not in without]
        command.__signature__ = inspect.Signature([*own, *(map(left_unset, more) if unset else more)])
        return command

    return decorate


def parse_size(flag: str, text: str) -> int:
    """Return the bytes of a size such as 1024, 512MiB, 512Mi or 2GB."""
    from pydantic import ByteSize, TypeAdapter, ValidationError

    class Size(ByteSize):
        byte_string_pattern = rf"{ByteSize.byte_string_pattern}$"  # or 1,5GB would be one byte

    try:
        return int(TypeAdapter(Size).validate_python(text.strip().lower().removesuffix("b") + "b"))
    except (ValidationError, OverflowError):
        raise DraftwireError(f"{flag}: {text!r} is not a size; write bytes, or such as 512MiB or 2GB") from None


def parse_template_kwargs(text: str) -> dict[str, Any]:
    variables = parse_json(text, "--chat-template-kwargs")
    require(isinstance(variables, dict), "--chat-template-kwargs must be a JSON object")
    return dict(variables)


def parse_draft_timeout(text: str) -> float | None:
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


def read_token(file: Path | None, variable: str) -> str | None:
    """Read a bearer token from a file or a variable. No flag takes one, since any user can read the arguments."""
    if file is None:
        return os.environ.get(variable, "").strip() or None
    secret = read_text(file).strip()
    require(secret, f"the token file {file} is empty")
    return secret


def tls_config(ca: Path | None, cert: Path | None, key: Path | None, on: bool = False) -> "TLS | None":
    from draftwire.channels import TLS

    return TLS(ca, cert, key) if on or ca or cert or key else None


def one_model(source: str | None, model: str | None) -> str | None:
    """Return the model that a command was given, as its argument or with --model."""
    require(source is None or model in (None, source), "give the model once: as MODEL or with --model")
    return source or model
