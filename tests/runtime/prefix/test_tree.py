"""The radix tree and the memory tier, against simple models."""

import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from draftwire.inputs.tokens import common_prefix
from draftwire.runtime.cache.kv_layout import KVLayout
from draftwire.runtime.cache.native import NativeCache, PageGroup, StateLayout
from draftwire.runtime.prefix.checkpoint import CacheCheckpoint
from draftwire.runtime.prefix.memory_tier import _ENTRY_BYTES, MemoryTier
from draftwire.runtime.prefix.radix import RadixTree

KEYS = st.sampled_from("ab")
PROMPTS = st.lists(st.integers(0, 1), min_size=1, max_size=6).map(tuple)


@settings(max_examples=300)
@given(
    steps=st.lists(
        st.tuples(st.sampled_from(["add", "add", "touch", "truncate"]), KEYS, PROMPTS, st.integers(0, 6)), max_size=25
    )
)
def test_the_tree_agrees_with_a_table_of_every_prefix(steps):
    released, table, entries, prompts = [], {}, [], []  # `table` has the entry that serves each (key, prefix)
    tree = RadixTree(released.append)

    def claim(entry, key, tokens):
        table.update({(key, tokens[:length]): entry for length in range(entry.min_length, len(tokens) + 1)})

    for action, key, tokens, number in steps:
        prompts.append(tokens)
        live = [entry for entry in entries if entry in table.values()]
        if action == "add" or not live:
            entries.append(tree.add(key, tokens, 1 + number % len(tokens), len(entries)))
            claim(entries[-1], key, tokens)
        elif action == "touch":
            entry = live[number % len(live)]
            if entry.min_length == 1:  # any other may leave a node that starts before its range
                tree.touch(entry)
                claim(entry, *max((place for place in table if table[place] is entry), key=lambda each: len(each[1])))
        else:
            entry = live[number % len(live)]
            tree.truncate(entry, len(tokens) - 1)
            table = {place: each for place, each in table.items() if each is not entry or len(place[1]) < len(tokens)}
        for asked in "ab":
            for prompt in prompts:
                served = [(n, table[asked, prompt[:n]]) for n in range(len(prompt) + 1) if (asked, prompt[:n]) in table]
                assert tree.longest(asked, prompt) == (served[-1] if served else (0, None))
        assert sorted(released) == [entry.value for entry in entries if entry not in table.values()]
        assert tree.num_tokens == len({(key, tokens[:n]) for key, tokens in table for n in range(1, len(tokens) + 1)})


ALIVE = weakref.WeakSet()  # pages


class CountedLayout(KVLayout):
    def new_page(self):
        ALIVE.add(page := super().new_page())
        return page


PAGES = CountedLayout(1, 1, 64, torch.float32, torch.device("cpu"))
LAYOUT = StateLayout([PageGroup(PAGES, 0, [0])], None)


def state_of(key, tokens):
    """Each position's state depends on the key and on all tokens up to there."""
    values = torch.tensor([float(hash((key, tokens[: at + 1])) % 9973) for at in range(len(tokens))])
    return values[None, None, :, None].expand(1, 1, -1, 64)


def run(tier, key, tokens, reuse=True):
    """Restore a prompt's prefix, check its state, compute the rest and store it. Return the restored length."""
    found, state = tier.get(key, tokens) if reuse else None, state_of(key, tokens)
    cache = found.restore() if found else NativeCache(LAYOUT)
    length = cache.length
    assert torch.equal(cache.page_tensors(0, length)["0.keys"], state[:, :, :length])
    cache.load_pages({"0.keys": state, "0.values": state}, length, len(tokens) - length)
    tier.put(key, CacheCheckpoint.capture(tokens, cache))
    return length


CHATS = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 70)), min_size=1, max_size=4).map(
    lambda runs: tuple(token for token, count in runs for _ in range(count))
)


@settings(max_examples=60)
@given(requests=st.lists(st.tuples(KEYS, CHATS, st.booleans()), max_size=12), pages=st.sampled_from([0, 3, 8, 1000]))
def test_the_memory_tier_counts_the_pages_that_are_alive_keeps_its_budget_and_never_shares_a_salt(requests, pages):
    tier = MemoryTier(pages * PAGES.page_bytes)
    before = len(ALIVE)
    for at, (key, tokens, reuse) in enumerate(requests):
        best = max((common_prefix(tokens, other) for salt, other, _ in requests[:at] if salt == key), default=0)
        length = run(tier, key, tokens, reuse)
        assert length == best * reuse if pages == 1000 else length <= best
        overheads = sum(_ENTRY_BYTES + 8 * len(entry.value.tokens) for entry in tier._tree._entries)
        assert tier.nbytes == (len(ALIVE) - before) * PAGES.page_bytes + overheads <= tier.max_bytes
    tier.shrink(0)
    assert (tier.nbytes, len(ALIVE), tier._tree.num_tokens) == (0, before, 0)


@pytest.mark.parametrize("reuse", [True, False])
def test_eight_chats_pay_for_their_system_prompt_once_even_if_each_computed_it(reuse):
    tier = MemoryTier(1 << 30)
    for chat in range(8):
        run(tier, "", (9,) * 960 + (chat,) * 32, reuse)
    assert tier.nbytes // PAGES.page_bytes == 30 + 8 + 4  # the last is for the tokens and the entries


def test_eviction_takes_the_end_of_the_least_recent_chat_and_the_system_prompt_last():
    tier, chats = MemoryTier(1 << 30), [(9,) * 128 + (chat,) * 128 for chat in range(3)]
    for chat in (*chats, chats[0]):
        run(tier, "", chat)
    lengths = []
    for _ in range(5):
        tier.shrink(tier.nbytes - 3 * PAGES.page_bytes + 1000)
        lengths.append([tier.longest("", chat) for chat in chats])
    assert lengths == [[256, 160, 256], [256, 128, 192], [224, 128, 128], [128] * 3, [32] * 3]


def test_a_chat_over_the_whole_budget_keeps_its_start_and_leaves_the_others_theirs():
    tier, small, large = MemoryTier(21 * PAGES.page_bytes), [(chat,) * 128 for chat in range(2)], (9,) * 2000
    for chat in (*small, large, large):
        run(tier, "", chat)
    assert [tier.longest("", chat) for chat in (*small, large)] == [128, 128, 12 * 32]


def test_pages_that_a_running_row_holds_are_not_evicted_for_it():
    tier, chat = MemoryTier(1 << 30), (9,) * 320
    run(tier, "", chat)
    tier.shrink(PAGES.page_bytes, tier.get("", chat).restore().buffers())
    assert tier.longest("", chat) == 320
