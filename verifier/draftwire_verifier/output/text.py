"""The target's tokenizer: it encodes prompts, renders chats and gives each token's bytes."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import llguidance

from draftwire.errors import Code, ContextError, DraftwireError, require
from draftwire.sources.files import ModelFiles
from draftwire_verifier.output.template import ChatTemplate, Messages

_SLICE_CHARS = 1 << 15
_TOKENS_PER_CUT = 64  # more than cutting a text in two adds to its count


class TargetTokenizer:
    """The target's tokenizer and chat template. Any thread may use it."""

    def __init__(self, files: ModelFiles, template: str | None = None) -> None:
        self.files, self.backend = files, files.tokenizer
        self.vocab_size, self.eos_token_ids = files.vocab_size, files.eos_token_ids()
        added = self.backend.get_added_tokens_decoder()
        self.added_token_ids = frozenset(added)
        self.special: dict[int, str] = {token: each.content for token, each in added.items() if each.special}
        self._ll: llguidance.LLTokenizer | None = None
        with contextlib.suppress(ValueError):  # llguidance takes only byte-level and byte-fallback tokenizers
            self._ll = llguidance.LLTokenizer(self.backend.to_str(), self.vocab_size, sorted(self.eos_token_ids) or 0)
        sources = files.chat_templates if template is None else {"default": template}
        self._templates = {name: ChatTemplate(source, files.special_tokens) for name, source in sources.items()}
        self.has_template = "default" in self._templates
        if template is not None:
            self._templates["default"].compiled  # noqa: B018 (the operator hears of a syntax error now)

    def encode(self, text: str, *, special: bool = True, context: int | None = None) -> list[int]:
        """Encode a text. One far longer than `context` is refused after about that many tokens have been encoded."""
        if context is not None and len(text) > max(context, _SLICE_CHARS):
            count = 0
            for ids in self.encode_slices(text):
                count += len(ids) - _TOKENS_PER_CUT
                if count > context:
                    raise ContextError(count, context, counted=False)
        return list(self.backend.encode_batch_fast([text], add_special_tokens=special)[0].ids)  # it frees the GIL

    def encode_slices(self, text: str) -> Iterator[list[int]]:
        """Encode a text slice by slice, in bounded memory. A few tokens at each cut may differ from `encode`'s."""
        for start in range(0, len(text), _SLICE_CHARS):
            yield self.encode(text[start : start + _SLICE_CHARS], special=False)

    def render_chat(self, messages: Messages, **variables: Any) -> str:
        require(self.has_template, "this model has no chat template; send text or token ids")
        name = "tool_use" if variables.get("tools") and "tool_use" in self._templates else "default"
        return self._templates[name].render(messages, **variables)

    def encode_chat(self, messages: Messages) -> list[int]:
        return self.encode(self.render_chat(messages), special=False)

    def encode_prompt(self, text: str) -> list[int]:
        """Encode a user's message, through the chat template if there is one."""
        return self.encode_chat([{"role": "user", "content": text}]) if self.has_template else self.encode(text)

    def decode(self, ids: Iterable[int], *, skip_special: bool = True) -> str:
        """Decode tokens as the start of a text."""
        ids = [token for token in ids if not (skip_special and token in self.special)]
        text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        return text[1:] if ids and self.has_prefix_space(ids[0]) else text

    def has_prefix_space(self, token: int) -> bool:
        """Whether the token starts with a space that SentencePiece would drop at the start of a text."""
        return self.token_bytes(token).startswith(b" ") and not self.backend.decode([token]).startswith(" ")

    def token_bytes(self, token: int) -> bytes:
        """Return the bytes that a token adds in the middle of a text, which may be part of a character."""
        if self._ll is not None:
            return self._ll.decode_bytes([token]) or b"\xff"  # llguidance reserves this byte, and decodes it as nothing
        # Other tokenizers hold whole characters. Decoders trim a text's ends, so decode the token between two others.
        letter = self.backend.token_to_id("a") or 0
        left, pair, text = self.backend.decode_batch([[letter], [letter, letter], [letter, token, letter]], False)
        return str(text[len(left) :].removesuffix(pair[len(left) :])).encode()

    def grammar_tokenizer(self) -> llguidance.LLTokenizer:
        if self._ll is None or not self.eos_token_ids:
            raise DraftwireError("this model's tokenizer cannot follow a grammar", Code.UNIMPLEMENTED)
        return self._ll
