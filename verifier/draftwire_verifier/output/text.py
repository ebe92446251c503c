"""The target's tokenizer: it encodes prompts, renders chats and gives each token's bytes."""

import contextlib
import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import llguidance
from tokenizers import Tokenizer

from draftwire.errors import Code, ContextError, DraftwireError, require
from draftwire_verifier.output.control_tokens import ESCAPE, ControlTokens, restore_escapes
from draftwire_verifier.output.template import ChatTemplate, Messages

if TYPE_CHECKING:
    from draftwire.sources.files import ModelFiles

_SLICE_CHARS = 1 << 15
_OVERLAP_CHARS = 1 << 10  # farther than a cut in a text changes its tokens


def _without_tokens_from(tokenizer: Tokenizer, vocab_size: int) -> Tokenizer:
    """Remove the added tokens that have no embedding, such as Gemma 3 1B's image token. They are then plain text."""
    beyond = {each.content for token, each in tokenizer.get_added_tokens_decoder().items() if token >= vocab_size}
    if not beyond:
        return tokenizer
    stored = json.loads(tokenizer.to_str())
    stored["added_tokens"] = [each for each in stored["added_tokens"] if each["content"] not in beyond]
    if isinstance(vocabulary := stored["model"]["vocab"], dict):
        stored["model"]["vocab"] = {text: token for text, token in vocabulary.items() if text not in beyond}
    return Tokenizer.from_str(json.dumps(stored))


class TokenizerSpec(NamedTuple):
    """All that a `TargetTokenizer` is made from. It can be sent to a worker process."""

    backend: Tokenizer
    vocab_size: int
    eos_token_ids: frozenset[int]
    templates: Mapping[str, str]
    special_tokens: Mapping[str, str]
    chat_bos: str = ""
    aliases: Mapping[int, int] | None = None

    @classmethod
    def of(cls, files: "ModelFiles", template: str | None = None) -> "TokenizerSpec":
        """Describe a model's tokenizer. `template` replaces its chat templates."""
        return cls(
            _without_tokens_from(files.tokenizer, files.vocab_size),
            files.vocab_size,
            files.eos_token_ids(),
            files.chat_templates if template is None else {"default": template},
            files.special_tokens,
            files.chat_bos,
            dict(files.token_aliases),
        )


class TargetTokenizer:
    """The target's tokenizer and chat template. Any thread may use it."""

    def __init__(self, spec: TokenizerSpec, *, fast_masks: bool = True) -> None:
        """Build it. Without `fast_masks`, the first grammar takes less time and memory, and each mask more time."""
        self.spec, self.backend = spec, spec.backend
        self.vocab_size, self.eos_token_ids = spec.vocab_size, spec.eos_token_ids
        added = self.backend.get_added_tokens_decoder()
        self.added_token_ids = frozenset(added)
        self.special: dict[int, str] = {token: each.content for token, each in added.items() if each.special}
        self._templates = {name: ChatTemplate(source, spec.special_tokens) for name, source in spec.templates.items()}
        self.has_template = "default" in self._templates
        self._chat_bos, self._aliases, self._fast_masks = spec.chat_bos, spec.aliases or {}, fast_masks
        self.control = ControlTokens(self.backend, self.vocab_size, spec.templates.values())
        self._ll: llguidance.LLTokenizer | None = None
        with contextlib.suppress(ValueError):  # llguidance takes only byte-level and byte-fallback tokenizers
            ends = sorted(self.eos_token_ids) or 0
            self._ll = llguidance.LLTokenizer(self.control.json_for_grammars(), self.vocab_size, ends, slices=[])

    def encode(self, text: str, *, special: bool = True, context: int | None = None, chat: bool = False) -> list[int]:
        """Encode a text, which may hold `ESCAPE` if it is a `chat`. One that exceeds `context` takes little memory."""
        backend = self.control.escaping_backend if chat and ESCAPE in text else self.backend

        def ids(part: str, special: bool = False) -> list[int]:
            return list(backend.encode_batch_fast([part], add_special_tokens=special)[0].ids)  # it frees the GIL

        if context is not None and len(text) > max(context, _SLICE_CHARS):
            count = len(ids("", special))
            for start in range(0, len(text), _SLICE_CHARS):  # what each slice adds to the text just before it
                before = text[max(0, start - _OVERLAP_CHARS) : start]
                count += len(ids(before + text[start : start + _SLICE_CHARS])) - len(ids(before))
            if count > context:
                raise ContextError(count, context)
        return ids(text, special)

    def encode_slices(self, text: str) -> Iterator[list[int]]:
        """Encode a text slice by slice, in bounded memory. A few tokens at each cut may differ from `encode`'s."""
        for start in range(0, len(text), _SLICE_CHARS):
            yield self.encode(text[start : start + _SLICE_CHARS], special=False)

    def template(self, tools: object) -> ChatTemplate:
        require(self.has_template, "this model has no chat template; send text or token ids, or give --chat-template")
        return self._templates["tool_use" if tools and "tool_use" in self._templates else "default"]

    def render_chat(self, messages: Messages, **variables: Any) -> str:
        text = restore_escapes(self.template(variables.get("tools")).render(messages, **variables))
        return text if text.lstrip().startswith(self._chat_bos) else self._chat_bos + text

    def check_templates(self, variables: Mapping[str, Any]) -> None:
        """Refuse a chat template that would fail every request, or leave out what the user says."""
        try:
            if self.has_template:
                self._templates["default"].check(variables)
                self.template(tools=True).compiled  # noqa: B018 (which raises for a syntax error)
        except DraftwireError as error:
            raise DraftwireError(f"{error.message}; give a sound Jinja template with --chat-template") from None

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
        token = self._aliases.get(token, token)
        if self._ll is not None:
            return self._ll.decode_bytes([token]) or b"\xff"  # llguidance reserves this byte, and decodes it as nothing
        # Other tokenizers hold whole characters. Decoders trim a text's ends, so decode the token between two others.
        letter = self.backend.token_to_id("a") or 0
        left, pair, text = self.backend.decode_batch([[letter], [letter, letter], [letter, token, letter]], False)
        return str(text[len(left) :].removesuffix(pair[len(left) :])).encode()

    @functools.cached_property
    def grammar_tokenizer(self) -> llguidance.LLTokenizer:
        if self._ll is None or not self.eos_token_ids:
            raise DraftwireError("this model's tokenizer cannot follow a grammar", Code.UNIMPLEMENTED)
        return self._ll.with_slices(self._ll.general_slices()) if self._fast_masks else self._ll
