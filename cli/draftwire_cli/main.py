"""The `draftwire` command. Torch is imported only by the commands that run a model."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

# Set before the libraries load: their own messages would repeat ours, less clearly.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_HUB_VERBOSITY", "error")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

import typer

from draftwire.errors import DraftwireError
from draftwire.serving.logs import printable
from draftwire_cli import generate, services, tools, train_head
from draftwire_cli.bench import command as bench

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(generate.generate)
app.command()(services.serve)
app.command(context_settings={"auto_envvar_prefix": "DRAFTWIRE_DRAFTER"})(services.drafter)
app.command(context_settings={"auto_envvar_prefix": "DRAFTWIRE_VERIFIER"})(services.verifier)
app.command()(bench.bench)
app.command()(train_head.train_head)
app.command()(tools.check)
app.command()(tools.health)
app.command()(tools.conform)
app.command()(tools.rank_vocabulary)


def _show_version(asked: bool) -> None:
    if asked:
        print(version("draftwire"))
        raise typer.Exit


@app.callback()
def _draftwire(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Speculative decoding as two gRPC services. The drafter changes how fast the answer comes, never the answer."""


def main() -> None:
    try:
        app(prog_name="draftwire")
    except DraftwireError as error:
        print(f"error: {printable(error.message)}", file=sys.stderr)
        sys.exit(1)
