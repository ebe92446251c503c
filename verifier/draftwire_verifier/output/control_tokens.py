"""Finds the tokens that give a chat its structure, and keeps users' text from being read as any of them."""

import functools
import itertools
import json
import re
from collections.abc import Collection

from tokenizers import AddedToken, Tokenizer, normalizers

from draftwire_verifier.output.parsing import harmony
from draftwire_verifier.output.parsing.formats import ALL_MARKERS
from draftwire_verifier.output.parsing.markers import Markers

ESCAPE = "\U0010fab7"
"""A private-use character. Inside the spelling of a control token, it makes that spelling ordinary text."""

_TAG = re.compile("<.*>$")  # llguidance takes an added token of this shape for a special one
_BRACKETED = re.compile(r"<.+>$|\[.+\]$")
_ESCAPABLE = re.compile(r'[^\w\s"\\].')  # any other start could be part of a JSON text's keys or escapes


class ControlTokens:
    """The special tokens, the markers of calls and reasoning, and the added tokens that a chat template names."""

    def __init__(self, backend: Tokenizer, vocab_size: int, templates: Collection[str]) -> None:
        self._backend = backend
        added = dict(sorted(backend.get_added_tokens_decoder().items()))
        self._added = [*added.values()]
        kept_from_text = {
            each.content: token for token, each in added.items() if each.special or _TAG.match(each.content)
        }
        # Other vocabularies have some of Harmony's markers, with other meanings.
        known = ALL_MARKERS | harmony.MARKERS if harmony.MARKERS.issubset(kept_from_text) else ALL_MARKERS
        self._known_markers = known
        self.markers = Markers({t: id_ for t, id_ in kept_from_text.items() if t in known and id_ < vocab_size})
        self._texts: set[str] = set()
        for each in self._added:
            is_named = not each.special and _BRACKETED.match(each.content) and any(each.content in t for t in templates)
            if (each.special or each.content in known or is_named) and _ESCAPABLE.match(each.content):
                self._texts.add(each.content)
        self._json_spellings = sorted(json.dumps(text, ensure_ascii=False)[1:-1] for text in self._texts)

    def escape_json(self, text: str) -> str:
        """Put `ESCAPE` in each control token that the strings of a JSON text spell."""
        for start, spellings in itertools.groupby(self._json_spellings, lambda each: each[:3]):
            for each in spellings if start in text else ():  # one search rules out thousands of reserved tokens
                text = text.replace(each, each[0] + ESCAPE + each[1:])
        return text

    @functools.cached_property
    def escaping_backend(self) -> Tokenizer:
        """The same tokenizer, except that it drops `ESCAPE` once it has looked for control tokens."""
        backend, escaping = self._backend, Tokenizer(self._backend.model)
        steps = [normalizers.Replace(ESCAPE, ""), *([] if backend.normalizer is None else [backend.normalizer])]
        escaping.normalizer = normalizers.Sequence(steps)
        escaping.pre_tokenizer, escaping.post_processor = backend.pre_tokenizer, backend.post_processor
        added = []
        for each in self._added:
            options = {name: getattr(each, name) for name in ("single_word", "lstrip", "rstrip", "special")}
            is_normalized = each.normalized and each.content not in self._texts
            added.append(AddedToken(each.content, normalized=is_normalized, **options))
        escaping.add_tokens(added)
        return escaping

    def json_for_grammars(self) -> str:
        """Return the tokenizer's JSON, with tags such as Gemma's `<b>` as ordinary tokens, which count as text."""
        tags = {each.content for each in self._added if not each.special and re.fullmatch("<[!-~]+>", each.content)}
        words = tags - self._known_markers
        if not words:
            return str(self._backend.to_str())
        stored = json.loads(self._backend.to_str())
        if isinstance(stored["model"]["vocab"], dict):
            stored["model"]["vocab"] |= {each["content"]: each["id"] for each in stored["added_tokens"]}
            stored["added_tokens"] = [each for each in stored["added_tokens"] if each["content"] not in words]
        return json.dumps(stored)


def restore_escapes(text: str) -> str:
    """Undo what a template does to `ESCAPE` when it prints an object, as Python or as ASCII JSON."""
    return text.replace(ascii(ESCAPE)[1:-1], ESCAPE).replace(json.dumps(ESCAPE)[1:-1], ESCAPE)
