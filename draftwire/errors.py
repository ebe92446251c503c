"""The one exception that Draftwire raises on purpose."""

from enum import IntEnum


class Code(IntEnum):
    """gRPC's status codes, so that code which knows no gRPC can name them."""

    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16

    @classmethod
    def _missing_(cls, value: object) -> "Code":
        return cls.UNKNOWN


class DraftwireError(Exception):
    """A failure with a status code, a message that is fit to show to a user, and perhaps the field at fault."""

    def __init__(self, message: str, code: Code = Code.INVALID_ARGUMENT, *, field: str = "") -> None:
        message = message.encode(errors="backslashreplace").decode()  # it may quote half of a surrogate pair
        super().__init__(message)
        self.message = message
        self.code = code
        self.field = field

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle any subclass by its attributes, whatever its constructor takes."""
        return type(self).__new__, (type(self), self.message), vars(self)


class FieldError(DraftwireError):
    """An error whose message starts with the field at fault."""

    def __init__(self, field: str, message: str, code: Code = Code.INVALID_ARGUMENT) -> None:
        super().__init__(f"{field}: {message}", code, field=field)


class ContextError(DraftwireError):
    """A prompt that leaves no room for an answer. Clients match OpenAI's wording, and then shorten the chat."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens. However, your messages resulted in "
            f"{tokens} tokens. Please reduce the length of the messages.",
            field="messages",
        )
        self.tokens, self.limit = tokens, limit


def require(condition: object, message: str, code: Code = Code.INVALID_ARGUMENT, *, field: str = "") -> None:
    if not condition:
        raise DraftwireError(message, code, field=field)


def first_line(error: BaseException) -> str:
    """Return the first line of a library's exception, cut to fit in one of our messages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
