"""The APIs that the HTTP port serves."""

from draftwire_verifier.api.dialects import anthropic, openai, responses
from draftwire_verifier.api.dialects.dialect import Dialect

DIALECTS: list[type[Dialect]] = [openai.Chat, openai.Completions, responses.Responses, anthropic.Messages]
