"""Adam over one flat buffer, with the passes that the penalty needs.

Every row and every column of every tensor is a numbered *line*. A weight lies on two lines, so any sum over
slices and any per-weight coefficient can be held in a vector with one entry a line.
"""

import importlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gaugelasso.devices import triton_runs_on

BETA1, BETA2, EPS = 0.9, 0.98, 1e-10
ALIGNMENT = 64  # Elements. cuBLAS falls back to slow kernels for weights at unaligned addresses.


class FlatAdam:
    """Plain PyTorch, for any device. The parameters become views into `weights`."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        steps: float = 0,
        paces: Mapping[str, float] | None = None,
    ) -> None:
        """`paces` multiply the step sizes of the tensors that they name."""
        self.parameters, self._paces = dict(parameters), paces or {}
        self.device = next(iter(parameters.values())).device
        self.grids: dict[str, tuple[int, int, int, int]] = {}
        """Offset, rows, columns and first line of each tensor. A vector is one row."""
        offset = self.lines = 0
        for name, parameter in parameters.items():
            rows, columns = parameter.shape if parameter.ndim == 2 else (1, len(parameter))
            self.grids[name] = offset, rows, columns, self.lines
            offset += -(-rows * columns // ALIGNMENT) * ALIGNMENT
            self.lines += rows + columns
        self.weights, self.gradients, self.first, self.second = (self._zeros(offset) for _ in range(4))
        self.learning_rate, self.steps = self._zeros(), self._zeros() + steps
        self.fill(self.weights, {name: parameter.data for name, parameter in parameters.items()})
        for name, view in self.views(self.weights).items():
            parameters[name].data = view
        self._gradient_views = list(self.views(self.gradients).values())

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, device=self.device)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        return {
            name: flat[offset : offset + rows * columns].view(self.parameters[name].shape)
            for name, (offset, rows, columns, _) in self.grids.items()
        }

    def fill(self, flat: Tensor, tensors: Mapping[str, Tensor]) -> None:
        torch._foreach_copy_(list(self.views(flat).values()), [tensors[name] for name in self.grids])

    def first_line(self, name: str, dim: int) -> int:
        _, rows, _, line = self.grids[name]
        return line + rows if dim == self.parameters[name].ndim - 1 else line

    def gather(self, gradients: Sequence[Tensor | None]) -> None:
        pairs = list(zip(self._gradient_views, gradients, strict=True))
        if unused := [view for view, gradient in pairs if gradient is None]:
            torch._foreach_zero_(unused)
        torch._foreach_copy_([v for v, g in pairs if g is not None], [g for _, g in pairs if g is not None])

    def _matrices(self, flat: Tensor, by_line: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for offset, rows, columns, line in self.grids.values():
            matrix = flat[offset : offset + rows * columns].view(rows, columns)
            yield matrix, by_line[line : line + rows], by_line[line + rows : line + rows + columns]

    def line_sums(self, flat: Tensor, coefficients: Tensor | None = None) -> Tensor:
        """Σ w² along each line, or Σ c·w² where c is the sum of a weight's two coefficients."""
        sums = self._zeros(self.lines)
        for (matrix, rows, columns), (_, by_row, by_column) in zip(
            self._matrices(flat, sums),
            self._matrices(flat, sums if coefficients is None else coefficients),
            strict=True,
        ):
            squares = matrix.square()
            if coefficients is not None:
                squares *= by_row[:, None] + by_column
            torch.sum(squares, 1, out=rows)
            torch.sum(squares, 0, out=columns)
        return sums

    def rescale(self, scales: Tensor) -> None:
        """Multiplies each line by its scale, and moves Adam's moments as the gradients will move."""
        for flat, power in ((self.weights, 1), (self.first, -1), (self.second, -2)):
            for matrix, by_row, by_column in self._matrices(flat, scales**power):
                matrix.mul_(by_row[:, None]).mul_(by_column)

    def step(self, coefficients: Tensor | None, *, coupled: bool, decay: float) -> None:
        """Clips the gathered gradient to norm 1 and steps. The penalty's gradient is c·w."""
        self.steps += 1
        g = self.gradients.div_(self.gradients.norm().clamp(min=1))
        if coefficients is not None and coupled:
            for (w, by_row, by_column), (part, _, _) in zip(
                self._matrices(self.weights, coefficients), self._matrices(g, coefficients), strict=True
            ):
                part.addcmul_(by_row[:, None] + by_column, w)
        self.first.lerp_(g, 1 - BETA1)
        self.second.mul_(BETA2).addcmul_(g, g, value=1 - BETA2)
        # The gradient is spent, so its buffer takes each weight's step size.
        stride = torch.div(self.second, 1 - BETA2**self.steps, out=g).sqrt_().add_(EPS).reciprocal_()
        correction = 1 - BETA1**self.steps
        stride.mul_(self.learning_rate / correction)
        for name, pace in self._paces.items():
            self.views(stride)[name].mul_(pace)
        if decay:
            self.weights.mul_(1 - self.learning_rate * decay)
        self.weights.addcmul_(stride, self.first, value=-1)
        if coefficients is not None and not coupled:
            for part, by_row, by_column in self._matrices(stride, coefficients * correction):
                part.mul_(by_row[:, None] + by_column)
            self.weights.div_(stride.add_(1))
        g.zero_()


class FusedAdam(FlatAdam):
    """The same three passes, each as one Triton kernel."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        steps: float = 0,
        paces: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(parameters, steps, paces)
        self._kernels: Any = importlib.import_module("gaugelasso.method.kernels")
        height, width = self._kernels.TILE_ROWS.value, self._kernels.TILE_COLUMNS.value
        tiles = []
        for offset, rows, columns, line in self.grids.values():
            r, c = (corner.ravel() for corner in np.mgrid[0:rows:height, 0:columns:width])
            fields = offset + r * columns + c, rows - r, columns - c, columns, line + r, line + rows + c
            tiles.append(np.stack(np.broadcast_arrays(*fields), 1))
        self._tiles = torch.from_numpy(np.concatenate(tiles).astype(np.int64)).to(self.device)
        by_tile = np.repeat([self._paces.get(name, 1.0) for name in self.grids], list(map(len, tiles)))
        self._tile_paces = torch.from_numpy(by_tile.astype(np.float32)).to(self.device)
        self._grid = (len(self._tiles),)

    def line_sums(self, flat: Tensor, coefficients: Tensor | None = None) -> Tensor:
        sums = self._zeros(self.lines)
        weighted = coefficients is not None
        self._kernels.line_sums[self._grid](
            self._tiles, flat, coefficients if weighted else sums, sums, weighted
        )
        return sums

    def rescale(self, scales: Tensor) -> None:
        self._kernels.rescale[self._grid](self._tiles, self.weights, self.first, self.second, scales)

    def step(self, coefficients: Tensor | None, *, coupled: bool, decay: float) -> None:
        self.steps += 1
        pressed = coefficients is not None
        self._kernels.adam[self._grid](
            *(self._tiles, self._tile_paces, self.weights, self.gradients, self.first, self.second),
            coefficients if pressed else self.weights,
            *(self.gradients.norm(), self.learning_rate, self.steps, float(decay)),
            *(BETA1, BETA2, EPS, pressed and not coupled, pressed and coupled),
        )


def best_adam(device: torch.device) -> type[FlatAdam]:
    return FusedAdam if triton_runs_on(device) else FlatAdam
