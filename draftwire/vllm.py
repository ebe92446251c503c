"""Drafts for vLLM, through its `custom_class` speculative method. docs/drafter.md has the settings."""

import importlib
import logging
import os
import time
from collections.abc import Sequence
from typing import Any

from draftwire.channels import TLS, Endpoint
from draftwire.errors import DraftwireError, require
from draftwire.link.remote import RemoteLink
from draftwire.link.sequences import SequenceDrafter
from draftwire.sources.files import ModelFiles

__all__ = ["Proposer"]

log = logging.getLogger(__name__)

_AUTO_WAIT_SECONDS = (0.005, 0.25)  # the range of the wait, which follows the time of vLLM's own step


def _setting(name: str) -> str | None:
    return os.environ.get(f"DRAFTWIRE_VLLM_{name}", "").strip() or None


def _timeout() -> float | None:
    text = _setting("DRAFT_TIMEOUT") or "auto"
    try:
        require(text == "auto" or 0 <= float(text) <= 60, "")
    except (ValueError, DraftwireError):
        raise DraftwireError(f"DRAFTWIRE_VLLM_DRAFT_TIMEOUT: {text!r} is not auto or 0 to 60 seconds") from None
    return None if text == "auto" else float(text)


def _tensor_parallel_group(config: Any) -> Any:
    if config.parallel_config.tensor_parallel_size == 1:
        return None
    return importlib.import_module("vllm.distributed").get_tp_group()


class Proposer:
    """The proposer class for vLLM. Bad settings stop vLLM's start; after that, a failure only means no drafts."""

    def __init__(self, vllm_config: Any) -> None:
        self._depth = int(vllm_config.speculative_config.num_speculative_tokens)
        self._context = int(vllm_config.model_config.max_model_len)
        self._timeout, self._group = _timeout(), _tensor_parallel_group(vllm_config)
        self._step_seconds, self._returned_at = _AUTO_WAIT_SECONDS[0], time.monotonic()
        self._drafter: SequenceDrafter | None = None
        self._reported = False
        files = [_setting(f"TLS_{name}") for name in ("CA", "CERT", "KEY")]
        addresses = (_setting("DRAFTER") or "127.0.0.1:50052").split(",")
        endpoints = [
            Endpoint(each.strip(), _setting("TOKEN"), TLS(*files) if any(files) else None) for each in addresses
        ]
        if self._group is None or self._group.rank_in_group == 0:
            target = ModelFiles.open(vllm_config.model_config.model).as_target()
            self._drafter = SequenceDrafter(RemoteLink(endpoints), target)

    def load_model(self, *arguments: object, **named: object) -> None:
        """Do nothing, since the draft model is in another process. vLLM's CPU runner calls this."""

    def propose(
        self, sampled_token_ids: Sequence[Sequence[int]], num_tokens_no_spec: Any, token_ids_cpu: Any, **unused: object
    ) -> list[list[int]]:
        """Return a draft for each slot of vLLM's batch, the same on every tensor-parallel rank."""
        drafts: list[list[int]] = [[] for _ in sampled_token_ids]
        if self._drafter:
            try:
                sequences = {
                    slot: token_ids_cpu[slot, : num_tokens_no_spec[slot]]
                    for slot, sampled in enumerate(sampled_token_ids)
                    if len(sampled) and num_tokens_no_spec[slot] < self._context - 1  # none is sampled during prefill
                }
                for slot, draft in self._drafter.draft(sequences, self._depth, self._wait()).items():
                    drafts[slot] = draft[: self._context - 1 - len(sequences[slot])]
            except Exception:
                if not self._reported:
                    log.exception("drafting failed, so this step has no drafts; later failures are not logged")
                self._reported = True
            self._returned_at = time.monotonic()
        return drafts if self._group is None else list(self._group.broadcast_object(drafts, src=0))

    def _wait(self) -> float:
        """Return how long to wait for drafts. A draft saves about one step, so by default it is that long."""
        self._step_seconds += 0.2 * (
            min(time.monotonic() - self._returned_at, _AUTO_WAIT_SECONDS[1]) - self._step_seconds
        )
        return max(_AUTO_WAIT_SECONDS[0], self._step_seconds) if self._timeout is None else self._timeout

    def close(self) -> None:
        if self._drafter:
            self._drafter.close()
