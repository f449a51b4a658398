from math import ceil
from pathlib import Path

import numpy as np

import kernwright

transpose = kernwright.custom_op(
    "transpose",
    template=Path(__file__).with_name("transpose.cl.jinja"),
    knobs={"tile": [16, 8, 32, 64], "rows": [4, 1, 2, 8, 16], "pad": [1, 0]},
    constraint=lambda tile, rows: rows <= tile,
    grid=lambda x, tile, rows: (ceil(x.shape[1] / tile) * tile, ceil(x.shape[0] / tile) * rows),
    local=lambda tile, rows: (tile, rows),
    reference=lambda x: x.T,
    tolerance=0,
)

if __name__ == "__main__":
    x = np.random.default_rng(0).random((1000, 700), np.float32)
    result = kernwright.tune(kernwright.describe(transpose, x), trials=8)
    print(f"{result.config}: {result.seconds * 1e6:.0f} us, default {result.default_seconds * 1e6:.0f} us")
    print("right" if np.array_equal(transpose(x), x.T) else "wrong")
