"""Draft models whose tokenizer is not the target's: near ones, and any other through text."""

import json
import random
import shutil
from dataclasses import replace

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from draftwire import Code, DrafterClient, DraftwireError
from draftwire.channels import Endpoint
from draftwire.draft import Advance, Open, Ready
from draftwire.link.handshake import handshake
from draftwire.sources.files import ModelFiles
from draftwire.sources.tokenizer import tokenizer_fingerprint
from draftwire.v1 import drafter_pb2 as pb
from draftwire.v1.drafter_pb2_grpc import DrafterServiceStub, TokenizerServiceStub
from draftwire_drafter.providers.pairing import MAX_TOKENIZERS, Pairing
from draftwire_drafter.providers.spec import ProviderSpec
from draftwire_drafter.providers.translation import UNMATCHED, Translator
from support.models import VOCAB, edited_copy, write_model, write_spm_model

TEXT = "<|start|>to eat  an onion\n\nAt 日本語 🎉 rates<|end|>"
texts = st.lists(st.sampled_from([*"eatons \nAé日🎉", "<|end|>"]), min_size=1, max_size=30).map("".join)


def retokenized(source, folder, ids=None, renamed=()):
    """The same model under other ids, or with other names for some of its added tokens."""

    def move(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight") if ids else ():
            tensors[name][ids] = tensors[name].clone()

    edited_copy(source, folder, move)
    text = (folder / "tokenizer.json").read_text()
    for old, new in renamed:
        text = text.replace(old, new)
    stored = json.loads(text)
    if ids:
        stored["model"]["vocab"] = {token: ids[index] for token, index in stored["model"]["vocab"].items()}
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    return str(folder)


@pytest.fixture(scope="module")
def shuffled(tiny, tmp_path_factory):
    ids = [0, 1, 2, *random.Random(0).sample(range(3, VOCAB), VOCAB - 3)]
    return retokenized(tiny, tmp_path_factory.mktemp("shuffled") / "model", ids)


@pytest.fixture(scope="module")
def near(tiny, tmp_path_factory):
    return retokenized(tiny, tmp_path_factory.mktemp("near") / "model", renamed=[("<|pad|>", "<|think|>")])


@pytest.fixture(scope="module")
def spm(tmp_path_factory):
    return write_spm_model(tmp_path_factory.mktemp("spm"))


@pytest.fixture(scope="module", params=["for spm", "by spm"])
def translation(request, tiny, spm):
    own, target = (ModelFiles.open(each).tokenizer for each in (tiny, spm)[:: 1 if request.param == "for spm" else -1])
    return Translator(own, target), target


def draft_once(drafter, target, tokens, depth=4, **more):
    with DrafterClient(drafter.address) as client, client.draft(target) as stream:
        stream.send(Open(1, tokens), Advance(1, len(tokens), (), depth, **more))
        return stream.receive(30).cached_tokens, list(stream.receive(30).token_ids)


def test_each_pair_is_one_of_three_cases_and_a_head_pairs_with_its_own_alone(tiny, headed, near, shuffled, spm):
    target = ModelFiles.open(tiny)
    found = [ProviderSpec.find(name).pairing(target) for name in (tiny, "ngram", near, shuffled, spm)]
    assert found == [Pairing.SAME, Pairing.SAME, Pairing.NEAR, Pairing.TEXT, Pairing.TEXT]
    with pytest.raises(DraftwireError, match="different ids"):
        ProviderSpec.find(f"mtp+{headed}").pairing(ModelFiles.open(near))


@given(text=texts, seed=st.integers(0, 99))
def test_a_row_keeps_the_targets_text_however_it_comes_and_can_be_rewound(translation, text, seed):
    (translator, target), rng = translation, random.Random(seed)
    tokens, own, at = target.encode(text, add_special_tokens=False).ids, list(translator.start), 0

    def spelled(row):
        assert all(token >= UNMATCHED or token in translator.ids for token in row)
        return translator._text(row[len(translator.start) :])

    while new := tokens[at : at + rng.randint(1, 4)]:
        kept, tail = translator.append_target_tokens(own, new)
        assert kept >= len(own) - 11
        own, at = own[:kept] + tail, at + len(new)
        assert spelled(own) == translator._text(tokens[:at])
    cut = rng.randint(0, len(tokens))
    assert spelled(translator.rewind(own, tokens[cut:])) == translator._text(tokens[:cut])


@given(text=texts)
def test_a_translated_draft_has_the_guessed_text_and_its_final_tokens_never_change(translation, text):
    translator, _ = translation
    guessed = translator._encode_own(text.encode())
    draft, _ = translator.draft(guessed, [0.5] * len(guessed))
    assert translator._text(draft.tokens) == text.encode() and max(draft.tokens) < VOCAB
    assert len(draft.confidences) == len(draft.tokens)


def test_a_last_token_that_could_merge_with_the_next_is_not_drafted(tiny, spm):
    own, target = (ModelFiles.open(each).tokenizer for each in (tiny, spm))
    translator = Translator(own, target)
    for text, pieces, settled in ((b"x ", ["x", "▁"], 1), (b"x t", ["x", "▁t"], 1), (b"x to", ["x", "▁to"], 2)):
        draft, count = translator.draft(guessed := translator._encode_own(text), [0.5] * len(guessed))
        assert ([target.id_to_token(token) for token in draft.tokens], count) == (pieces, settled)
        assert list(draft.confidences) == [0.5, 0.5 ** (len(guessed) - 1)]


@pytest.mark.parametrize("lookahead", [False, True])
def test_the_target_under_other_ids_is_always_right(servers, plain, tiny, shuffled, lookahead):
    verifier = servers.verifier(tiny, servers.drafter(shuffled, quantization="none"), lookahead=lookahead)
    for temperature in (0, 0.8):
        options = {"max_tokens": 41, "ignore_eos": True, "temperature": temperature, "seed": 7}
        answer = verifier.client.generate(TEXT, **options)
        assert answer.token_ids == plain.client.generate(TEXT, **options).token_ids
        assert answer.speculation.accepted == answer.speculation.drafted >= 30


def test_one_drafter_serves_three_tokenizers_in_one_pass_with_plain_answers(servers, tiny, near, spm):
    drafter = servers.drafter(tiny)
    clients = [servers.verifier(model, drafter).client for model in (spm, near, tiny)]
    options = {"max_tokens": 80, "ignore_eos": True, "temperature": 4.0, "seed": 1}  # so hot that the noise decides
    streams = [client.stream(TEXT, **options) for client in clients]
    firsts = [next(stream) for stream in streams]
    for client, first, stream in zip(clients, firsts, streams, strict=True):
        pieces = [first, *stream]
        expected = client.generate(TEXT, max_draft_tokens=0, **options).token_ids
        assert [token for piece in pieces for token in piece.token_ids] == expected
        assert sum(piece.accepted_tokens for piece in pieces) > 5
    assert drafter.metric("drafter_row_errors_total") == 0


def test_an_id_that_a_near_model_lacks_is_read_as_a_newline(servers, plain, tiny, near):
    files = ModelFiles.open(tiny)
    drafter = servers.drafter(ProviderSpec.find(near, files).build(threads=1, quantization="none"))
    expected = plain.client.generate([5, files.vocabulary["Ċ"], 6, 1], max_tokens=4, ignore_eos=True).token_ids
    assert draft_once(drafter, files.as_target(), [5, 0, 6, 1])[1] == expected


def test_a_verifier_that_sends_no_tokenizer_is_served_if_the_drafter_was_told_its_target(servers, tiny, shuffled):
    target = ModelFiles.open(tiny).as_target()
    with DrafterClient(servers.drafter(shuffled).address) as client, pytest.raises(DraftwireError, match="--target"):
        client.describe(target)
    with DrafterClient(servers.drafter(ProviderSpec.find(shuffled, tiny).build(threads=1)).address) as client:
        assert client.describe(target).tokenizer_fingerprint == target.tokenizer_fingerprint


def test_checkpoints_through_text_are_cropped_survive_a_restart_and_stay_with_their_tokenizer(
    servers, tiny, spm, tmp_path
):
    def start():
        return servers.drafter(ProviderSpec.find(tiny, spm).build(threads=1), checkpoint_dir=tmp_path / "state")

    files = ModelFiles.open(spm)
    target, tokens = files.as_target(), files.tokenizer.encode(TEXT * 3).ids
    first, other = start(), [*tokens[:50], 9]
    (_, cold), cropped = draft_once(first, target, tokens), draft_once(first, target, other)
    assert cold and draft_once(first, ModelFiles.open(tiny).as_target(), tokens)[0] == 0
    first.stop()
    assert draft_once(start(), target, tokens) == (len(tokens), cold)
    shutil.rmtree(tmp_path / "state")
    assert cropped == (50, draft_once(start(), target, other)[1])


def test_forced_tokens_come_first_through_text(servers, tiny, spm):
    files = ModelFiles.open(spm)
    drafter = servers.drafter(ProviderSpec.find(tiny, files).build(threads=1))
    forced = [files.vocabulary[piece] for piece in ("{", '"', "▁to", '"')]
    assert draft_once(drafter, files.as_target(), [1, 270], 6, forced_token_ids=forced)[1][:4] == forced


def test_a_row_that_outgrows_the_model_as_text_gets_no_drafts_and_harms_no_other(servers, tiny, near, tmp_path):
    model = write_spm_model(tmp_path / "gpt2", family="gpt2", max_position_embeddings=64)  # its positions are a table
    files = ModelFiles.open(near)
    drafter = servers.drafter(ProviderSpec.find(model, files).build(threads=1))
    assert draft_once(drafter, files.as_target(), [0] * 30)[1] == []  # <|think|>, spelled in nine tokens
    assert draft_once(drafter, files.as_target(), [50, 60])[1]


@pytest.mark.parametrize("prefix", ["", "ngram+"])
def test_a_token_beyond_the_drafters_own_table_harms_no_row(servers, tiny, tmp_path, prefix):
    drafter = servers.drafter(prefix + write_model(tmp_path / "small", vocab_size=VOCAB - 20))
    with DrafterClient(drafter.address) as client, client.draft(ModelFiles.open(tiny).as_target()) as stream:
        stream.send(Open(1, [5, 6]), Open(2, [5, VOCAB - 1]))
        assert [type(stream.receive(30)) for _ in range(2)] == [Ready, Ready]
        stream.send(Advance(2, 2, [VOCAB - 2], 3, forced_token_ids=[VOCAB - 3]), Advance(1, 2, [7], 3))
        assert [len(stream.receive(30).token_ids) for _ in range(2)] == [3, 3]


def test_bad_tokenizers_are_refused_with_the_reason(servers, tiny, spm):
    drafter, files = servers.drafter(tiny), ModelFiles.open(spm)
    endpoint, tokenizer = Endpoint(drafter.address), Tokenizer.from_str(files.tokenizer_json())
    words = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "##a": 2}, unk_token="[UNK]"))
    with endpoint.channel() as channel:
        stub = DrafterServiceStub(channel)

        def shake(claimed, send):
            target = replace(files.as_target(), tokenizer_fingerprint=tokenizer_fingerprint(claimed.get_vocab()))
            return handshake(endpoint, stub, target, 30, send)

        for claimed, send, message in (
            (tokenizer, lambda: tokenizer.to_str()[:-9], "cannot read the target's tokenizer"),
            (tokenizer, words.to_str, "another fingerprint"),
            (words, words.to_str, "cannot be read as bytes"),
            (words, pytest.fail, "cannot be read as bytes"),  # it is not asked for again
        ):
            with pytest.raises(DraftwireError, match=message):
                shake(claimed, send)
        with pytest.raises(grpc.RpcError, match="at most 64 MiB"):
            TokenizerServiceStub(channel).AddTokenizer(
                iter([pb.AddTokenizerRequest(tokenizer_fingerprint="big", data=bytes(1 << 20))] * 65)
            )
        for number in range(MAX_TOKENIZERS - 1):
            shake(tokenizer, tokenizer.to_str)
            tokenizer.add_tokens([f"<{number}>"])
        with pytest.raises(DraftwireError, match="which is the most") as refused:
            shake(tokenizer, pytest.fail)
        assert refused.value.code is Code.FAILED_PRECONDITION
        assert shake(files.tokenizer, pytest.fail).tokenizer_fingerprint == files.tokenizer_fingerprint
