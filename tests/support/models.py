"""Tiny random checkpoints, written by transformers as it would write real ones."""

import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from draftwire.runtime.backends.cpu.ops import NativeOps
from draftwire.runtime.models.loading import load_model
from draftwire.sources.files import ModelFiles

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"

EOS = 2
MERGES = [(a, b) for a in "etaoinsr" for b in "etaoins"]
VOCAB = 3 + 256 + len(MERGES)  # 315: a multiple of nothing that the kernels like
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "pad_token_id": None,
}

transformers.logging.disable_progress_bar()


def write_tokenizer(folder, swap=False, template=TEMPLATE):
    special = ["<|pad|>", "<|start|>", "<|end|>"]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in MERGES)]
    if swap:
        tokens[40], tokens[41] = tokens[41], tokens[40]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")
    wrapped.chat_template = template
    wrapped.save_pretrained(folder)


def write_spm_tokenizer(folder, template=TEMPLATE):
    """Like Llama 2's: a space is "▁", one goes before the text, and what has no piece is spelled in byte tokens."""
    special = ["<|pad|>", "<|start|>", "<|end|>"]
    merges = [*(("▁", letter) for letter in "etaoinsAB"), *((a, b) for a in "eta" for b in "ns"), ("▁t", "o")]
    letters = '▁abcdefghijklmnopqrstuvwxyzABP01234{}",:'
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *(a + b for a, b in merges), *letters]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", 1)])
    tokenizer.add_special_tokens(special)
    named = {"bos_token": "<|start|>", "eos_token": "<|end|>"}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named)
    wrapped.chat_template = template
    wrapped.save_pretrained(folder)


def write_spm_model(folder, **options):
    write_model(folder, **options)
    write_spm_tokenizer(folder)
    return str(folder)


def write_model(folder, family="llama", *, seed=0, dtype=torch.bfloat16, shard="1GB", **changes):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SIZES | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # norms start as ones and biases as zeros, which would hide mistakes
                parameter += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    write_tokenizer(folder)
    return str(folder)


def edited_copy(source, folder, edit):
    """A copy of a checkpoint whose dict of tensors has been through `edit`."""
    shutil.copytree(source, folder)
    tensors = load_file(f"{source}/model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def blur(tensors):
    """Makes a model that agrees with the original about two times in three."""
    torch.manual_seed(1)
    for tensor in tensors.values():
        tensor += 0.005 * torch.randn_like(tensor)


def decoder_of(model, ops=None, **options):
    return load_model(ModelFiles.open(model), ops or NativeOps(1), **options)


def reference_logits(model, tokens):
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return reference(torch.tensor([tokens])).logits[0]
