"""The `draftwire` command. Each command imports what it needs as it runs, so that a pair starts at once."""

import functools
import os
import sys
from typing import Annotated

# Set before the libraries load: their own messages would repeat ours, less clearly.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_HUB_VERBOSITY", "error")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # or importing numpy has every core spin for a tenth of a second

import typer

from draftwire import progress
from draftwire.errors import DraftwireError
from draftwire.serving.logs import printable
from draftwire_cli import chat, check, generate, models, progress_line, serve, tools, train_head
from draftwire_cli.bench import command as bench
from draftwire_cli.other_servers import CommandWithHints
from draftwire_cli.services import commands as services

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's tables cut the names of flags short at 80 columns
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
_add_command = functools.partial(app.command, cls=CommandWithHints)
_add_command()(chat.chat)
_add_command()(generate.generate)
_add_command()(serve.serve)
_add_command()(models.models)
_add_command()(models.pull)
_add_command()(check.check)
_add_command()(bench.bench)
_add_command(context_settings={"auto_envvar_prefix": "DRAFTWIRE_DRAFTER"})(services.drafter)
_add_command(context_settings={"auto_envvar_prefix": "DRAFTWIRE_VERIFIER"})(services.verifier)
_add_command()(train_head.train_head)
_add_command()(tools.health)
_add_command()(tools.conform)
_add_command()(tools.rank_vocabulary)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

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
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed, so the next socket would take its descriptor
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    progress.listen(progress_line.show)
    try:
        try:
            app(prog_name="draftwire")
        finally:
            sys.stdout.flush()
    except DraftwireError as error:
        sys.exit(f"error: {printable(error.message)}")
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try the output again as it exits
        sys.exit(1 if isinstance(error, BrokenPipeError) else f"error: {printable(str(error))}")
