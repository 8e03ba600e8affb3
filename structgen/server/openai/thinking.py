"""The OpenAI routes' names for the engine's thinking."""

from structgen.engine.thinking.markers import BY_FLAG, Thinking, markers_in
from structgen.engine.thinking.reader import ThinkingReader

__all__ = ["EXACT_GAP", "Thinking", "ThinkingReader", "expected_thinking", "thinking_style"]

EXACT_GAP = "\n\n"
expected_thinking = Thinking.left_by


def thinking_style(parser_flag: str, template: str) -> Thinking | None:
    """The style that --reasoning-parser names, or with "auto" the one whose markers the chat template has."""
    return markers_in(template) if parser_flag == "auto" else BY_FLAG[parser_flag]
