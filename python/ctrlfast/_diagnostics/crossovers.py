"""For each setting of csrc/cuda/tuning.h: the values to try, and shapes that tell them apart.

A threshold has a ladder of shapes, with one rung between each two values. So the lowest and the
highest value put every rung on opposite sides, and both sides are timed at every rung.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ctrlfast._diagnostics.cases import Case, decoder_step, reduction
from ctrlfast._diagnostics.routes import NEVER, STAGED


class Crossover(NamedTuple):
    name: str
    values: Sequence[int]
    cases: Sequence[Case]
    held: Mapping[str, int] = {}  # other settings, without which this one would not decide


def crossovers(processors: int) -> list[Crossover]:
    """For a GPU with so many multiprocessors, in the order in which to settle them."""

    def share(percent: int) -> int:
        return -(-percent * processors // 100)

    crowds, lengths = (1, 2, 4, 8, 16), (128, 256, 384, 512, 1024, 2048)
    batches, tiles = (12, 25, 50, 75, 100), (25, 50, 75, 150, 300)
    works, rows = (62_500, 125_000, 250_000, 500_000, 1_000_000), (1024, 2048, 4096, 8192, 16384)
    elements = (2048, 4096, 8192, 16384, 32768)
    return [
        *(
            Crossover(
                f"tensor_cores_{dtype}",
                (0, 1),
                [
                    Case(8, 1024, 512, dtype=dtype),
                    Case(1, 2048, 1024, dtype=dtype),
                    reduction(20_000, 128, 10, dtype=dtype),
                ],
            )
            for dtype in ("float32", "float64")
        ),
        Crossover(
            "split_items",
            (1, 2, 3, 4, 8),
            [Case(1, 2048, 1024), Case(1, 100_000, 128), reduction(2000, 500, 100)],
        ),
        Crossover(
            "large_tile_percent",
            (*tiles, 600),
            [Case(1, 128 * -(-share(percent) // 4), 512) for percent in tiles],
            STAGED,
        ),
        # These widths pad to 114, 120 and 133 percent.
        Crossover(
            "large_tile_padding_percent",
            (101, 115, 133, 134),
            [Case(8, 4096, d) for d in (448, 320, 192)],
            {"large_tile_percent": 0},
        ),
        Crossover(
            "sharing_work",
            (*works, 2_000_000),
            [reduction(-(-work * processors // 64**2), 64, 4) for work in works],
            STAGED,
        ),
        Crossover(
            "factor_parts",
            (0, 2, 4, 8),
            [reduction(n, 128, 10) for n in (250, 500, 1000)],
            {**STAGED, "sharing_work": NEVER},
        ),
        Crossover(
            "one_round_elements",
            (1024, *elements),
            [reduction(count * processors // 128, 128, 10) for count in elements],
            {**STAGED, "sharing_work": NEVER},
        ),
        Crossover(
            "one_block_sort_rows",
            (512, *rows),
            [reduction(n, 16, 10) for n in rows],
            STAGED,
        ),
        Crossover(
            "held_cells",
            (0, 64, 96, 128, 192),
            [Case(4 * processors, n, d) for n, d in [(192, 48), (256, 64), (384, 64), (512, 64)]],
        ),
        Crossover(
            "warp_terms",
            (*crowds, 32),
            [Case(m * processors, n, d) for m in crowds for n, d in [(64, 32), (16, 64)]],
        ),
        Crossover(
            "fused_work",
            [64**2 * n for n in (64, *lengths)],
            [Case(1, n, 64) for n in lengths],
            {"fused_batch_percent": NEVER},
        ),
        Crossover(
            "fused_batch_percent",
            (*batches, 200),
            [Case(share(p), n, d) for p in batches for n, d in [(100, 1024), (1024, 64)]],
            {"fused_work": 0},
        ),
        Crossover("resident_decoder", (0, 1), [decoder_step(51, 50, 40, 3)]),
    ]
