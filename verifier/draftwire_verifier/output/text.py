"""Text to tokens and back."""

import functools
from collections.abc import Mapping, Sequence

import llguidance
from transformers import AutoTokenizer

from draftwire.errors import Code, DraftwireError, first_line, require
from draftwire.sources.files import ModelFiles

_INCOMPLETE = "\ufffd"


class TargetTokenizer:
    """The target's tokenizer and chat template. Any thread may use it."""

    def __init__(self, files: ModelFiles) -> None:
        try:
            self._templates = AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False)
        except Exception as error:  # transformers raises whatever its parsers do
            raise DraftwireError(f"cannot load the tokenizer of {files.name!r}: {first_line(error)}") from None
        self._backend = self._templates.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.vocab_size = files.vocab_size
        named = {self._templates.eos_token_id} - {None}
        self.eos_token_ids = files.eos_token_ids() or frozenset(token for token in named if token < self.vocab_size)
        self.has_template = bool(self._templates.chat_template)

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        ids: list[int] = self._backend.encode_batch([text], add_special_tokens=special)[0].ids  # frees the GIL
        return ids

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        require(self.has_template, "this model has no chat template; send text or token ids")
        try:
            text = self._templates.apply_chat_template(
                [*map(dict, messages)], tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # a template may raise anything
            raise DraftwireError(f"the chat template refused these messages: {first_line(error)}") from None
        return self.encode(str(text), special=False)

    def encode_prompt(self, text: str) -> list[int]:
        """What a user says: through the chat template if there is one."""
        return self.encode_chat([{"role": "user", "content": text}]) if self.has_template else self.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=True)
        return text

    @functools.cached_property
    def _byte_table(self) -> llguidance.LLTokenizer | None:
        try:
            ends = sorted(self.eos_token_ids) or None
            return llguidance.LLTokenizer(self._backend.to_str(), n_vocab=self.vocab_size, eos_token=ends)
        except ValueError:  # its tokens are not byte strings
            return None

    def prepare_bytes(self) -> None:
        """Builds the table of token bytes, which takes a moment, on the caller's thread."""
        self.token_bytes(0)

    def grammar_tokenizer(self) -> llguidance.LLTokenizer:
        if self._byte_table is None or not self.eos_token_ids:
            raise DraftwireError("this model's tokenizer cannot follow a grammar", Code.UNIMPLEMENTED)
        return self._byte_table

    def token_bytes(self, token: int) -> bytes:
        if self._byte_table is None or self._byte_table.is_special_token(token):
            return str(self._backend.decode([token], skip_special_tokens=False)).encode()
        return self._byte_table.decode_bytes([token])


class Detokenizer:
    """Turns tokens into text one at a time, holding back a character until it is whole.

    A token's text can depend on the one before it, so a short window of tokens is decoded each time.
    """

    def __init__(self, tokenizer: TargetTokenizer, context: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._restart(list(context))

    def _restart(self, window: list[int]) -> None:
        self._window, self._old = window, len(window)
        self._released = len(self._tokenizer.decode(window).rstrip(_INCOMPLETE))

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._tokenizer.decode(self._window)
        new = text.rstrip(_INCOMPLETE)[self._released :]
        self._released += len(new)
        if new and not text.endswith(_INCOMPLETE):
            self._restart(self._window[self._old :])
        return new

    def flush(self) -> str:
        return self._tokenizer.decode(self._window)[self._released :]
