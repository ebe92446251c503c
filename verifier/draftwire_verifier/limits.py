"""The stated limits of a request. They lie above real use, and are checked before any costly work."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    max_prompt_bytes: int = 2 << 20
    max_messages: int = 4096
    max_salt_bytes: int = 1024
    max_stop_strings: int = 64
    max_stop_bytes: int = 1024
    max_stop_token_ids: int = 1024
    max_logprobs: int = 20
    max_grammar_bytes: int = 256 << 10
    max_schema_depth: int = 64
    max_tools: int = 512
    max_tool_bytes: int = 1 << 20
    max_tool_calls: int = 128
    max_prediction_bytes: int = 1 << 20
    max_choices: int = 128
    max_whole_logprobs: int = 1 << 19
    max_http_body_bytes: int = 8 << 20
    max_http_body_values: int = 1 << 20
    max_http_body_depth: int = 200
    max_upload_seconds: int = 60
    max_memory_wait_seconds: int = 120  # for other models to become idle, so that this one can load
    max_grpc_message_bytes: int = 16 << 20
    max_held_bytes: int = 256 << 20  # of all requests together, outside the KV cache
    max_prepare_seconds: int = 30  # of CPU, in a worker, like the next three
    max_prepare_bytes: int = 512 << 20
    max_compile_seconds: int = 3
    max_compile_bytes: int = 192 << 20
    max_unread_bytes: int = 16 << 20
    max_unread_seconds: int = 600
    max_tokenize_tokens: int = 1 << 18
    max_rows: int = 64
    max_waiting_requests: int = 1024
    max_rows_per_stream: int = 256
    max_verify_message_bytes: int = 4 << 20
    max_step_tokens: int = 1024
    max_logits_bytes: int = 256 << 20
    idle_row_seconds: int = 300
    max_verify_rows: int = 4096  # of all Verify streams together, like the next
    max_verify_tokens: int = 4 << 20
