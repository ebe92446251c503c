"""Speculative decoding in a client, over the Verify stream, with prompt lookup as the drafter.

draftwire verifier --model HuggingFaceTB/SmolLM2-360M-Instruct
python examples/own_loop.py 127.0.0.1:50051 "Repeat three times: the quick brown fox jumps over the lazy dog."
"""

import sys

from transformers import PreTrainedTokenizerFast

from draftwire import Client
from draftwire.verify import Commit, Open, Step


def look_up(tokens: list[int], depth: int) -> list[int]:
    """What followed the last token the last time that it came."""
    earlier = [at for at, token in enumerate(tokens[:-1]) if token == tokens[-1]]
    return tokens[earlier[-1] + 1 :][:depth] if earlier else []


def generate(client: Client, prompt: list[int], max_tokens: int) -> tuple[list[int], int]:
    """The greedy answer, and how many passes of the target it took."""
    ends, tokens, passes = client.info().eos_token_ids, list(prompt), 0
    with client.verify() as stream:
        stream.send(Open(1, prompt[:-1]))
        while room := len(prompt) + max_tokens - len(tokens):
            draft = look_up(tokens, min(4, room - 1))
            stream.send(Step(1, [tokens[-1], *draft]))
            for _ in range(2):  # the open or the last commit, then the step
                reply = stream.receive()
                if reply.error:
                    raise reply.error
            passes += 1
            before = len(tokens)
            for pick, guess in zip(reply.token_ids, [*draft, None], strict=True):
                tokens.append(pick)
                if pick in ends:
                    return tokens[len(prompt) :], passes
                if pick != guess:
                    break
            stream.send(Commit(1, len(tokens) - before))  # the step's first token and the accepted guesses
    return tokens[len(prompt) :], passes


def main(address: str, question: str) -> None:
    with Client(address) as client:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(client.info().target.model)
        chat = [{"role": "user", "content": question}]
        text = str(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
        answer, passes = generate(client, tokenizer.encode(text, add_special_tokens=False), max_tokens=64)
    print(tokenizer.decode(answer, skip_special_tokens=True))
    print(f"{len(answer)} tokens in {passes} passes", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
