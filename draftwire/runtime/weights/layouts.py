"""The layouts that quantised weights are repacked into, without loss, so that one kernel reads them all.

    weight = step * scale * (code - centre) + minimum * minimum_scale

A matrix is a run of panels of `PANEL` outputs, and a panel a run of chunks of `PackedLayout.span` inputs. Every array
in a chunk has the panel's outputs as its last axis:

    steps           [1] of fp16; in a wide layout [groups] of fp32; in MXFP4 one byte e, for 2 ** (e - 128)
    minimums        [1] of fp16, if the layout has them
    scales          [groups] of int8, if it is nested; otherwise they are 1
    minimum scales  [groups] of int8, if it is nested and has minimums
    codes           [blocks of 32 inputs, bits] of 32-bit words

A block's inputs go in 8 quads, and byte i of a word belongs to input i of a quad. At 8 bits, word q is quad q. With
fewer, word q // 2 has the quad's low four bits in nibble q % 2. A fifth bit is bit q of word 4. A fifth and sixth
are the two bits from 2 * (q % 4) on in word 4 + q // 4.
"""

from dataclasses import dataclass

PANEL = 16
BLOCK = 32

IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice E2M1's


@dataclass(frozen=True)
class PackedLayout:
    bits: int
    centre: int = 0
    group: int = BLOCK  # inputs that share a scale
    nested: bool = False
    minimums: bool = False
    table: bool = False  # a code stands for its entry in `IQ4_VALUES`
    wide: bool = False
    fp4: bool = False  # the table is `FP4_VALUES`, and a step is a power of two

    @property
    def span(self) -> int:
        return 256 if self.nested else BLOCK

    @property
    def minimums_at(self) -> int:
        """The offset in bytes from the start of a chunk, as are the three below."""
        if self.fp4:
            return PANEL
        return PANEL * (4 * self.span // self.group if self.wide else 2)

    @property
    def scales_at(self) -> int:
        return self.minimums_at + PANEL * 2 * self.minimums

    @property
    def minimum_scales_at(self) -> int:
        return self.scales_at + PANEL * self.nested * self.span // self.group

    @property
    def codes_at(self) -> int:
        return self.minimum_scales_at + self.minimums * (self.minimum_scales_at - self.scales_at)

    @property
    def chunk_bytes(self) -> int:
        return self.codes_at + PANEL * self.span * self.bits // 8

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.chunk_bytes / PANEL / self.span


LAYOUTS = {
    "Q4_0": PackedLayout(4, centre=8),
    "Q4_1": PackedLayout(4, minimums=True),
    "Q4_K": PackedLayout(4, nested=True, minimums=True),
    "IQ4_NL": PackedLayout(4, table=True),
    "IQ4_XS": PackedLayout(4, table=True, nested=True),
    "MXFP4": PackedLayout(4, table=True, fp4=True),
    "Q5_0": PackedLayout(5, centre=16),
    "Q5_1": PackedLayout(5, minimums=True),
    "Q5_K": PackedLayout(5, nested=True, minimums=True),
    "Q2_K": PackedLayout(6, group=16, nested=True, minimums=True),
    "Q3_K": PackedLayout(6, centre=32, group=16, nested=True),
    "Q6_K": PackedLayout(6, centre=32, group=16, nested=True),
    "Q8_0": PackedLayout(8, centre=128),
}
WIDE = PackedLayout(8, centre=128, group=16, wide=True)
"""The layout of every other type: each of them is small integers times a step that 16 or more inputs share."""

QUANTIZE_TYPES = ("Q8_0", "Q5_0", "Q4_0")
"""The types that floats can be quantised to at load time."""
