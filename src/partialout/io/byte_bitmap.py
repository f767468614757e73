"""A bitmap with rank queries, for finding and counting line breaks, separators and quotes.

Every byte of delimited text is scanned here. Each 64-bit word represents 64 bytes of text.
Operating on these words takes about a third of the time of `np.flatnonzero` and
`np.add.reduceat` on a boolean array.
"""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from partialout.execution.blocks import IntArray

_CHUNK_BYTES = 256 << 10
"""The chunk size at which the temporary boolean array still fits in the CPU cache."""


class ByteBitmap:
    """A set of offsets in a text, with one bit for each byte. It has the operators of `set`."""

    def __init__(self, words: NDArray[np.uint64]) -> None:
        self._words = words

    @classmethod
    def from_text(cls, text: bytes, *search_bytes: int) -> list[ByteBitmap]:
        """Return the offsets at which each of `search_bytes` occurs in `text`, from one pass."""
        byte_values = np.frombuffer(text, np.uint8)
        octets_by_byte = [np.zeros((len(text) // 64 + 1) * 8, np.uint8) for _ in search_bytes]
        for start in range(0, len(text), _CHUNK_BYTES):
            chunk = byte_values[start : start + _CHUNK_BYTES]
            for byte, octets in zip(search_bytes, octets_by_byte, strict=True):
                if text.find(byte, start, start + _CHUNK_BYTES) >= 0:
                    packed_bits = np.packbits(chunk == byte, bitorder="little")
                    octets[start // 8 : start // 8 + len(packed_bits)] = packed_bits
        return [cls(octets.view("<u8")) for octets in octets_by_byte]

    def __bool__(self) -> bool:
        return bool(self._words.any())

    def __contains__(self, offset: int) -> bool:
        return bool(self._words[offset >> 6] >> (offset & 63) & 1)

    def __or__(self, other: ByteBitmap) -> ByteBitmap:
        return ByteBitmap(self._words | other._words)

    def __and__(self, other: ByteBitmap) -> ByteBitmap:
        return ByteBitmap(self._words & other._words)

    def __sub__(self, other: ByteBitmap) -> ByteBitmap:
        return ByteBitmap(self._words & ~other._words)

    def find_predecessors(self) -> ByteBitmap:
        """Return the offsets that are one less than these, except -1."""
        words: NDArray[np.uint64] = self._words >> np.uint64(1)
        words[:-1] |= self._words[1:] << 63
        return ByteBitmap(words)

    def fill_pairs(self) -> ByteBitmap:
        """Return the offsets from the 1st of these up to the 2nd, from the 3rd to the 4th, etc."""
        words = self._words.copy()
        for shift in 1, 2, 4, 8, 16, 32:  # Each bit becomes the parity of the bits up to it.
            words ^= words << shift
        is_open = np.bitwise_xor.accumulate(words[:-1] >> 63)
        words[1:] ^= -is_open
        return ByteBitmap(words)

    def find_offsets(self) -> IntArray:
        """Return the offsets in increasing order."""
        count = int(np.bitwise_count(self._words).sum())
        # The widest integers that hold at most one offset each are the fewest to search.
        for width in 8, 4, 2, 1:
            units = self._words.view(f"<u{width}")
            if count <= len(units) and np.count_nonzero(is_set := units != 0) == count:
                offsets: IntArray = is_set.nonzero()[0]
                bit_indices = np.bitwise_count(units.take(offsets) - 1)
                offsets *= 8 * width
                offsets += bit_indices
                return offsets
        return np.flatnonzero(np.unpackbits(units, bitorder="little").view(np.bool_))

    def count_before(self, offsets: IntArray) -> NDArray[np.int32]:
        """Return the number of occurrences before each of `offsets`."""
        word_indices = offsets >> 6
        later_bits = self._words.take(word_indices)
        later_bits >>= offsets.astype(np.uint8) & 63
        return self._cumulative_counts.take(word_indices) - np.bitwise_count(later_bits)

    @cached_property
    def _cumulative_counts(self) -> NDArray[np.int32]:
        """The number of occurrences up to and including each 64-bit word."""
        return np.bitwise_count(self._words).cumsum(dtype=np.int32)
