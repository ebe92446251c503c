"""Text to tokens, and a token's bytes."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import llguidance

from draftwire.errors import Code, ContextError, DraftwireError, require
from draftwire.sources.files import ModelFiles
from draftwire_verifier.output.template import ChatTemplate, Messages

_SLICE_CHARS = 1 << 15
_TOKENS_PER_CUT = 64  # more than cutting a text in two adds to its count

# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on.
_UNPRINTABLE = (*range(33), *range(127, 161), 173)
_BYTE_LEVEL = {256 + at: byte for at, byte in enumerate(_UNPRINTABLE)}


class TargetTokenizer:
    """The target's tokenizer and chat template. Any thread may use it."""

    def __init__(self, files: ModelFiles, template: str | None = None) -> None:
        self.files, self.backend = files, files.tokenizer
        self.vocab_size, self.eos_token_ids = files.vocab_size, files.eos_token_ids()
        added = self.backend.get_added_tokens_decoder()
        self.added_token_ids = frozenset(added)
        self.special: dict[int, str] = {token: each.content for token, each in added.items() if each.special}
        self._bytes = {token: spelling.encode() for token, spelling in self.special.items()}
        sources = files.chat_templates if template is None else {"default": template}
        self._templates = {name: ChatTemplate(source, files.special_tokens) for name, source in sources.items()}
        self.has_template = "default" in self._templates
        if template is not None:
            self._templates["default"].compiled  # noqa: B018 (the operator hears of a syntax error now)

    def encode(self, text: str, *, special: bool = True, context: int | None = None) -> list[int]:
        """A text far longer than `context` is refused for the cost of a context's worth of it."""
        if context is not None and len(text) > max(context, _SLICE_CHARS):
            count = 0
            for ids in self.encode_slices(text):
                count += len(ids) - _TOKENS_PER_CUT
                if count > context:
                    raise ContextError(count, context, counted=False)
        return list(self.backend.encode_batch_fast([text], add_special_tokens=special)[0].ids)  # it frees the GIL

    def encode_slices(self, text: str) -> Iterator[list[int]]:
        """In bounded memory, and right but for a few tokens at each cut."""
        for start in range(0, len(text), _SLICE_CHARS):
            yield self.encode(text[start : start + _SLICE_CHARS], special=False)

    def render_chat(self, messages: Messages, **variables: Any) -> str:
        require(self.has_template, "this model has no chat template; send text or token ids")
        name = "tool_use" if variables.get("tools") and "tool_use" in self._templates else "default"
        return self._templates[name].render(messages, **variables)

    def encode_chat(self, messages: Messages) -> list[int]:
        return self.encode(self.render_chat(messages), special=False)

    def encode_prompt(self, text: str) -> list[int]:
        """What a user says: through the chat template if there is one."""
        return self.encode_chat([{"role": "user", "content": text}]) if self.has_template else self.encode(text)

    def decode(self, ids: Iterable[int], *, skip_special: bool = True) -> str:
        """The text that starts with these tokens."""
        ids = [token for token in ids if not (skip_special and token in self.special)]
        text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        return text[1:] if ids and self.has_prefix_space(ids[0]) else text

    def has_prefix_space(self, token: int) -> bool:
        """Whether the token has a space that SentencePiece would have put before a text, and so takes off again."""
        return self.token_bytes(token).startswith(b" ") and not self.backend.decode([token]).startswith(" ")

    def token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text, which may be part of a character."""
        if token not in self._bytes:
            # A decoder treats the ends of a text apart, so the token is read between two others.
            letter = self.backend.token_to_id("a") or 0
            alone, pair, text = (
                self.backend.decode(ids, skip_special_tokens=False)
                for ids in ([letter], [letter, letter], [letter, token, letter])
            )
            text = text[len(alone) :].removesuffix(pair[len(alone) :])
            piece = self.backend.id_to_token(token) or ""
            if "\ufffd" not in text or "\ufffd" in piece:
                self._bytes[token] = text.encode()
            elif fallback := re.fullmatch("<0x(..)>", piece):
                self._bytes[token] = bytes.fromhex(fallback[1])
            else:
                self._bytes[token] = piece.translate(_BYTE_LEVEL).encode("latin-1", errors="replace")
        return self._bytes[token]

    @functools.cached_property
    def _for_grammars(self) -> llguidance.LLTokenizer | None:
        try:
            ends = sorted(self.eos_token_ids)
            return llguidance.LLTokenizer(self.backend.to_str(), self.vocab_size, ends) if ends else None
        except ValueError:  # its tokens are not byte strings
            return None

    def grammar_tokenizer(self) -> llguidance.LLTokenizer:
        if self._for_grammars is None:
            raise DraftwireError("this model's tokenizer cannot follow a grammar", Code.UNIMPLEMENTED)
        return self._for_grammars
