"""The small commands: `health`, `conform` and `rank-vocabulary`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from draftwire.errors import Code, require
from draftwire.inputs.textfile import read_text
from draftwire.serving.logs import printable
from draftwire_cli import options

Service = Annotated[str, Argument(metavar="HOST:PORT", help="The service's gRPC address.")]


def health(
    address: Service,
    timeout: Annotated[float, Option(min=0.01, help="Seconds to wait for the answer.")] = 5,
    tls: options.UseTLS = False,
    tls_ca: options.CA = None,
    tls_cert: options.Cert = None,
    tls_key: options.Key = None,
) -> None:
    """Exit 0 if the service is serving."""
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    from draftwire.channels import Endpoint

    endpoint = Endpoint(address, tls=options.tls_config(tls_ca, tls_cert, tls_key, tls))
    with endpoint.channel() as channel, endpoint.errors():
        stub: Any = health_pb2_grpc.HealthStub(channel)
        status = stub.Check(health_pb2.HealthCheckRequest(), timeout=timeout).status
    name = health_pb2.HealthCheckResponse.ServingStatus.Name(status)
    require(name == "SERVING", f"{address} is {name}", Code.UNAVAILABLE)
    print(name)


def conform(
    address: Service,
    model: Annotated[
        str | None, Option("--model", "-m", help="The target, which a drafter that taps layers needs.")
    ] = None,
    tokenizer: options.Tokenizer = None,
    timeout: Annotated[float, Option(min=0.01, help="Seconds to wait for each reply.")] = 10,
    token_file: options.TokenFile = None,
    tls: options.UseTLS = False,
    tls_ca: options.CA = None,
    tls_cert: options.Cert = None,
    tls_key: options.Key = None,
) -> None:
    """Check any drafter server against the protocol, and list what fails."""
    from draftwire.channels import Endpoint
    from draftwire.sources.files import ModelFiles
    from draftwire_cli.conformance import run_checks

    endpoint = Endpoint(
        address, options.read_token(token_file, "DRAFTWIRE_TOKEN"), options.tls_config(tls_ca, tls_cert, tls_key, tls)
    )
    failures = 0
    for rule, failure in run_checks(
        endpoint, ModelFiles.open(model, tokenizer).as_target() if model else None, timeout
    ):
        print(f"FAIL  {rule}: {printable(failure)}" if failure else f"ok    {rule}", flush=True)
        failures += bool(failure)
    require(not failures, f"{address} fails {failures} of the checks", Code.FAILED_PRECONDITION)


def rank_vocabulary(
    corpus: Annotated[list[Path], Argument(help="Text files that are like the answers you expect.")],
    model: Annotated[str, Option("--model", "-m", help="The model whose tokenizer to use.")] = options.DRAFTER,
    size: Annotated[int, Option(min=1, help="How many token ids to keep.")] = 16384,
    tokenizer: options.Tokenizer = None,
) -> None:
    """Print the most frequent token ids of a corpus as JSON, for the drafter's --draft-vocabulary."""
    from draftwire.sources.files import ModelFiles
    from draftwire_drafter.providers import vocabulary

    paragraphs = (paragraph for path in corpus for paragraph in read_text(path).split("\n\n"))
    ids, coverage = vocabulary.rank_vocabulary(ModelFiles.open(model, tokenizer), paragraphs, size)
    print(json.dumps(ids))
    print(f"{len(ids)} ids cover {coverage:.1%} of the corpus", file=sys.stderr)
