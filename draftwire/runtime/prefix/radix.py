"""A radix tree over token ids, which finds the entries that serve a prompt's prefixes."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

Tokens = Sequence[int] | NDArray[np.int32]


@dataclass(eq=False)
class Entry(Generic[T]):
    """A value that can serve those prefixes of its tokens which have at least `min_length` tokens."""

    value: T
    min_length: int
    nodes: "set[_Node[T]]" = field(default_factory=set)  # that it serves now; they lie on one path


class Span(NamedTuple, Generic[T]):
    """The prefixes of a prompt that have more than `start` tokens and at most `end`, and the entry that serves them."""

    start: int
    end: int
    entry: Entry[T] | None


@dataclass(eq=False)
class _Node(Generic[T]):
    parent: "_Node[T] | None"
    label: Hashable  # in its parent's `children`: its first token, with the key if it starts a prompt
    tokens: NDArray[np.int32]
    end: int
    entry: Entry[T] | None = None
    children: "dict[Hashable, _Node[T]]" = field(default_factory=dict)

    @property
    def start(self) -> int:
        return self.end - len(self.tokens)


def _label(key: Hashable, tokens: NDArray[np.int32], position: int) -> Hashable:
    return int(tokens[position]) if position else (key, int(tokens[0]))


class RadixTree(Generic[T]):
    """Entries by key and token prefix. Each operation takes time by the prompt's length, not by the number of entries.

    Of the entries that can serve a node, the most recently used does. So a system prompt stays until the last chat
    that starts with it is removed. An entry that serves no node leaves the tree, and `on_release` gets its value.
    """

    def __init__(self, on_release: Callable[[T], None] = lambda value: None) -> None:
        self._root: _Node[T] = _Node(None, None, np.empty(0, np.int32), 0)
        self._entries: OrderedDict[Entry[T], None] = OrderedDict()
        self._on_release = on_release
        self.num_tokens = 0

    def __len__(self) -> int:
        return len(self._entries)

    def least_recent(self) -> Entry[T] | None:
        return next(iter(self._entries), None)

    def _walk(self, key: Hashable, tokens: NDArray[np.int32]) -> tuple[list[_Node[T]], int]:
        """Return the nodes that a prompt enters, and how many of its tokens they match."""
        path, node, length = [], self._root, 0
        while length == node.end < len(tokens) and (child := node.children.get(_label(key, tokens, length))):
            part = tokens[length : child.end]
            differences = np.flatnonzero(part != child.tokens[: len(part)])
            length += int(differences[0]) if len(differences) else len(part)
            path.append(node := child)
        return path, length

    def spans(self, key: Hashable, tokens: Tokens) -> list[Span[T]]:
        """Divide the longest prefix of a prompt that the tree has seen by the entries that serve it."""
        path, length = self._walk(key, np.asarray(tokens, np.int32))
        spans: list[Span[T]] = []
        for node in path:
            start = spans.pop().start if spans and spans[-1].entry is node.entry else node.start
            spans.append(Span(start, min(node.end, length), node.entry))
        return spans

    def longest(self, key: Hashable, tokens: Tokens) -> tuple[int, Entry[T] | None]:
        """Return the length of the longest prefix that an entry serves, and that entry."""
        served = [(span.end, span.entry) for span in self.spans(key, tokens) if span.entry]
        return served[-1] if served else (0, None)

    def add(self, key: Hashable, tokens: Tokens, min_length: int, value: T) -> Entry[T]:
        """Add an entry, which takes over all the prefixes that it can serve."""
        array, entry = np.asarray(tokens, np.int32), Entry(value, min_length)
        self._node_at(key, array[: min_length - 1])
        self._entries[entry] = None
        self._claim(entry, self._node_at(key, array))
        return entry

    def touch(self, entry: Entry[T]) -> None:
        """Mark an entry as the most recently used."""
        self._entries.move_to_end(entry)
        self._claim(entry, max(entry.nodes, key=lambda node: node.end))

    def truncate(self, entry: Entry[T], length: int) -> None:
        """Stop an entry from serving prefixes of more than `length` tokens. With 0, this removes it."""
        nodes = sorted(entry.nodes, key=lambda node: node.end)
        for node in nodes:
            if node.start < length < node.end:
                self._split(node, length)
            if node.end > length:
                self._assign(node, None)
        if nodes:
            self._compress(nodes[-1])

    def _node_at(self, key: Hashable, tokens: NDArray[np.int32]) -> _Node[T]:
        """Return the node that ends with these tokens, after making it if there is none."""
        path, length = self._walk(key, tokens)
        node = path[-1] if path else self._root
        if length < node.end:
            node = self._split(node, length)
        if length < len(tokens):
            leaf: _Node[T] = _Node(node, _label(key, tokens, length), tokens[length:].copy(), len(tokens))
            node.children[leaf.label] = leaf
            self.num_tokens += len(leaf.tokens)
            return leaf
        return node

    def _split(self, node: _Node[T], position: int) -> _Node[T]:
        """Move a node's tokens before `position` to a new parent, and return that."""
        assert node.parent
        count = position - node.start
        upper: _Node[T] = _Node(node.parent, node.label, node.tokens[:count].copy(), position)
        node.parent.children[upper.label] = upper
        node.parent, node.label, node.tokens = upper, int(node.tokens[count]), node.tokens[count:].copy()
        upper.children[node.label] = node
        self._assign(upper, node.entry)
        return upper

    def _claim(self, entry: Entry[T], last: _Node[T]) -> None:
        node = last
        while node.parent and node.start + 1 >= entry.min_length:
            self._assign(node, entry)
            node = node.parent
        self._compress(last)

    def _assign(self, node: _Node[T], entry: Entry[T] | None) -> None:
        previous, node.entry = node.entry, entry
        if entry:
            entry.nodes.add(node)
        if previous and previous is not entry:
            previous.nodes.remove(node)
            if not previous.nodes:
                del self._entries[previous]
                self._on_release(previous.value)

    def _compress(self, node: _Node[T]) -> None:
        """From a node up to the root, drop unserved leaves, and join each node to an only child with the same entry."""
        while parent := node.parent:
            child = next(iter(node.children.values())) if len(node.children) == 1 else None
            if not node.children and not node.entry:
                del parent.children[node.label]
                self.num_tokens -= len(node.tokens)
            elif child and child.entry is node.entry:
                child.parent, child.label = parent, node.label
                child.tokens = np.concatenate([node.tokens, child.tokens])
                parent.children[child.label] = child
                self._assign(node, None)
            node = parent
