"""Grammars for structured output, on llguidance."""

import copy
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits
from numpy.typing import NDArray

from draftwire.errors import DraftwireError, require
from draftwire.inputs.textfile import parse_json
from draftwire.request import Request
from draftwire_verifier.limits import Limits
from draftwire_verifier.output.text import TargetTokenizer

# Free whitespace lets a small model pad an answer for ever; this much still allows indentation.
_WHITESPACE = {"whitespace_pattern": r"[\x20\x0A\x09]{1,24}"}
_LENIENT = {"lenient": True, "coerce_one_of": True}


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [child for each in level for child in (each.values() if isinstance(each, dict) else each)]
    return depth


def prepare_schema(limits: Limits, schema: object, strict: bool) -> dict[str, Any]:
    """Add llguidance's options. Unless `strict`, it skips keywords that it cannot enforce and reads oneOf as anyOf."""
    if not isinstance(schema, dict) or not isinstance(options := schema.get("x-guidance", {}), dict):
        raise DraftwireError("json_schema must be a JSON object, and so must any x-guidance in it")
    require(_depth(schema) <= limits.max_schema_depth, f"json_schema is nested over {limits.max_schema_depth} deep")
    return schema | {"x-guidance": _WHITESPACE | ({} if strict else _LENIENT) | options}


def grammar_source(request: Request, limits: Limits) -> str | None:
    texts = (request.json_schema or "", request.regex or "", *(request.choice or ()))
    size = sum(len(text.encode(errors="replace")) + 1 for text in texts)
    require(size <= limits.max_grammar_bytes, f"the grammar is over {limits.max_grammar_bytes} bytes")
    try:
        if request.regex is not None:
            return LLMatcher.grammar_from_regex(request.regex)
        if request.choice is not None:
            require(request.choice, "choice needs at least one string")
            choices = " | ".join(json.dumps(each, ensure_ascii=False) for each in request.choice)
            return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {choices}")
        if request.json_schema is None and not request.json_object:
            return None
        schema = {"type": "object"} if request.json_schema is None else parse_json(request.json_schema, "json_schema")
        return LLMatcher.grammar_from_json_schema(prepare_schema(limits, schema, request.strict))
    except ValueError as error:
        raise _unusable(str(error)) from None


def _unusable(reason: str) -> DraftwireError:
    if reason.startswith("panic:"):  # one of llguidance's tables has overflowed
        reason = "it is too complex"
    reason = reason.partition("Stack backtrace")[0]  # with RUST_BACKTRACE set
    return DraftwireError(f"the grammar cannot be used: {' '.join(reason.split())[:400]}")


class Grammar:
    """One row's position in a grammar. It sees only committed tokens, so it never has to roll back.

    Where llguidance fails on one source, at the start or in the middle of an answer, the next, looser one takes over.
    """

    def __init__(self, tokenizer: TargetTokenizer, source: str, *looser: str) -> None:
        self._tokenizer, self._looser = tokenizer, looser
        self._tokens: list[int] = []
        self._matcher = self._compile(source)
        self.allowed()  # an empty language shows only here

    def _compile(self, source: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        try:
            return LLMatcher(self._tokenizer.grammar_tokenizer, source, log_level=0, limits=limits)
        except ValueError as error:
            raise _unusable(str(error)) from None

    def fork(self) -> "Grammar":
        """Return a copy for another row, which is much cheaper than compiling again."""
        other = copy.copy(self)
        other._matcher, other._tokens = self._matcher.deep_copy(), [*self._tokens]
        return other

    def allowed(self) -> NDArray[np.bool_]:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            self._loosen()
            return self.allowed()
        return np.unpackbits(mask, count=self._tokenizer.vocab_size, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        self._matcher.consume_token(token)
        while self._matcher.is_error():
            self._loosen()

    def _loosen(self) -> None:
        if not self._looser:
            raise _unusable(self._matcher.get_error())
        self._matcher, self._looser = self._compile(self._looser[0]), self._looser[1:]
        self._matcher.consume_tokens(self._tokens)

    def continuation(self, draft: Sequence[int]) -> tuple[int, list[int]]:
        # On a copy: working out the forced bytes changes the matcher, and drafts must not change masks.
        matcher = self._matcher.deep_copy()
        return matcher.try_consume_tokens(list(draft)), matcher.compute_ff_tokens()
