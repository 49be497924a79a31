"""Persistence pairs in dimensions 0 and 1, without listing triangles.

Edges enter in increasing order. An edge's *lune* is the set of common neighbours of its ends. With an empty lune
the edge joins two components or starts a cycle, and a cycle is tracked by a cocycle: a set of edges that meets
every triangle an even number of times. Otherwise the lune's first vertex decides whether the edge joins each
cocycle. If other vertices of the lune disagree, the youngest such cocycle dies and is added to those that its
triangle also breaks.

A cocycle keeps one bitset of neighbours for each vertex that it touches, so a whole lune is tested in a few machine
words, and an edge whose ends no cocycle touches costs almost nothing.
"""

from typing import Any

import numpy as np
from numba import njit
from numba.cpython.unsafe import numbers

# An edge is one sortable integer: the bits of its float32 length, then its two ends.
MAX_POINTS = 1 << 16
_integer: Any = np.int64  # numba makes a float of a signed plus an unsigned integer
trailing_zeros: Any = numbers.trailing_zeros
_ZERO, _ONE = np.uint64(0), np.uint64(1)


@njit(cache=True, nogil=True)
def pack_edges(distances: np.ndarray, longest: float) -> np.ndarray:
    points = len(distances)
    bits = distances.view(np.int32)
    edges = np.empty(points * (points - 1) // 2 + 1, np.int64)
    count = 0
    for u in range(points):
        for v in range(u + 1, points):
            edges[count] = (np.int64(max(bits[u, v], 0)) << 32) | (u << 16) | v
            count += distances[u, v] <= longest
    return edges[:count]


@njit(inline="always")
def _bit(index: int) -> Any:
    return _ONE << np.uint64(index & 63)


@njit(inline="always")
def _root(parents: np.ndarray, vertex: int) -> int:
    while parents[vertex] != vertex:
        parents[vertex] = parents[parents[vertex]]
        vertex = parents[vertex]
    return vertex


@njit(inline="always")
def _own_row(row_of: np.ndarray, touched: np.ndarray, spare: np.ndarray, vertex: int, cocycle: int) -> int:
    """The cocycle's row at this vertex. Row 0 is the shared empty one; `spare[0]` counts the free ones."""
    if row_of[vertex, cocycle] == 0:
        row_of[vertex, cocycle] = spare[spare[0]]
        spare[0] -= 1
        touched[vertex, cocycle >> 6] |= _bit(cocycle)
    return row_of[vertex, cocycle]


@njit(inline="always")
def _breaks(rows: np.ndarray, row_of: np.ndarray, u: int, v: int, cocycle: int, word: int) -> Any:
    """Among 64 vertices, those whose triangle with (u, v) meets the cocycle an odd number of times."""
    at_u, at_v = row_of[u, cocycle], row_of[v, cocycle]
    sides = rows[at_u, word] ^ rows[at_v, word]
    return ~sides if rows[at_u, v >> 6] & _bit(v) else sides


@njit(cache=True, nogil=True)
def pair_edges(edges: np.ndarray, points: int, slots: int, row_room: int) -> tuple[int, np.ndarray, np.ndarray]:
    """Returns what ran out (1 slots, 2 rows, 0 nothing), the joining edges, and each cycle's (birth, death, apex).

    Edges are given by their index in `edges`. A cycle that never dies has death -1.
    """
    words = (points + 63) >> 6
    neighbours = np.zeros((points, words), np.uint64)
    lune = np.zeros(words, np.uint64)
    parents = np.arange(points)
    joins = np.empty(points, np.int64)
    cycles = [(0, 0, 0) for _ in range(0)]
    rows = np.zeros((row_room, words), np.uint64)
    spare = (row_room - np.arange(row_room)).astype(np.int32)
    spare[0] = row_room - 1
    row_of = np.zeros((points, slots), np.int32)
    touched = np.zeros((points, slots >> 6), np.uint64)
    born = np.full(slots, -1)
    broken = np.empty(slots, np.int64)
    support = np.empty(points, np.int64)
    joined = alive = slots_used = lowest_free = 0
    nothing = np.empty((0, 3), np.int64)

    for index in range(len(edges)):
        u, v = (edges[index] >> 16) & 0xFFFF, edges[index] & 0xFFFF
        if spare[0] < 2 * alive + 2:
            return 2, joins, nothing
        first = 0
        while first < words and not neighbours[u, first] & neighbours[v, first]:
            first += 1

        if first == words:
            root_u, root_v = _root(parents, u), _root(parents, v)
            if root_u != root_v:
                parents[root_u] = root_v
                joins[joined] = index
                joined += 1
            else:
                if alive == slots:
                    return 1, joins, nothing
                while born[lowest_free] >= 0:
                    lowest_free += 1
                born[lowest_free] = index
                alive += 1
                slots_used = max(slots_used, lowest_free + 1)
                rows[_own_row(row_of, touched, spare, u, lowest_free), v >> 6] |= _bit(v)
                rows[_own_row(row_of, touched, spare, v, lowest_free), u >> 6] |= _bit(u)
        elif alive:
            apex_bit = _bit(trailing_zeros(neighbours[u, first] & neighbours[v, first]))
            has_lune = False
            count = 0
            for block in range((slots_used + 63) >> 6):
                nearby = touched[u, block] | touched[v, block]
                if nearby and not has_lune:
                    has_lune = True
                    for word in range(words):
                        lune[word] = neighbours[u, word] & neighbours[v, word]
                while nearby:
                    cocycle = (block << 6) + _integer(trailing_zeros(nearby))
                    nearby &= nearby - _ONE
                    at_u, at_v = row_of[u, cocycle], row_of[v, cocycle]
                    member = (rows[at_u, first] ^ rows[at_v, first]) & apex_bit
                    flip = ~_ZERO if member else _ZERO
                    odd = _ZERO
                    for word in range(words):
                        odd |= (rows[at_u, word] ^ rows[at_v, word] ^ flip) & lune[word]
                    if member:
                        rows[_own_row(row_of, touched, spare, u, cocycle), v >> 6] |= _bit(v)
                        rows[_own_row(row_of, touched, spare, v, cocycle), u >> 6] |= _bit(u)
                    if odd:
                        broken[count] = cocycle
                        count += 1

            while count:
                youngest = np.argmax(born[broken[:count]])
                dying = broken[youngest]
                count -= 1
                broken[youngest] = broken[count]
                word = first
                while word < words and not _breaks(rows, row_of, u, v, dying, word) & lune[word]:
                    word += 1
                if word == words:  # mended by an earlier addition
                    continue
                apex = (word << 6) + _integer(trailing_zeros(_breaks(rows, row_of, u, v, dying, word) & lune[word]))
                cycles.append((born[dying], index, apex))
                size = 0
                for vertex in range(points):
                    support[size] = vertex
                    size += (touched[vertex, dying >> 6] & _bit(dying)) != 0
                for older in broken[:count]:
                    if _breaks(rows, row_of, u, v, older, word) & _bit(apex):
                        if spare[0] < size:
                            return 2, joins, nothing
                        for vertex in support[:size]:
                            into, added = _own_row(row_of, touched, spare, vertex, older), row_of[vertex, dying]
                            for column in range(words):
                                rows[into, column] ^= rows[added, column]
                for vertex in support[:size]:
                    rows[row_of[vertex, dying]] = 0
                    spare[0] += 1
                    spare[spare[0]] = row_of[vertex, dying]
                    row_of[vertex, dying] = 0
                    touched[vertex, dying >> 6] ^= _bit(dying)
                born[dying] = -1
                alive -= 1
                lowest_free = min(lowest_free, dying)
                while slots_used and born[slots_used - 1] < 0:
                    slots_used -= 1

        neighbours[u, v >> 6] |= _bit(v)
        neighbours[v, u >> 6] |= _bit(u)

    for birth in born:
        if birth >= 0:
            cycles.append((birth, -1, -1))
    table = np.empty((len(cycles), 3), np.int64)
    for row, (birth, death, apex) in enumerate(cycles):
        table[row, 0], table[row, 1], table[row, 2] = birth, death, apex
    return 0, joins[:joined], table
