"""The errors that the clients raise, or put in a failed result.

ClientError
├── InputError            a document, file or argument that cannot be used
│   └── NoRoomError
├── RequestError          the server refused the request
│   ├── AuthenticationError
│   └── ForeignServerError
├── ServerError           the server failed, was overloaded or aborted the request
├── UnreachableError      no answer came
├── OtherModelError       the server changed its model during a job
├── OutOfTimeError        a job's document took longer than it may
├── TruncatedError        the output reached the token limit
├── InvalidOutputError    the output failed validation
└── ChunkError            some parts of a long document failed (defined beside the Result that it holds)
"""

from typing import Any

from structgen.errors import StructgenError


class ClientError(StructgenError):
    """The base of all the client's errors. Details are keyword arguments with defaults, so that pickling works."""


class InputError(ClientError, ValueError):
    """A document, file or argument cannot be used. Nothing was sent."""


class NoRoomError(InputError):
    """The prompt alone fills the context, so that every document would fail."""


class _StatusError(ClientError):
    def __init__(self, message: str, *, status: int = 0, param: str | None = None, kind: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.kind = kind


class RequestError(_StatusError):
    """The server refused the request. `status` is the HTTP status and `param` the field at fault, if one is.

    Where a constraint did not compile, `kind` names the GrammarError, such as "UnsupportedSchemaError".
    """


class AuthenticationError(RequestError):
    """The API key is missing or wrong."""


class ForeignServerError(RequestError):
    """What answers at the URL is not a structgen server."""


class ServerError(_StatusError):
    """The server failed, was overloaded or aborted the request. `status` is the HTTP status."""


class UnreachableError(ClientError):
    """The connection failed, broke or timed out."""


class OtherModelError(ClientError):
    """The server has another model than the one that a job began with."""


class OutOfTimeError(ClientError):
    """A document of a job was not finished within the job's timeout."""


class _OutputError(ClientError):
    def __init__(self, message: str, *, text: str = "") -> None:
        super().__init__(message)
        self.text = text


class TruncatedError(_OutputError):
    """The output reached the token limit before it was complete. `text` is what there is of it.

    `partial` is a `Result` of the values that were finished, or None if there are none.
    """

    def __init__(self, message: str, *, text: str = "", partial: Any = None) -> None:
        super().__init__(message, text=text)
        self.partial = partial


class InvalidOutputError(_OutputError):
    """The output, kept in `text`, failed validation. Where Pydantic refused it, its error is the `__cause__`."""
