"""The `draftwire bench` command, which measures whether speculation pays on these prompts and this machine."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from draftwire.errors import Code, DraftwireError, require
from draftwire_cli import options
from draftwire_cli.bench.prompts import DEFAULT_PROMPTS, read_prompts
from draftwire_cli.connection import Connection


@options.with_flags(Connection)
def bench(
    source: options.Source = None,
    prompts: Annotated[
        Path, Option(help="Plain lines, or JSONL with prompt, messages or turns.", show_default="built in")
    ] = DEFAULT_PROMPTS,
    draft_model: Annotated[
        list[str] | None, Option(help="A drafter to try. May be repeated.", show_default="auto")
    ] = None,
    concurrency: Annotated[
        list[int] | None, Option(min=1, help="Concurrent requests. May be repeated.", show_default="1")
    ] = None,
    max_tokens: Annotated[int, Option(min=2, help="Tokens for each answer.")] = 64,
    temperature: options.Temperature = 0.0,
    as_json: options.Json = False,
    output: Annotated[Path | None, Option(help="Also write the JSON to this file.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the results in this SVG file.")] = None,
    **flags: Any,
) -> None:
    """Time plain and speculative decoding in alternation, and check that their answers are identical."""
    from rich.console import Console
    from rich.progress import Progress

    from draftwire import Sampling
    from draftwire_cli.bench import report as bench_report
    from draftwire_cli.bench.run import Case, Workload, measure

    Sampling(temperature).check()
    require("none" not in (draft_model or []), "--draft-model none leaves nothing to compare")
    for path in (output, plot):
        require(path is None or (path.parent.is_dir() and not path.is_dir()), f"cannot write a file at {path}")
    flags["model"] = options.one_model(source, flags["model"])
    connection = Connection(**flags)
    workload = Workload(read_prompts(prompts), max_tokens, temperature, connection.max_draft_tokens)
    connection = replace(connection, max_draft_tokens=connection.max_draft_tokens or None)
    if draft_model and not connection.address:
        from draftwire_cli.services import planning

        model, tokenizer = connection.model or options.TARGET, connection.tokenizer
        for later in set(draft_model[1:]) - {"auto"}:  # check them now, and not after the first has been measured
            plan = planning.pair_plan(later)
            planning.review(model, plan, connection.device, tokenizer=tokenizer, dry_run=True).admitted()

    cases: list[Case] = []
    console = Console(stderr=True)
    drafters: list[str | None] = [*draft_model] if draft_model else [None]
    for drafter in drafters:
        with connection.open(drafter) as client, Progress(console=console, transient=True, auto_refresh=False) as bar:
            info = client.info(timeout=None)  # a server may have to load the model
            name = info.drafters[0].model if info.drafters else "prompt lookup"
            problem = "the verifier has no drafter, so there is nothing to compare"
            require(info.drafters or not connection.address, problem, Code.FAILED_PRECONDITION)
            cases += [measure(client, name, workload, load, bar) for load in concurrency or [1]]

    report = {
        "model": info.target.model,
        "backend": info.backend,
        "exact": info.exact,
        "prompts": len(workload.prompts),
        "max_tokens": max_tokens,
        "temperature": temperature,
        "cases": [asdict(case) for case in cases],
        "verdict": bench_report.verdict(cases),
    }
    if as_json:
        print(json.dumps(report))
    else:
        bench_report.show(Console(), info, cases)
    try:
        if output:
            output.write_text(json.dumps(report, indent=2) + "\n")
        if plot:
            plot.write_text(bench_report.svg(info.target.model, cases), encoding="utf-8")
    except OSError as error:
        raise DraftwireError(f"cannot write {error.filename}: {error.strerror}") from None
    require(not info.exact or all(case.identical for case in cases), "speculation changed an answer", Code.INTERNAL)
