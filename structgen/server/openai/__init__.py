"""OpenAI's protocol, translated to and from the native one."""

from structgen.server.openai.routes import openai_router

__all__ = ["openai_router"]
