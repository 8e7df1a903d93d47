"""The folds' sum and their products, tile by tile, while each tile is in the fastest cache.

`sums` is (K + 1, K) in float64. With D_k = G_k − G_0, ⟨D_k, D_l⟩ is added at [k, l], and ⟨D_k, ξ⟩
at [K, k], as `folds.add_products` does.
"""

from typing import Any

import numpy as np
from numpy import float32 as f32

from itgen.sgld.fused.compiling import (
    COLUMNS,
    LANES,
    LINE,
    ROWS,
    TILE,
    add_inner,
    add_outer,
    add_scaled,
    copy_column,
    copy_row,
    helper,
    kernel,
    load_tile,
    prefetch,
    store_tile,
    use_widest_vectors,
    zero_tile,
)

# So many packed inputs stay in a core's second cache, and so many tiles are added up in float32.
_PACKED, _TILES_IN_FLOAT32 = 2**17, 32


@helper
def _aligned(size: int) -> np.ndarray:
    room = np.empty(size + LINE, f32)
    return room[-(np.int64(room.ctypes.data) // 4) % LINE :]


@helper
def _take(tile: Any, fold: int, folds: int, tiles: np.ndarray, partial: np.ndarray) -> None:
    """`tiles` holds G_0, then each D_k, then ξ."""
    if fold:
        tile = add_scaled(tile, f32(-1), load_tile(tiles, 0, COLUMNS))
    store_tile(tile, tiles, fold * TILE, COLUMNS)
    if fold:
        add_inner(partial, (folds * folds + fold) * LANES, tile, tiles, folds * TILE)
        for other in range(1, fold + 1):
            add_inner(partial, (fold * folds + other) * LANES, tile, tiles, other * TILE)


@helper
def _total(folds: int, tiles: np.ndarray, scale: f32) -> Any:
    total = add_scaled(zero_tile(), f32(folds), load_tile(tiles, 0, COLUMNS))
    for fold in range(1, folds):
        total = add_scaled(total, f32(1), load_tile(tiles, fold * TILE, COLUMNS))
    return add_scaled(zero_tile(), scale, total)


@helper
def _settle(partial: np.ndarray, sums: np.ndarray) -> None:
    folds = sums.shape[1]
    for row in range(1, folds + 1):
        for column in range(1, min(row + 1, folds)):
            at, total = np.uint64((row * folds + column) * LANES), 0.0
            for lane in range(LANES):
                total += partial[at + np.uint64(lane)]
                partial[at + np.uint64(lane)] = 0
            sums[row, column] += total
            if column < row < folds:
                sums[column, row] += total


@helper
def _copy(source: np.ndarray, at: int, target: np.ndarray, to: int, count: int, room: int) -> None:
    """`count` numbers, and zeros for the rest of the `room`."""
    for k in range(room):
        target[np.uint64(to + k)] = source[np.uint64(at + k)] if k < count else f32(0)


@kernel
def of_rows(
    rows: np.ndarray,
    start: int,
    noise: np.ndarray,
    total: np.ndarray,
    scale: f32,
    sums: np.ndarray,
) -> None:
    """For G_k in the rows from `start` on, as long as `noise`. `total` becomes scale·Σ_k G_k."""
    use_widest_vectors()
    folds, size, flat = len(rows), rows.shape[1], rows.reshape(-1)
    tiles, partial = _aligned((folds + 1) * TILE), np.zeros(sums.size * LANES, f32)
    for at in range(0, len(noise), TILE):
        count = min(TILE, len(noise) - at)
        _copy(noise, at, tiles, folds * TILE, count, TILE)
        for fold in range(folds):
            for line in range(0, TILE, LINE):
                prefetch(flat, fold * size + start + at + TILE + line)
            if count == TILE:
                tile = load_tile(flat, fold * size + start + at, COLUMNS)
            else:
                _copy(flat, fold * size + start + at, tiles, fold * TILE, count, TILE)
                tile = load_tile(tiles, fold * TILE, COLUMNS)
            _take(tile, fold, folds, tiles, partial)
        store_tile(_total(folds, tiles, scale), tiles, 0, COLUMNS)
        _copy(tiles, 0, total, at, count, count)
        if at // TILE % _TILES_IN_FLOAT32 == _TILES_IN_FLOAT32 - 1:
            _settle(partial, sums)
    _settle(partial, sums)


@helper
def _pack_grads(
    grads: np.ndarray, factors: np.ndarray, top: int, bottom: int, packed: np.ndarray
) -> None:
    """Scaled, and in the order of reading: by rows of tiles, and within them by example."""
    (count, height), flat = grads.shape, grads.reshape(-1)
    for first in range(0, count, 8):
        for row in range(top, bottom, ROWS):
            for i in range(first, min(count, first + 8)):
                at, to = i * height + row, (row - top) * count + i * ROWS
                prefetch(flat, at + 8 * height)
                if row + ROWS <= bottom:
                    copy_column(flat, at, packed, to, factors[i])
                else:
                    _copy(flat, at, packed, to, bottom - row, ROWS)
                    copy_column(packed, to, packed, to, factors[i])


@helper
def _pack_inputs(inputs: np.ndarray, start: int, stop: int, packed: np.ndarray) -> None:
    """By columns of tiles, and within them by example."""
    (count, width), flat = inputs.shape, inputs.reshape(-1)
    for i in range(count):
        for column in range(start, stop, COLUMNS):
            at, to = i * width + column, (column - start) * count + i * COLUMNS
            for line in range(0, COLUMNS, LINE):
                prefetch(flat, at + 4 * width + line)
            if column + COLUMNS <= stop:
                copy_row(flat, at, packed, to, f32(1))
            else:
                _copy(flat, at, packed, to, stop - column, COLUMNS)


@kernel
def of_outer(
    grads: np.ndarray,
    inputs: np.ndarray,
    factors: np.ndarray,
    edges: np.ndarray,
    noise: np.ndarray,
    total: np.ndarray,
    scale: f32,
    sums: np.ndarray,
    top: int,
    bottom: int,
) -> None:
    """For G_k = Σ_i factors[i]·grads[i] ⊗ inputs[i] over edges[k] ≤ i < edges[k + 1].

    No G_k is ever written out. It covers the matrix's rows from `top` to `bottom`; `noise` and
    `total` are the whole matrix, flat.
    """
    use_widest_vectors()
    folds, (count, width) = len(edges) - 1, inputs.shape
    tiles, partial = _aligned((folds + 1) * TILE), np.zeros(sums.size * LANES, f32)
    left = _aligned(count * (bottom - top + ROWS))
    _pack_grads(grads, factors, top, bottom, left)
    # Each example fetches a line of the noise and of the total for the next tile.
    lines = np.empty(count, np.int64)
    for i in range(count):
        down, across = divmod(i * TILE // count, COLUMNS)
        lines[i] = down * width + across
    panels = -(-width // COLUMNS)
    stretches = -(-panels // max(1, _PACKED // max(1, count * COLUMNS)))
    stretch = -(-panels // stretches) * COLUMNS
    right, done = _aligned(count * stretch), 0
    for start in range(0, width, stretch):
        stop = min(width, start + stretch)
        _pack_inputs(inputs, start, stop, right)
        for row in range(top, bottom, ROWS):
            for column in range(start, stop, COLUMNS):
                at, rows, columns = row * width + column, bottom - row, min(COLUMNS, stop - column)
                whole = rows >= ROWS and columns == COLUMNS
                if whole:
                    store_tile(load_tile(noise, at, width), tiles, folds * TILE, COLUMNS)
                else:
                    for k in range(ROWS):
                        to = folds * TILE + k * COLUMNS
                        _copy(noise, at + k * width, tiles, to, columns * (k < rows), COLUMNS)
                ahead = at + COLUMNS if column + COLUMNS < stop else (row + ROWS) * width + start
                down, across = (row - top) * count, (column - start) * count
                for fold in range(folds):
                    tile = zero_tile()
                    for i in range(edges[fold], edges[fold + 1]):
                        line = lines[np.uint64(i)]
                        prefetch(noise, ahead + line)
                        prefetch(total, ahead + line)
                        tile = add_outer(tile, left, down + i * ROWS, right, across + i * COLUMNS)
                    _take(tile, fold, folds, tiles, partial)
                tile = _total(folds, tiles, scale)
                if whole:
                    store_tile(tile, total, at, width)
                else:
                    store_tile(tile, tiles, 0, COLUMNS)
                    for k in range(min(ROWS, rows)):
                        _copy(tiles, k * COLUMNS, total, at + k * width, columns, columns)
                done += 1
                if done % _TILES_IN_FLOAT32 == 0:
                    _settle(partial, sums)
    _settle(partial, sums)
