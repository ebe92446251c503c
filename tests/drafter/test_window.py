"""A draft model reads only the start and the end of a long row."""

import pytest

from draftwire import DrafterClient, DraftwireError
from draftwire.draft import Advance, Open
from draftwire.sources.files import ModelFiles
from support.models import write_model

LONG = [5 + i * i % 290 for i in range(3000)]


def visit(drafter, model, tokens, opened=None):
    """Open a row with some of the tokens, commit the rest, and draft. Return the cached tokens and the draft."""
    opened = opened or len(tokens)
    with DrafterClient(drafter.address) as client, client.draft(ModelFiles.open(model).as_target()) as stream:
        stream.send(Open(1, tokens[:opened]))
        ready = stream.receive(30)
        stream.send(Advance(1, opened, tokens[opened:], 6))
        path = stream.receive(30)
    assert path.position == len(tokens)
    drafter.wait_for_no_rows()
    return ready.cached_tokens, (path.token_ids, path.confidences)


@pytest.mark.parametrize("opened", [10, 2000, 2990, 3000])
def test_a_row_past_the_models_context_drafts_as_its_window_alone_would(servers, tiny, opened):
    drafter = servers.drafter(tiny, window=100)
    expected = visit(servers.drafter(tiny, window=0), tiny, LONG[:64] + LONG[2864:])[1]
    assert visit(drafter, tiny, LONG, opened)[1] == expected
    assert drafter.metric("drafter_prefill_tokens_total") <= 2 * 364


def test_the_next_turn_finds_the_windows_checkpoint_after_a_restart(servers, tiny, tmp_path):
    first = servers.drafter(tiny, window=100, checkpoint_dir=tmp_path / "state")
    visit(first, tiny, LONG[:2970])
    first.stop()
    cached, draft = visit(servers.drafter(tiny, window=100, checkpoint_dir=tmp_path / "state"), tiny, LONG)
    assert (cached, draft) == (2970, visit(servers.drafter(tiny, window=100), tiny, LONG)[1])


def test_an_answer_is_unchanged_and_keeps_its_noise_while_the_window_moves(servers, tmp_path):
    """At this temperature the noise decides the picks, so drafts are accepted only if their positions are right."""
    target = write_model(tmp_path / "target", max_position_embeddings=4096)
    drafter = servers.drafter(write_model(tmp_path / "draft"), window=40)
    client = servers.verifier(target, drafter, lookahead=True).client
    options = {"max_tokens": 130, "ignore_eos": True, "temperature": 100.0, "seed": 1}
    answer = client.generate(LONG[:1000], **options)
    assert answer.token_ids == client.generate(LONG[:1000], max_draft_tokens=0, **options).token_ids
    assert answer.speculation.accepted > 85 and client.info().drafters[0].max_read_tokens == 184


@pytest.mark.parametrize(
    ("model", "window", "message"), [(None, 300, "at most 127"), ("ngram", 9, "for a draft model")]
)
def test_a_window_that_cannot_be_kept_is_refused(servers, tiny, model, window, message):
    with pytest.raises(DraftwireError, match=message):
        servers.drafter(model or tiny, window=window)
