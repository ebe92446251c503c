"""Answers a flag of llama.cpp, vLLM or Ollama with ours."""

from typing import Any

from typer.core import TyperCommand

from draftwire.errors import DraftwireError

OTHER_SERVERS_NAMES = {
    "host": "http_listen",
    "port": "http_listen",
    "api_key": "token_file",
    "api_keys": "token_file",
    "api_key_file": "token_file",
    "ssl_certfile": "tls_cert",
    "ssl_cert_file": "tls_cert",
    "ssl_keyfile": "tls_key",
    "ssl_key_file": "tls_key",
    "ssl_ca_certs": "tls_client_ca",
    "allowed_origins": "cors_origin",
    "origins": "cors_origin",
    "ctx_size": "max_context",
    "num_ctx": "max_context",
    "context_length": "max_context",
    "max_model_len": "max_context",
    "alias": "served_model_name",
    "parallel": "max_rows",
    "num_parallel": "max_rows",
    "max_num_seqs": "max_rows",
    "cache_type_k": "kv_dtype",
    "cache_type_v": "kv_dtype",
    "kv_cache_dtype": "kv_dtype",
    "cache_ram": "prefix_budget",
    "gpu_memory_utilization": "kv_budget",
    "slot_save_path": "checkpoint_dir",
    "n_gpu_layers": "device",
    "gpu_layers": "device",
    "model_draft": "draft_model",
    "speculative_model": "draft_model",
    "speculative_config": "plan",
    "draft_max": "max_draft_tokens",
    "num_speculative_tokens": "max_draft_tokens",
    "lora": "adapter",
    "lora_modules": "adapter",
    "chat_template_file": "chat_template",
    "hf_repo": "model",
    "temp": "temperature",
    "n_predict": "max_tokens",
    "system_prompt": "system",
    "rope_scale": "yarn_factor",
    "verbose": "log_level",
}
_SHORT_FLAGS = {
    "-c": "ctx_size",
    "-ngl": "n_gpu_layers",
    "-md": "model_draft",
    "-hf": "hf_repo",
    "-np": "parallel",
    "-ctk": "cache_type_k",
    "-ctv": "cache_type_v",
    "-n": "n_predict",
    "-t": "threads",
    "-sys": "system_prompt",
}
_ADVICE = {
    "token_file": " FILE, with the key in the file, since any user can read a command's arguments",
    "device": " cuda, which puts the whole model on the GPU",
    "adapter": " NAME=FOLDER",
}


class CommandWithHints(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = {flag for parameter in self.params for flag in parameter.opts}
        takes_value = {flag for each in self.params if not getattr(each, "is_flag", True) for flag in each.opts}
        for before, argument in zip(["", *args], args, strict=False):
            if argument == "--" or ctx.resilient_parsing:
                break
            flag = argument.partition("=")[0]  # its value may be a secret
            if flag not in own and before not in takes_value:
                _refuse_if_known(flag, own, str(self.name))
        return super().parse_args(ctx, args)


def _refuse_if_known(flag: str, own: set[str], command: str) -> None:
    name = flag[2:].replace("-", "_") if flag.startswith("--") else _SHORT_FLAGS.get(flag, "")
    if name not in OTHER_SERVERS_NAMES and flag not in _SHORT_FLAGS:
        return
    ours = OTHER_SERVERS_NAMES.get(name, name)
    if ours == "http_listen" and "--address" in own:
        ours = "address"
    our_flag = f"--{ours.replace('_', '-')}"
    others = "`draftwire chat` and `generate`" if ours in ("max_tokens", "system") else "`draftwire serve`"
    advice = f"use {our_flag}{_ADVICE.get(ours, '')}" if our_flag in own else f"{our_flag} of {others} does that"
    raise DraftwireError(f"`draftwire {command}` has no {flag}; {advice}")
