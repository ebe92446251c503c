"""Turns a request's input into the tokens of a prompt."""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from draftwire.errors import ContextError, DraftwireError, FieldError, require
from draftwire.inputs.tokens import check_token_ids, common_prefix
from draftwire.request import Request
from draftwire_verifier.limits import Limits
from draftwire_verifier.output.chat.turn import ChatFormat, ChatTurn
from draftwire_verifier.output.text import TargetTokenizer

# The tokens before the prefix, the suffix and the middle, as Qwen and CodeGemma, StarCoder, DeepSeek, GLM and
# Code Llama spell them; then those with which such models end a middle.
_INFILL = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),
)
_INFILL_ENDS = (
    *("<|endoftext|>", "\u2581<EOT>", "<|fim_pad|>", "<fim_pad>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|repo_name|>"),
)
_CHAT_ONLY = ("tools", "allowed_tools", "continue_final_message", "chat_template_kwargs", "reasoning_effort")
_MIN_TURN_SPACING = 256  # tokens; a snapshot can take as much memory as thousands
_OUR_VARIABLES = {"self", "messages", "tools", "continue_final_message"}


class Prompt(NamedTuple):
    tokens: list[int]
    turn: ChatTurn | None = None  # for a chat
    end_tokens: Sequence[int] = ()  # beside the model's own


def text_bytes(field: str, value: object, errors: str = "strict") -> int:
    """Return the size of all the text in a value."""
    size, stack = 0, [value]
    try:
        while stack:
            if isinstance(each := stack.pop(), str):
                size += len(each.encode(errors=errors))
            elif isinstance(each, dict | list):
                stack += each.values() if isinstance(each, dict) else each
    except UnicodeEncodeError:
        raise DraftwireError(f"{field} holds half of a surrogate pair, which is not text") from None
    return size


class PromptBuilder:
    def __init__(self, tokenizer: TargetTokenizer, limits: Limits, template_kwargs: Mapping[str, Any]) -> None:
        self._tokenizer, self._limits = tokenizer, limits
        find = tokenizer.backend.token_to_id
        known = ([token for token in map(find, names) if token is not None] for names in _INFILL)
        self._infill_markers = next((ids for ids in known if len(ids) == 3), None)
        ends = map(find, _INFILL_ENDS if self._infill_markers else ())
        self._raw_ends = [token for token in ends if token in tokenizer.added_token_ids]
        self._check_variables(template_kwargs)
        tokenizer.check_templates(template_kwargs)
        self._format = ChatFormat(tokenizer, template_kwargs)

    @property
    def tool_format(self) -> str:
        """Describes the format of tool calls, and why it was chosen."""
        if not self._tokenizer.has_template:
            return "no format, since the model has no chat template"
        traits = self._format.tool_traits
        return f"the {traits.format.name} format, {traits.evidence}"

    def read(self, request: Request, context: int) -> Prompt:
        """Return a request's prompt, which must leave room in the context for an answer."""
        limits, tokenizer = self._limits, self._tokenizer
        inputs = [request.prompt, request.messages, request.token_ids, request.text]
        require(sum(each is not None for each in inputs) == 1, "give exactly one of prompt, chat, token_ids and text")
        require(any(inputs) or request.suffix, "the prompt is empty")
        require(len(request.messages or ()) <= limits.max_messages, f"the chat has over {limits.max_messages} messages")
        texts = [request.prompt, request.text, request.suffix, request.chat_template_kwargs]
        size = text_bytes("the prompt", texts) + text_bytes("the prompt", request.messages, "replace")
        require(size <= limits.max_prompt_bytes, f"the prompt is over {limits.max_prompt_bytes} bytes")
        require(not request.suffix or request.text is not None, "suffix needs a prompt of raw text")

        if request.messages or (request.prompt and tokenizer.has_template):
            prompt = self._chat(request, context)
        elif wrong := next((name for name in _CHAT_ONLY if getattr(request, name)), None):
            raise FieldError(wrong, "needs a chat, and a model with a chat template")
        elif request.thinking_token_budget is not None:
            raise FieldError("thinking_token_budget", "needs a chat, and a model with a chat template")
        elif request.tool_choice == "required":
            raise FieldError("tool_choice", "needs a chat with tools")
        elif request.suffix:
            prompt = self._infill(request, context)
        elif request.token_ids is not None:
            prompt = Prompt(request.token_ids, end_tokens=self._raw_ends)
        else:
            special = request.add_special_tokens is not False
            tokens = tokenizer.encode(request.prompt or request.text or "", special=special, context=context)
            prompt = Prompt(tokens, end_tokens=self._raw_ends)
        require(prompt.tokens, "the prompt has no tokens")
        if len(prompt.tokens) >= context:
            raise ContextError(len(prompt.tokens), context)
        check_token_ids("the prompt", prompt.tokens, tokenizer.vocab_size)
        return prompt

    def turn_ends(self, request: Request, prompt: Prompt, context: int) -> list[int]:
        """Return where a prompt's system message and tools end, and where its turns do, unless they lie close."""
        ends = [0]
        for position, token in enumerate(prompt.tokens, 1):
            if token in self._tokenizer.eos_token_ids and position - ends[-1] >= _MIN_TURN_SPACING:
                ends.append(position)
        opening = [*itertools.takewhile(lambda each: each["role"] in ("system", "developer"), request.messages or ())]
        if prompt.turn and (opening or request.tools):
            # Some templates put them inside the first user's turn, so find where another question would differ.
            update = {"messages": [*opening, {"role": "user", "content": "?"}], "continue_final_message": False}
            with contextlib.suppress(DraftwireError):
                shared = common_prefix(self._chat(request.model_copy(update=update), context).tokens, prompt.tokens)
                ends = [shared, *(end for end in ends if end > shared)]
        return ends

    @staticmethod
    def _check_variables(variables: Mapping[str, Any]) -> None:
        if taken := variables.keys() & _OUR_VARIABLES:
            raise FieldError("chat_template_kwargs", f"cannot set {min(taken)}")

    def _chat(self, request: Request, context: int) -> Prompt:
        self._check_variables(request.chat_template_kwargs)
        turn = self._format.turn(request, self._limits)
        text_bytes("the prompt", turn.prompt)
        bos = self._tokenizer.spec.special_tokens.get("bos_token")
        special = bool(request.add_special_tokens) and not (bos and turn.prompt.startswith(bos))
        return Prompt(self._tokenizer.encode(turn.prompt, special=special, context=context, chat=True), turn)

    def _infill(self, request: Request, context: int) -> Prompt:
        tokenizer, markers = self._tokenizer, self._infill_markers
        if markers is None:
            raise FieldError("suffix", "this model has no fill-in-the-middle tokens")
        if request.echo:
            raise FieldError("echo", "cannot go with suffix")
        encode = functools.partial(tokenizer.encode, special=False, context=context)
        # SentencePiece puts a space before a text, which the suffix must not get; a line end takes it instead.
        suffix, lead = encode(request.suffix), encode("\n")
        if tokenizer.has_prefix_space(lead[0]):
            suffix = encode("\n" + request.suffix)[len(lead) :]
        start = [] if request.add_special_tokens is False else tokenizer.encode("")[:1]
        tokens = [*start, markers[0], *encode(request.text or ""), markers[1], *suffix, markers[2]]
        return Prompt(tokens, end_tokens=self._raw_ends)
