"""Structured output, on llguidance."""

import json
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits
from numpy.typing import NDArray

from draftwire.errors import DraftwireError, require
from draftwire.generation import Request
from draftwire.inputs.textfile import parse_json
from draftwire_verifier.limits import Limits
from draftwire_verifier.output.text import TargetTokenizer

# Free whitespace lets a small model pad an answer for ever; this much still allows indentation.
_JSON_DEFAULTS: Any = {"whitespace_pattern": r"[\x20\x0A\x09]{1,24}"}


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [child for each in level for child in (each.values() if isinstance(each, dict) else each)]
    return depth


def _source(request: Request, limits: Limits) -> str | None:
    given = [request.json_object or None, request.json_schema, request.regex, request.choice]
    require(sum(each is not None for each in given) <= 1, "give at most one of json_object, json_schema, regex, choice")
    size = sum(
        len(text.encode()) + 1 for text in (request.json_schema or "", request.regex or "", *(request.choice or ()))
    )
    require(size <= limits.max_grammar_bytes, f"the grammar is over {limits.max_grammar_bytes} bytes")
    if request.regex is not None:
        return LLMatcher.grammar_from_regex(request.regex)
    if request.choice is not None:
        require(request.choice, "choice needs at least one string")
        return LLMatcher.grammar_from_lark(
            "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(each, ensure_ascii=False) for each in request.choice)
        )
    if request.json_schema is None and not request.json_object:
        return None
    schema = {"type": "object"} if request.json_schema is None else parse_json(request.json_schema, "json_schema")
    require(isinstance(schema, dict), "json_schema must be a JSON object")
    require(_depth(schema) <= limits.max_schema_depth, f"json_schema is nested over {limits.max_schema_depth} deep")
    return LLMatcher.grammar_from_json_schema(schema, defaults=_JSON_DEFAULTS)


class Grammar:
    """Follows committed tokens only, so it never has to roll back."""

    def __init__(self, tokenizer: TargetTokenizer, source: str) -> None:
        self._vocab_size = tokenizer.vocab_size
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(tokenizer.grammar_tokenizer(), source, log_level=0, limits=limits)
        self.allowed()  # an empty language shows only here

    @classmethod
    def of(cls, request: Request, tokenizer: TargetTokenizer, limits: Limits) -> "Grammar | None":
        try:
            source = _source(request, limits)
        except ValueError as error:
            raise DraftwireError(f"the grammar cannot be used: {error}") from None
        return None if source is None else cls(tokenizer, source)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise DraftwireError(f"the grammar cannot be used: {' '.join(self._matcher.get_error().split())[:400]}")

    def allowed(self) -> NDArray[np.bool_]:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(mask, count=self._vocab_size, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def forced(self) -> list[int]:
        # On a copy: working out the forced bytes changes the matcher, and drafts must not change masks.
        return self._matcher.deep_copy().compute_ff_tokens()
