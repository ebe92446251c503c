"""The `draftwire chat` command."""

import atexit
import contextlib
import json
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from draftwire.errors import DraftwireError, require
from draftwire.inputs.textfile import decode, read_json
from draftwire.serving.logs import printable
from draftwire_cli import options, terminal
from draftwire_cli.generate import Chat, GenerationFlags, check_text, system_turns

if TYPE_CHECKING:
    from draftwire import Client

_COMMAND = re.compile(r"/([a-zA-Z]*|\?)(?:\s+(.*))?", re.DOTALL)  # not a path such as /etc/hosts
_HISTORY_LINES = 1000
_HELP = """\
/system TEXT  Set the system prompt. Without TEXT, remove it.
/retry        Answer the last message again.
/clear        Start afresh, with the same system prompt.
/save FILE    Write the chat to a JSON file.
/load FILE    Go on with a saved chat.
/exit         Leave, as Ctrl-D does. Ctrl-C stops an answer.
To send a line that starts with /, put a space before it."""


@options.with_flags(GenerationFlags)
def chat(
    source: options.Source = None,
    max_tokens: Annotated[
        int | None, Option(min=1, help="The most tokens in an answer.", show_default="what the context holds")
    ] = None,
    **flags: Any,
) -> None:
    """Talk to a model. Accepted drafts are green. Without --address it runs a drafter and a verifier meanwhile."""
    flags["model"] = options.one_model(source, flags["model"])
    settings = GenerationFlags(**flags)
    fields = settings.fields(max_tokens)
    system = system_turns(settings.system)
    with settings.open(settings.draft_model, settings.plan) as client:
        model = client.info(timeout=None).target.model  # a server may have to load it
        if sys.stdin.isatty():
            _enable_line_editing()
            terminal.note(f"This is {model}. /help lists the commands, and Ctrl-D leaves.")
        conversation = _Conversation(client, fields, system)
        while (line := _read_line()) not in (None, "/exit", "/quit", "/bye"):
            try:
                conversation.take(str(line))
            except DraftwireError as error:
                if not sys.stdin.isatty():
                    raise  # later lines were written to follow this one
                print(f"error: {printable(error.message)}", file=sys.stderr)
                terminal.note("That line is left out. The up arrow brings it back, and /clear starts afresh.")


class _Conversation:
    def __init__(self, client: "Client", fields: dict[str, Any], system: Chat) -> None:
        self._client, self._fields, self._system = client, fields, system
        self._turns: Chat = []

    def take(self, line: str) -> None:
        check_text(line)
        if command := _COMMAND.fullmatch(line):
            self._run(command[1], command[2] or "")
        elif line:
            self._answer([*self._turns, {"role": "user", "content": line.strip()}])

    def _run(self, command: str, argument: str) -> None:
        file = Path(os.path.expanduser(argument.strip("'\"")))
        if command == "system":
            self._system = system_turns(argument)
            terminal.note("The system prompt is set." if argument else "There is no system prompt now.")
        elif command == "retry" and self._turns:
            self._answer(self._turns[:-1])
        elif command == "clear":
            self._turns = []
        elif command == "save" and argument:
            _save(file, [*self._system, *self._turns])
            terminal.note(f"Saved {len(self._turns)} messages in {file}.")
        elif command == "load" and argument:
            self._system, self._turns = _load(file)
            terminal.note(f"Loaded {len(self._turns)} messages from {file}.")
        else:
            terminal.note(_HELP)

    def _answer(self, turns: Chat) -> None:
        self._turns = _answer_turn(self._client, self._system, turns, self._fields) or self._turns


def _load(file: Path) -> tuple[Chat, Chat]:
    """Return the system turn, if there is one, and the other turns of a saved chat."""
    stored = read_json(file)
    messages = stored.get("messages") if isinstance(stored, dict) and len(stored) == 1 else stored
    is_chat = isinstance(messages, list) and all(
        isinstance(each, dict) and each.keys() == {"role", "content"} and isinstance(each["content"], str)
        for each in messages
    )
    require(is_chat, f'{file} is not a chat, which is {{"messages": [{{"role": ..., "content": TEXT}}, ...]}}')
    assert isinstance(messages, list)
    num_system = int(bool(messages) and messages[0]["role"] == "system")
    roles = [each["role"] for each in messages[num_system:]]
    require(
        roles == ["user", "assistant"] * (len(roles) // 2), f"{file}: each user's message needs one answer after it"
    )
    return messages[:num_system], messages[num_system:]


def _save(file: Path, messages: Chat) -> None:
    """Write a chat. It replaces an earlier chat, but no other file."""
    if os.path.exists(file):
        try:
            _load(file)
        except DraftwireError:
            raise DraftwireError(f"{file} exists and is not a saved chat; choose another name") from None
    whole = file.with_name(f".{file.name}.{os.getpid()}")  # so that a full disk cannot cut the earlier chat
    try:
        whole.write_text(json.dumps({"messages": messages}, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        whole.replace(file)
    except OSError as error:
        raise DraftwireError(f"cannot write {file}: {error.strerror}") from None


def _enable_line_editing() -> None:
    """Turn on editing, with the lines of earlier runs. Only their user can read the file that keeps them."""
    with contextlib.suppress(ImportError, OSError):  # some builds of Python lack readline, and a home may be read-only
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # so that a paste of many lines is one turn
        readline.set_history_length(_HISTORY_LINES)
        file = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "draftwire", "history").expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(mode=0o600)
        readline.read_history_file(file)
        num_earlier = readline.get_current_history_length()

        @atexit.register
        def save() -> None:
            with contextlib.suppress(OSError):
                readline.append_history_file(readline.get_current_history_length() - num_earlier, file)


def _read_line() -> str | None:
    """Read a line, or return None at the end of the input. At a terminal, Ctrl-C drops what has been typed."""
    if not sys.stdin.isatty():
        line = sys.stdin.buffer.readline()
        return decode(line, "standard input").rstrip() if line else None
    try:
        return input("\n> ").rstrip()
    except KeyboardInterrupt:
        terminal.note("\nCtrl-D or /exit leaves.")
        return ""
    except EOFError:
        print()
        return None


def _answer_turn(client: "Client", system: Chat, turns: Chat, fields: dict[str, Any]) -> Chat | None:
    """Return the turns with an answer, or None if no text came. The earliest are dropped if the context is full."""
    while True:
        try:
            text = _stream_answer(client, [*system, *turns], fields)
            return [*turns, {"role": "assistant", "content": text}] if text else None
        except DraftwireError as error:
            if len(turns) == 1 or "maximum context length" not in error.message:
                raise
        turns = turns[2:]
        terminal.note("The context is full, so the earliest turn is forgotten.")


def _stream_answer(client: "Client", messages: Chat, fields: dict[str, Any]) -> str:
    """Print an answer as it comes, and return its text, or as much as had come when Ctrl-C stopped it."""
    from draftwire import Completion

    pieces: list[Completion] = []
    try:
        with contextlib.closing(client.stream(messages, **fields)) as stream:
            pieces.extend(terminal.print_pieces(terminal.show_progress(stream)))
    except KeyboardInterrupt:
        print()
        terminal.note(f"stopped after {sum(len(piece.token_ids) for piece in pieces)} tokens")
    else:
        terminal.note(terminal.summary(Completion.join(pieces), bool(fields["temperature"])))
    return "".join(piece.text for piece in pieces)
