"""Greedy decoding in your own loop, drafted by the prediction head in the model's checkpoint.

python examples/mtp_loop.py ./model-with-head "Why is the sky blue?"
"""

import sys
from typing import Any

from transformers import PreTrainedTokenizerFast

from draftwire.mtp import MtpSpeculative

MAX_TOKENS = 64


def main(model: str, question: str) -> None:
    tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(model)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True
    ).input_ids
    with MtpSpeculative(model, n_max=3, p_min=0.3) as speculative:
        speculative.begin(prompt)
        batch = speculative.decode(prompt)
        speculative.process(batch)
        answer, passes = [int(batch.logits[0][-1].argmax())], 1
        while len(answer) < MAX_TOKENS and tokenizer.eos_token_id not in answer:
            draft = speculative.draft(n_past=len(prompt) + len(answer) - 1, id_last=answer[-1])
            batch = speculative.decode([answer[-1], *draft])
            speculative.process(batch)
            picks = batch.logits[0].argmax(dim=1).tolist()
            accepted = next((i for i, token in enumerate(draft) if token != picks[i]), len(draft))
            if draft:
                speculative.accept(accepted)
            answer += picks[: accepted + 1]
            passes += 1
    end = answer.index(tokenizer.eos_token_id) if tokenizer.eos_token_id in answer else MAX_TOKENS
    print(tokenizer.decode(answer[:end]))
    print(f"{len(answer)} tokens in {passes} passes of the target", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
