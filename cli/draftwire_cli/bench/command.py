"""`draftwire bench`: does speculation pay on these prompts and this machine?"""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.progress import Progress
from typer import Option

from draftwire import Client, Code, Sampling
from draftwire.errors import DraftwireError, require
from draftwire_cli import options as o
from draftwire_cli.bench import report as bench_report
from draftwire_cli.bench.prompts import DEFAULT_PROMPTS, read_prompts
from draftwire_cli.bench.run import Case, Workload, measure


def bench(
    prompts: Annotated[
        Path, Option(help="Plain lines, or JSONL with prompt, messages or turns.", show_default="built in")
    ] = DEFAULT_PROMPTS,
    model: Annotated[str | None, Option(help="The target: a Hub name or a folder.", show_default=o.TARGET)] = None,
    draft_model: Annotated[
        list[str] | None, Option(help="A drafter to try. May be repeated.", show_default=o.DRAFTER)
    ] = None,
    address: Annotated[str | None, Option(help="HOST:PORT of a running verifier, instead of starting pairs.")] = None,
    concurrency: Annotated[
        list[int] | None, Option(min=1, help="Streams at once. May be repeated.", show_default="1")
    ] = None,
    max_tokens: Annotated[int, Option(min=2, help="Tokens for each answer.")] = 64,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    max_draft_tokens: o.MaxDraftTokens = None,
    fixed_depth: o.FixedDepth = False,
    as_json: o.Json = False,
    output: Annotated[Path | None, Option(help="Also write the JSON to this file.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the results in this SVG file.")] = None,
    token_file: o.TokenFile = None,
    tls: o.UseTLS = False,
    tls_ca: o.CA = None,
    tls_cert: o.Cert = None,
    tls_key: o.Key = None,
) -> None:
    """Time plain and speculative decoding in alternation, and check that their answers are identical."""
    require(
        not (address and (model or draft_model or fixed_depth)),
        "the models and --fixed-depth belong to the server at --address",
    )
    Sampling(temperature).check()
    for path in (output, plot):
        require(path is None or (path.parent.is_dir() and not path.is_dir()), f"cannot write a file at {path}")
    workload = Workload(read_prompts(prompts), max_tokens, temperature, max_draft_tokens)
    loads = concurrency or [1]

    def clients() -> Iterator[contextlib.AbstractContextManager[Client]]:
        if address:
            yield Client(
                address, token=o.token(token_file, "DRAFTWIRE_TOKEN"), tls=o.tls(tls_ca, tls_cert, tls_key, tls)
            )
            return
        from draftwire_cli.pair import admit, private_pair

        flags = {"model": model or o.TARGET, "max_draft_tokens": max_draft_tokens or None, "fixed_depth": fixed_depth}
        for drafter in draft_model or [o.DRAFTER]:
            admit(model or o.TARGET, draft_model=drafter)
        for drafter in draft_model or [o.DRAFTER]:
            yield private_pair(flags, {"model": drafter})

    cases: list[Case] = []
    console = Console(stderr=True)
    for connection in clients():
        with connection as client, Progress(console=console, transient=True, auto_refresh=False) as progress:
            info = client.info()
            require(
                info.drafters, "the verifier has no drafter, so there is nothing to compare", Code.FAILED_PRECONDITION
            )
            for load in loads:
                cases.append(measure(client, info.drafters[0].model, workload, load, progress))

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
