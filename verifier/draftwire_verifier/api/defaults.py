"""Fills in what a request leaves out, from the operator's flags, the publisher's files and an Ollama Modelfile."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from draftwire.errors import DraftwireError, require
from draftwire.request import GENERATION_CONFIG_FIELDS, Request

if TYPE_CHECKING:
    from draftwire.sources.files import ModelFiles
    from draftwire_verifier.api.settings import ChatSettings

log = logging.getLogger(__name__)

_MODELFILE_FIELDS = ("stop", "seed", "max_tokens", "presence_penalty", "frequency_penalty")
# Settings of generation_config.json that would change an answer, with the value at which each does nothing.
_UNSUPPORTED = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "no_repeat_ngram_size": 0, "num_beams": 1}
_UNSUPPORTED |= dict.fromkeys(("bad_words_ids", "sequence_bias", "begin_suppress_tokens", "stop_strings"), 0)


def _checked(values: Mapping[str, Any], fields: tuple[str, ...], source: str) -> dict[str, Any]:
    try:
        request = Request.read({name: values[name] for name in fields if name in values})
    except DraftwireError as error:
        problem = f"the model's {source} cannot be used: {error.message}"
        raise DraftwireError(f"{problem}; give --no-generation-config to serve without it") from None
    return request.model_dump(include=set(fields), exclude_unset=True)


def _published_sampling(config: Mapping[str, Any]) -> dict[str, Any]:
    if ignored := [name for name, neutral in _UNSUPPORTED.items() if config.get(name) and config[name] != neutral]:
        log.warning("the model's generation config sets %s, which Draftwire does not apply", ", ".join(ignored))
    greedy = {"temperature": 0} if config.get("do_sample") is False else {}
    return _checked({**config, **greedy}, GENERATION_CONFIG_FIELDS, "generation config")


class RequestDefaults:
    def __init__(self, files: "ModelFiles", chat: "ChatSettings") -> None:
        self.template_kwargs = chat.template_kwargs
        config, modelfile = files.generation_config, files.modelfile
        is_wanted = chat.generation_config is not False
        published = _published_sampling(config) if is_wanted else {}
        parameters = modelfile.parameters() if modelfile and is_wanted else {}
        if ignored := sorted(parameters.keys() - {*GENERATION_CONFIG_FIELDS, *_MODELFILE_FIELDS}):
            log.warning("the Ollama model sets %s, which Draftwire does not apply", ", ".join(ignored)[:200])
        own = _checked(parameters, GENERATION_CONFIG_FIELDS, "Modelfile") | dict(chat.sampling)
        self.http_sampling = {"temperature": 1.0, **published, **own}
        self._grpc_sampling = (published if chat.generation_config else {}) | own
        self._others = _checked(parameters, _MODELFILE_FIELDS, "Modelfile")
        self._messages = Request.read({"messages": modelfile.messages() if modelfile else []}).messages or []
        suppressed = config.get("suppress_tokens") or []
        is_valid = isinstance(suppressed, list) and all(type(token) is int for token in suppressed)
        require(is_valid, "the model's suppress_tokens is not a list of token ids")
        self.suppressed_tokens = sorted({token for token in suppressed if 0 <= token < files.vocab_size})

    def for_http(self, request: Request) -> Request:
        others = {name: value for name, value in self._others.items() if name not in request.model_fields_set}
        return request.with_defaults(self.http_sampling).model_copy(update=others)

    def for_grpc(self, request: Request) -> Request:
        """Fill in a request of the protocol, in which a zero or an empty list cannot be told from no value."""
        unset = [name for name in self._others if getattr(request, name) == Request.model_fields[name].default]
        return request.with_defaults(self._grpc_sampling).model_copy(
            update={name: self._others[name] for name in unset}
        )

    def with_messages(self, request: Request) -> Request:
        """Start a chat with the Modelfile's messages. A system message of the chat's own replaces the Modelfile's."""
        chat = request.messages or ([{"role": "user", "content": request.prompt}] if request.prompt else [])
        if not chat or not self._messages or (request.messages and request.prompt is not None):
            return request
        has_system = chat[0]["role"] in ("system", "developer")
        ours = [each for each in self._messages if not (has_system and each["role"] == "system")]
        return request.model_copy(update={"prompt": None, "messages": [*chat[:has_system], *ours, *chat[has_system:]]})
