"""Picks, for each image and class, the best boxes that overlap no better one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernwright.algorithms.suppression import COUNT, GroupSuppression, SerialSuppression
from kernwright.core.device_info import DeviceInfo, Feature
from kernwright.core.dtypes import F32, FLOATS, S32, S64, HostArray
from kernwright.core.errors import invalid
from kernwright.core.problem import Algorithm, MultiOutputOp, Pick, Problem
from kernwright.core.tensor import TensorSpec
from kernwright.operators.common.arguments import check_dtype, flag, plain, real, require
from kernwright.operators.top_k import stable_order

#: Keeps every count and position within an int.
_MOST_SCORES = 2**30
# Test boxes lie in the cells of a square grid, at whole coordinates that f16 holds exactly.
_CELL, _CELLS_A_SIDE, _BOXES_A_CELL = 32, 32, 12


class NonMaxSuppression(MultiOutputOp):
    """ONNX's operator. Gives the selected (batch, class, box) rows, then rows of zeros, and the number selected.

    A box counts if its score is above `score_threshold`, and is dropped if its IoU with a selected box is above
    `iou_threshold`. The lower index wins a tie. A box of no area overlaps nothing.
    """

    name = "non_max_suppression"
    tensors = wide_inputs = ("boxes", "scores")

    def problem(
        self,
        boxes: TensorSpec,
        scores: TensorSpec,
        *,
        max_boxes: Any,
        iou_threshold: Any = 0.0,
        score_threshold: Any = None,
        center: Any = False,
    ) -> Problem:
        _check_tensors(boxes, scores)
        batches, classes, count = scores.shape
        if type(plain(max_boxes)) is not int or max_boxes < 1:
            raise invalid("max_boxes", max_boxes, "a whole number of at least 1")
        if not 0 <= real("iou_threshold", iou_threshold) <= 1:
            raise invalid("iou_threshold", iou_threshold, "a number from 0 to 1")
        params: dict[str, Any] = {
            "max_boxes": min(int(max_boxes), count),
            "iou_threshold": float(np.float32(iou_threshold)),
            "score_threshold": _score_threshold(score_threshold),
            "center": flag("center", center),
        }
        output = TensorSpec((batches * classes * params["max_boxes"], 3), S64)
        inputs = {"boxes": boxes, "scores": scores}
        return Problem(self, inputs, output, params, more_outputs={COUNT: TensorSpec(1, S32)})

    def references(self, problem: Problem, inputs: Mapping[str, HostArray]) -> Sequence[HostArray]:
        boxes, scores = _corners(inputs["boxes"].astype(F32), problem.params["center"]), inputs["scores"].astype(F32)
        rows = [
            (batch, kind, box)
            for batch, kind in np.ndindex(scores.shape[:2])
            for box in _selected(boxes[batch], scores[batch, kind], problem.params)
        ]
        y = np.zeros(problem.output.shape, S64)
        y[: len(rows)] = np.reshape(rows, (-1, 3))
        return [y, np.array([len(rows)], S32)]

    def algorithms(self, problem: Problem, device: DeviceInfo) -> Sequence[Algorithm]:
        serial, groups = SerialSuppression(problem), GroupSuppression(problem)
        alone = problem.inputs["scores"].shape[2] <= 16 or not device.has(Feature.LOCKSTEP)
        return (serial, groups) if alone else (groups, serial)

    def tags(self, problem: Problem) -> Sequence[str]:
        return [f"c{problem.inputs['scores'].shape[1]}", f"max{problem.params['max_boxes']}"]

    def kinship(self, problem: Problem) -> Any:
        return [problem.inputs["scores"].shape[2].bit_length(), problem.params["max_boxes"].bit_length()]

    def tuning_inputs(self, problem: Problem, rng: np.random.Generator) -> dict[str, HostArray]:
        """Scores have ties, and some equal the threshold. From a few to most of a class's boxes lie above it."""
        spec, floor = problem.inputs["scores"], problem.params["score_threshold"]
        steps = rng.integers(0, min(max(spec.shape[2], 4), 512), spec.shape) / 512
        above = rng.random(spec.shape) < rng.choice((0.02, 0.3, 0.8), (*spec.shape[:2], 1))
        above[0, 0] = rng.random(spec.shape[2]) < 0.8
        with np.errstate(over="ignore"):
            scores = ((floor or 0) + np.where(above, steps, -steps)).astype(spec.dtype)
        boxes = [_clustered_boxes(spec.shape[2], problem.params, rng) for _ in range(spec.shape[0])]
        return {"boxes": np.array(boxes, problem.inputs["boxes"].dtype), "scores": scores}

    def example(self, pick: Pick) -> dict[str, Any]:
        batches, count = pick((1, 1, 2)), pick((1, 6, 33, 70, 150))
        return {
            "boxes": TensorSpec((batches, count, 4), pick(FLOATS)),
            "scores": TensorSpec((batches, pick((1, 1, 3)), count), pick(FLOATS)),
            "max_boxes": pick((1, 3, 40, 2**63 - 1)),
            "iou_threshold": pick((0.0, 0.2, 0.5, 0.7)),
            "score_threshold": pick((None, 0.0, 0.25, 0.3, -0.1)),
            "center": pick((False, True)),
        }


def _check_tensors(boxes: TensorSpec, scores: TensorSpec) -> None:
    check_dtype("boxes", require("boxes", boxes), FLOATS)
    check_dtype("scores", require("scores", scores), FLOATS)
    if boxes.ndim != 3 or boxes.shape[2] != 4:
        raise invalid("the shape of boxes", boxes.shape, "(batches, boxes, 4)")
    if scores.ndim != 3 or scores.shape[::2] != boxes.shape[:2]:
        raise invalid("the shape of scores", scores.shape, f"({boxes.shape[0]}, classes, {boxes.shape[1]})")
    if not 0 < scores.size <= _MOST_SCORES:
        raise invalid("the shape of scores", scores.shape, "from 1 to 2**30 elements")


def _score_threshold(value: Any) -> float | None:
    """Exporters write minus infinity for no threshold."""
    return None if value is None or plain(value) == -np.inf else float(np.float32(real("score_threshold", value)))


def _corners(boxes: HostArray, center: bool) -> HostArray:
    """The lower corner of each box, and then the upper."""
    first, second = boxes[..., :2], boxes[..., 2:]
    pair = (
        (first - second / 2, first + second / 2) if center else (np.minimum(first, second), np.maximum(first, second))
    )
    return np.concatenate(pair, -1)


def _iou(a: HostArray, b: HostArray) -> HostArray:
    def area(low: HostArray, high: HostArray) -> HostArray:
        sides = np.maximum(high - low, 0)
        return np.asarray(sides[..., 0] * sides[..., 1])

    shared = area(np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:]))
    union = area(a[..., :2], a[..., 2:]) + area(b[..., :2], b[..., 2:]) - shared
    return np.asarray(np.divide(shared, union, out=np.zeros_like(shared), where=shared > 0))


def _selected(boxes: HostArray, scores: HostArray, params: Mapping[str, Any]) -> list[int]:
    left, selected = stable_order(scores, True, 0), list[int]()
    if params["score_threshold"] is not None:
        left = left[scores[left] > params["score_threshold"]]
    while left.size and len(selected) < params["max_boxes"]:
        selected.append(int(left[0]))
        left = left[1:][~(_iou(boxes[left[0]], boxes[left[1:]]) > params["iou_threshold"])]
    return selected


def _clustered_boxes(count: int, params: Mapping[str, Any], rng: np.random.Generator) -> HostArray:
    """Only boxes of one cell overlap. One whose IoU with another is near the threshold is given no area."""
    cells = min(-(-count // _BOXES_A_CELL), _CELLS_A_SIDE**2)
    shape = (cells, -(-count // cells), 2)
    origins = np.stack(np.divmod(np.arange(cells), _CELLS_A_SIDE), -1)[:, None] * _CELL - _CELL * _CELLS_A_SIDE // 2
    low = origins + rng.integers(0, _CELL // 3, shape)
    high = low + rng.integers(_CELL // 3, 2 * _CELL // 3, shape)
    boxes = np.concatenate([low, high], -1).astype(F32)
    iou = np.triu(_iou(boxes[:, :, None], boxes[:, None]), 1)
    flat = ((iou > 0) & (abs(iou - params["iou_threshold"]) < 1e-4)).any(1) | (rng.random(shape[:2]) < 0.03)
    high[flat, 0] = low[flat, 0]
    swapped = rng.random(shape) < 0.3
    pair = ((low + high) / 2, high - low) if params["center"] else np.where(swapped, (high, low), (low, high))
    return rng.permutation(np.concatenate(pair, -1).reshape(-1, 4))[:count]
