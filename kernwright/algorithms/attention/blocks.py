"""Attention with blocks of queries, keys and values in local memory, in portable source."""

from kernwright.algorithms import features, knobs
from kernwright.algorithms.attention.form import Form
from kernwright.algorithms.attention.method import Method, Tile, Work, column_tile
from kernwright.codegen.dialect import ceil_div, round_up
from kernwright.codegen.view import Axis, View, Views
from kernwright.core.device_info import DeviceInfo
from kernwright.core.dtypes import F32
from kernwright.core.plan import Launch
from kernwright.core.space import Config, Space
from kernwright.core.tensor import MAX_ALIGNMENT

_WIDTH = 4
#: Queries of up to this depth stay in local memory. Deeper ones pass through it in pieces, for each block of keys.
_RESIDENT_DEPTH, _DEPTH_PIECE = 128, 64


class Blocks(Method):
    """A group is `teams` teams of `team_size` work-items. A team has `rows` rows, and each member `keys` of a block's
    keys for the scores, and then a share of the columns for the sums."""

    name = "blocks"

    def tile_space(self, form: Form, device: DeviceInfo) -> Space | None:
        if not knobs.lockstep(device) or not form.keys or not form.depth:
            return None

        def allows(config: Config) -> bool:
            tile, size = self.tile(form, config), config["teams"] * config["team_size"]
            registers = config["rows"] * (config["keys"] + tile.columns // config["team_size"])
            return (
                32 <= size <= min(256, device.max_local_size)
                and registers <= 128
                and tile.rows < max(2 * form.rows, 5)
                and tile.keys < max(2 * form.keys, 33)
                and sum(4 * view.span + 16 for view in self._local(form, config).values()) <= device.local_memory
            )

        space = {"rows": [1, 2, 4, 8], "keys": [1, 2, 4, 6, 8], "teams": [2, 4, 8, 16, 32], "team_size": [8, 16, 32]}
        if form.rows <= 8:
            guess = {"rows": 1, "keys": 1, "teams": 4, "team_size": 32}
        elif form.columns > 64 or Tile(64, form.columns, 1).count(form) < device.cores:
            guess = {"rows": 4, "keys": 2, "teams": 8, "team_size": 16}
        else:
            guess = {"rows": 4, "keys": 4, "teams": 16, "team_size": 8}

        def suits(config: Config, size: int) -> bool:
            return bool(config["team_size"] <= size and config["teams"] * config["team_size"] % size == 0)

        plain = Space(space, guess, allows, unlikely=knobs.slow_local_memory(device))
        return features.with_subgroups(plain, device, suits)

    def tile(self, form: Form, config: Config) -> Tile:
        size = config["team_size"]
        return Tile(config["rows"] * config["teams"], column_tile(form, _WIDTH * size), config["keys"] * size)

    def preferred_splits(self, form: Form, device: DeviceInfo, tile: Tile) -> int:
        return min(4 * device.cores // tile.count(form), form.keys // 128)

    def loop_steps(self, form: Form, config: Config) -> int:
        return form.depth // 2 + self.tile(form, config).keys + 4

    def launch(self, work: Work, device: DeviceInfo, config: Config) -> Launch:
        size, local = config["teams"] * config["team_size"], self._local(work.form, config)
        return work.by_groups("attention/blocks.jinja", device, _WIDTH, size, config, local)

    def _local(self, form: Form, config: Config) -> Views:
        """Once a block's scores are known, its weights take the place of its keys."""
        tile = self.tile(form, config)
        depth = round_up(form.depth, _WIDTH) if form.depth <= _RESIDENT_DEPTH else _DEPTH_PIECE
        arrays = (
            _array("local_q", tile.rows, depth),
            _array("local_k", tile.keys, max(depth, tile.rows)),
            _array("local_v", tile.keys, tile.columns),
            _array("exchange", config["team_size"], tile.rows),
        )
        return {array.name: array for array in arrays}


def _array(name: str, lines: int, length: int) -> View:
    """Lines are an odd number of vectors apart, so that neighbouring ones start in different banks."""
    pitch = (ceil_div(length, _WIDTH) | 1) * _WIDTH
    return View(name, F32, {"line": Axis(lines, pitch), "place": Axis(length, 1)}, MAX_ALIGNMENT, local=True)
