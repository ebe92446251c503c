"""The `draftwire models` and `draftwire pull` commands."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from draftwire.errors import DraftwireError
from draftwire.serving.logs import printable
from draftwire_cli import options, terminal


def models(
    as_json: options.Json = False,
    clear_cache: Annotated[bool, Option("--clear-cache", help="Delete the repacked copies. The models stay.")] = False,
) -> None:
    """List the models in the Hub's cache and in Ollama's store, with their sizes and how each would run."""
    from draftwire.runtime.weight_cache import cache_folder, cached_files
    from draftwire.sources.installed import installed_models

    for file in cached_files() if clear_cache else ():
        file.unlink(missing_ok=True)
    if cached_bytes := sum(file.stat().st_size for file in cached_files()):
        place = f"{cached_bytes / 1e9:.2f} GB in {cache_folder()}"
        terminal.note(f"Repacked copies for quick starts take {place}. --clear-cache deletes them.")
    found = [(model.name, model.nbytes, _how_it_runs(model.name, model.path)) for model in installed_models()]
    if as_json:
        print(json.dumps({"models": [{"name": name, "bytes": nbytes, "runs": runs} for name, nbytes, runs in found]}))
    elif not found:
        terminal.note(f"There are no models yet. Try `draftwire pull {options.TARGET}`.")
    else:
        rows = [("NAME", "SIZE", "RUNS"), *((name, f"{nbytes / 1e9:.2f} GB", runs) for name, nbytes, runs in found)]
        width = max(len(name) for name, _, _ in rows)
        for name, size, runs in rows:
            print(printable(f"{name:{width}}  {size:>9}  {runs}"))


def _how_it_runs(name: str, path: Path) -> str:
    from draftwire.sources import head_kinds, ollama
    from draftwire.sources.files import read_config
    from draftwire.sources.implementation import native_config

    try:
        config = read_config(name if name.startswith(ollama.PREFIX) else str(path))  # a Hub name would use the network
        if head_kinds.is_head(config):
            return "as a drafter"
        return "natively" if native_config(config) else "through transformers"
    except DraftwireError as error:
        return f"no: {error.message}"


def pull(
    names: Annotated[list[str], Argument(metavar="MODEL...", help=options.TARGET_NAMES)],
    draft_model: options.DraftModel = None,
    tokenizer: options.Tokenizer = None,
) -> None:
    """Download a model and its drafter, so that they start at once and without the network."""
    from draftwire.plan import Disabled
    from draftwire.sources.files import ModelFiles
    from draftwire_cli.services import auto, planning
    from draftwire_drafter.providers.spec import ProviderSpec

    for name in names:
        planning.review(name, Disabled(), "cpu", tokenizer=tokenizer, dry_run=True).admitted()
        target = ModelFiles.open(name, tokenizer)
        target.weight_files()
        if draft_model in (None, "auto"):
            auto.choose(target, ProviderSpec.download, terminal.note)
        elif draft_model != "none":
            ProviderSpec.find(str(draft_model), target).download()
        print(printable(f"{name} is ready."))
