"""The engine's errors, each with the HTTP status and body that stand for it."""

from typing import Any

from structgen.errors import StructgenError

__all__ = ["ConfigError", "EngineError", "RequestError", "UnavailableError"]

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    500: "internal_error",
    503: "service_unavailable_error",
}
_CODE_NAMES = {
    401: "invalid_api_key",
    404: "not_found",
    413: "request_too_large",
    500: "server_error",
    503: "service_unavailable",
}


class ConfigError(StructgenError, ValueError):
    """A launch setting is unknown, out of range or at odds with another."""


class EngineError(StructgenError):
    """A request failed. Raised as it is when the request was not to blame.

    `param` is the field at fault and `details` holds further keys of the error body, such as a JSON pointer.
    """

    status = 500

    def __init__(
        self, cause: str, param: str | None = None, status: int | None = None, details: dict[str, Any] | None = None
    ) -> None:
        super().__init__(cause, param, status, details)  # Pickling rebuilds the error from these arguments.
        self.cause = cause
        self.param = param
        self.status = status or self.status
        self.details = details or {}

    def __str__(self) -> str:
        text = f"{self.param}: {self.cause}" if self.param else self.cause
        return text.encode("utf-8", "backslashreplace").decode()  # It may quote a lone surrogate.

    def to_dict(self) -> dict[str, Any]:
        """The body of the error reply."""
        kind = _TYPES.get(self.status, "invalid_request_error")
        name = _CODE_NAMES.get(self.status, "invalid_value" if self.param else "invalid_request")
        codes = {"code": self.status, "code_name": self.details.get("code", name)}
        return {"error": {"message": str(self), "type": kind, "param": self.param, **codes, **self.details}}


class RequestError(EngineError, ValueError):
    """The request is at fault, so sending it again cannot help."""

    status = 400


class UnavailableError(EngineError):
    """The engine is starting, overloaded, stopping or dead. The same request may succeed later."""

    status = 503
