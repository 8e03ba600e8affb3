"""The settings of the HTTP server, beside those of its engine."""

from typing import Literal

from pydantic import Field
from pydantic.dataclasses import dataclass

from structgen.engine.config import STRICT

MAX_JSON_DEPTH = 800  # Python's own parser recurses.

ToolCallParser = Literal[
    "auto", "hermes", "qwen", "qwen25", "qwen3_coder", "qwen3_xml", "llama3", "llama3_json", "mistral", "glm45",
    "glm47", "gemma4", "gpt-oss", "lfm2", "phi4_mini", "deepseekv3", "deepseekv31", "deepseekv41",
]  # fmt: skip


@dataclass(frozen=True, config=STRICT)
class ServerConfig:
    """Each field is a launch flag."""

    host: str = Field(default="127.0.0.1", min_length=1, description="address to listen on")
    port: int = Field(default=30000, ge=0, le=65535, description="port to listen on; 0 picks a free one")
    api_key: str | None = Field(
        default=None, min_length=1, repr=False, description="require this bearer token (default: $STRUCTGEN_API_KEY)"
    )
    log_level: Literal["debug", "info", "warning", "error", "critical"] = Field(
        default="info", description="info has one line for each request"
    )
    metrics_prefix: str = Field(
        default="structgen", pattern=r"^[a-zA-Z_][a-zA-Z0-9_]*$", description="what metric names begin with"
    )

    max_body_bytes: int = Field(default=64 << 20, ge=1, description="largest request body")
    max_json_depth: int = Field(default=256, ge=4, le=MAX_JSON_DEPTH, description="deepest nesting in a request body")
    max_json_values: int = Field(
        default=400_000, ge=1, description="most strings, keys, lists and objects in a request body"
    )
    max_json_numbers: int = Field(default=4_000_000, ge=1, description="most numbers, such as token ids, in a body")
    max_body_memory: int = Field(default=1 << 30, ge=1, description="bytes that all the bodies in flight may take")
    max_connections: int = Field(default=20_000, ge=1, description="most open connections")
    max_extract_chunks: int = Field(default=256, ge=1, description="most chunks that /extract cuts one text into")
    max_extract_examples: int = Field(default=2000, ge=0, description="most examples in one request to /extract")
    max_extract_seconds: float = Field(default=30.0, gt=0, description="CPU seconds for one step of an extraction")
    max_extract_workers: int = Field(default=4, ge=1, description="costly extractions at once, each in its own process")
    max_pending_files: int = Field(default=8, ge=0, description="files that /convert holds at once; 0 turns it off")
    client_timeout: float = Field(
        default=60.0, gt=0, description="seconds that a client may stall while it sends a body or reads a stream"
    )
    drain_timeout: float = Field(default=60.0, ge=0, description="seconds that requests get to finish after SIGTERM")

    dp_size: int = Field(default=1, ge=1, description="engine replicas behind the one port, on Ray")
    ray_address: str | None = Field(default=None, description="the Ray cluster for the replicas, if not a local one")

    tool_call_parser: ToolCallParser = Field(
        default="auto", description="the model's syntax for tool calls; auto reads it from the chat template"
    )
    strict_openai_types: bool = Field(
        default=False, description="under /v1, make `error.code` a string and end an aborted choice with `length`"
    )
    sampling_defaults: Literal["model", "openai"] = Field(
        default="model", description="whether chat requests take defaults from the model's generation_config.json"
    )
