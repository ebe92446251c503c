"""Renders chat templates as transformers does, without importing it (the import takes seconds)."""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from draftwire.errors import DraftwireError, first_line, require

Messages = Sequence[Mapping[str, Any]]

_MAX_CHARS = 16 << 20
_CONTINUE_MARK = "\U0010fffdcut "  # marks where a message is continued; its space shows whether the template trims
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}}},
}


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class TemplateRefusedError(DraftwireError):
    """The template raised an error for a chat, so it may take the same chat in another shape."""


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)  # Jinja's own escapes HTML


class ChatTemplate:
    """A chat template. It is untrusted code, so it runs in Jinja's sandbox and sees only plain data.

    The sandbox bounds neither time nor memory, so a server renders it only in a worker process.
    """

    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self._source, self._special_tokens = source, special_tokens
        self._system_support_by_tools: dict[bool, int] = {}

    @functools.cached_property
    def compiled(self) -> jinja2.Template:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
        )
        sandbox.filters |= {"tojson": _tojson}
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            return sandbox.from_string(self._source)
        except jinja2.TemplateSyntaxError as error:
            raise DraftwireError(f"line {error.lineno} of the chat template: {first_line(error)}") from None

    def check(self, variables: Mapping[str, Any]) -> None:
        """Raise unless the template shows the user's message in some simple chat."""
        is_name = "{" not in self._source
        require(not is_name, f"the chat template is only the name or text {self._source.strip()[:80]!r}")
        question = {"role": "user", "content": "draftwire_question"}
        system = {"role": "system", "content": "system"}
        errors = []
        for chat, tools in (([question], None), ([system, question], None), ([question], [_PROBE_TOOL])):
            try:
                if question["content"] in self._run(chat, **{**variables, "tools": tools}):
                    return
            except TemplateRefusedError as error:
                errors.append(error)
        raise errors[0] if errors else DraftwireError("the chat template leaves out the user's message")

    def render(self, messages: Messages, continue_final_message: bool = False, **variables: Any) -> str:
        messages = self.place_system(messages, bool(variables.get("tools")))
        if not continue_final_message:
            return self._run(messages, **variables)
        marked = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + _CONTINUE_MARK}]
        text, cut, rest = self._run(marked, **variables | {"add_generation_prompt": False}).rpartition(
            _CONTINUE_MARK.strip()
        )
        require(cut, "the chat template leaves out the last message, so it cannot be continued")
        return text if rest.startswith(" ") else text.rstrip()

    def _run(self, messages: Messages, **variables: Any) -> str:
        # Templates read a turn's reasoning under any of three names.
        aliases = "reasoning_content", "thinking"
        messages = [
            {name: each["reasoning"] for name in aliases if "reasoning" in each} | {**each} for each in messages
        ]
        defaults = {**self._special_tokens, "add_generation_prompt": True, "tools": None, "documents": None}
        template, parts, size = self.compiled, [], 0
        try:
            for part in template.generate(defaults | variables, messages=messages):
                parts.append(part)
                if (size := size + len(part)) > _MAX_CHARS:
                    raise DraftwireError(f"the chat template made over {_MAX_CHARS} characters")
        except (DraftwireError, MemoryError):
            raise
        except Exception as error:  # a template may raise anything
            raise TemplateRefusedError(f"the chat template refused these messages: {first_line(error)}") from None
        return "".join(parts)

    def place_system(self, messages: Messages, tools: bool) -> Messages:
        """Move the system messages that the template would drop to where it shows them.

        Those before the first answer are joined at the start. A later one becomes a user message where it stands, since
        a change at the start would make the cached prefix useless.
        """
        messages = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
        roles = [each["role"] for each in messages]
        if "system" not in roles or (support := self._system_support(tools)) > 1:
            return messages
        first_answer = roles.index("assistant") if "assistant" in roles else len(roles)
        system = [each["content"] for each in messages[:first_answer] if each["role"] == "system"]
        rest = [each for each in messages[:first_answer] if each["role"] != "system"]
        rest += [{**each, "role": "user"} if each["role"] == "system" else each for each in messages[first_answer:]]
        if not system:
            return rest
        if support:
            return [{"role": "system", "content": "\n\n".join(system)}, *rest]
        if rest and rest[0]["role"] == "user":
            system.append(rest.pop(0)["content"])
        return [{"role": "user", "content": "\n\n".join(system)}, *rest]

    def _system_support(self, tools: bool) -> int:
        """Return 3 if the template shows a system message anywhere, 1 if only a single one at the start, else 0."""

        def shows(*roles: str) -> bool:
            chat = [{"role": role, "content": f"probe{at}"} for at, role in enumerate(roles)]
            with contextlib.suppress(DraftwireError):
                text = self._run(chat, tools=[_PROBE_TOOL] if tools else None)
                return all(each["content"] in text for each in chat)
            return False

        if tools not in self._system_support_by_tools:
            anywhere = shows("system", "system", "user", "assistant", "system", "user") and shows("user", "system")
            self._system_support_by_tools[tools] = 3 if anywhere else int(shows("system", "user") or not shows("user"))
        return self._system_support_by_tools[tools]
