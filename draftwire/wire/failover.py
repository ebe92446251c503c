"""Moves a client's request to the next verifier when one is unavailable."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from draftwire.channels import TLS, Endpoint
from draftwire.errors import Code, DraftwireError, require
from draftwire.generation import Completion
from draftwire.v1.verifier_pb2 import GenerateRequest


class VerifierList:
    """A client's verifiers. It stays with one, to reuse its prefix cache, until that one is unavailable."""

    def __init__(self, addresses: str | Sequence[str], token: str | None, tls: TLS | None, model: str | None) -> None:
        listed = addresses.split(",") if isinstance(addresses, str) else addresses
        require(listed, "give at least one address")
        self.endpoints = [Endpoint(address.strip(), token, tls, model=model) for address in listed]
        self.current = 0


class FailoverAttempts:
    """The attempts of one call. It gives up when every verifier has failed since the last progress."""

    def __init__(self, verifiers: VerifierList, timeout: float | None) -> None:
        self._verifiers, self.index = verifiers, verifiers.current
        self._first_index = self.index
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._failures: list[str] = []
        self._fingerprint: str | None = None  # of the part of the answer that has come
        self._has_met_other_model = False
        self.finished = False

    @property
    def options(self) -> dict[str, Any]:
        timeout = None if self._deadline is None else max(0.0, self._deadline - time.monotonic())
        return {"timeout": timeout, "metadata": self._verifiers.endpoints[self.index].metadata}

    @contextmanager
    def guard(self, call: Any = None) -> Iterator[None]:
        """Wrap one attempt. If its verifier is unavailable and there is another to try, the error is suppressed."""
        endpoint = self._verifiers.endpoints[self.index]
        try:
            with endpoint.errors():
                yield
            unfinished = call is not None and not self.finished
            require(not unfinished, f"{endpoint.address} ended the stream in mid-answer", Code.UNAVAILABLE)
        except DraftwireError as error:
            self._failed(error)
        finally:
            if call is not None:
                call.cancel()

    def received(self, piece: Completion, request: GenerateRequest) -> Completion:
        """Update `request` so that it would resume after this piece, and return the piece."""
        if piece.seed is not None and not piece.prompt_progress:  # an attempt's first piece of the answer
            self._check_fingerprint(piece.fingerprint)
        request.resume_token_ids.extend(piece.token_ids)
        request.resume_prompt_logprobs += len(piece.prompt_logprobs)
        if piece.seed is not None:
            request.sampling.seed = piece.seed
        if not piece.prompt_progress:
            self._failures = []
        self.finished = piece.finish_reason is not None
        return piece

    def _check_fingerprint(self, fingerprint: str) -> None:
        if self._fingerprint not in (None, fingerprint):
            self._has_met_other_model = True
            address = self._verifiers.endpoints[self.index].address
            reason = "its weights, arithmetic, chat template or defaults differ"
            raise DraftwireError(f"{address} would not give the same answer: {reason}", Code.UNAVAILABLE)
        self._fingerprint = fingerprint

    def _failed(self, error: DraftwireError) -> None:
        if self.finished:
            return
        if error.code is not Code.UNAVAILABLE:
            raise error
        self._failures.append(error.message)
        count = len(self._verifiers.endpoints)
        if len(self._failures) == count:
            code = Code.FAILED_PRECONDITION if self._has_met_other_model else Code.UNAVAILABLE
            self._verifiers.current = self._first_index
            raise DraftwireError("; ".join(self._failures), code) from None
        self.index = self._verifiers.current = (self.index + 1) % count
