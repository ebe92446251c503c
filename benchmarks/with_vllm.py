"""A real vLLM drafted by a Draftwire drafter, which is then frozen and killed. vLLM's own counters are the evidence."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from draftwire_cli.bench.prompts import DEFAULT_PROMPTS, read_prompts
from draftwire_cli.pair import Processes, reserve_address
from harness import DIRECT, Service, over_http, start, wait_until

SPECULATION = {"method": "custom_class", "model": "draftwire.vllm.Proposer", "num_speculative_tokens": 3}
MAX_TOKENS = 48


def main(
    vllm: Annotated[Path, typer.Argument(help="The vllm command of an environment that has Draftwire too.")],
    flags: Annotated[list[str] | None, typer.Argument(help="More flags for vllm serve, after --.")] = None,
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
) -> None:
    address, prompts = reserve_address(), read_prompts(DEFAULT_PROMPTS)[:4]
    with Processes() as processes, ThreadPoolExecutor(len(prompts)) as pool:
        drafter = start(processes, "drafter", threads=1)
        host, port = address.split(":")
        command = [str(vllm), "serve", model, "--host", host, "--port", port, "--max-model-len", "1024", *(flags or [])]
        settings = {"DRAFTWIRE_VLLM_DRAFTER": drafter.address, "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": host}
        process = subprocess.Popen(
            [*command, "--speculative-config", json.dumps(SPECULATION)], env=os.environ | settings, stdout=sys.stderr
        )
        try:
            server = Service(process, address, address, f"http://{address}")
            wait_until(lambda: process.poll() is not None or DIRECT.open(f"{server.url}/health"))

            def answer_all(case: str, fault: signal.Signals | None = None) -> float:
                names = [f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("draft", "accepted")]
                before = [*map(server.metric, names)]
                asked = [pool.submit(over_http, server.url, prompt, MAX_TOKENS, ignore_eos=True) for prompt in prompts]
                if fault:
                    wait_until(lambda: server.metric(names[1]) > before[1])  # so that it comes in mid-answer
                    drafter.process.send_signal(fault)
                finished = sum(each.result().tokens == MAX_TOKENS for each in asked)
                drafted, accepted = (server.metric(name) - old for name, old in zip(names, before, strict=True))
                print(f"{case:16} {finished} of {len(asked)} finished; {accepted:.0f} of {drafted:.0f} drafts accepted")
                if finished < len(asked):
                    sys.exit("a request did not finish")
                return accepted

            if not answer_all("drafter up"):
                sys.exit("vLLM accepted no draft")
            answer_all("drafter frozen", signal.SIGSTOP)
            drafter.process.send_signal(signal.SIGCONT)
            answer_all("drafter killed", signal.SIGKILL)
            answer_all("drafter gone")
        finally:
            process.terminate()  # it has children of its own to stop
            process.wait()


if __name__ == "__main__":
    typer.run(main)
