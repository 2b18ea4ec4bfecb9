"""Kernels as a programmer would write them for each description, to compare cycles with.

Tiles take turns in rings of slots, so transfers run ahead of arithmetic as far as there is room,
and a tile that is still on chip is not loaded again. `quickest` tries every choice of a kernel.
"""

import itertools
import struct
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from sessile.isa import Accelerator, generate_oracle

LEFT, RIGHT, RESULT, BIAS = 0, 1 << 24, 2 << 24, 3 << 24
MEMORY_BYTES = 4 << 24

Sizes = tuple[int, int, int]
Span = tuple[int, int]
Write = Callable[[Any], None]


def spans(size: int, tile: int) -> list[Span]:
    """The start and the extent of each."""
    return [(start, min(tile, size - start)) for start in range(0, size, tile)]


def blocks(items: list[Span], count: int) -> list[list[Span]]:
    return [items[start : start + count] for start in range(0, len(items), count)]


class Ring:
    """Slots that are filled in turn."""

    def __init__(self, first: int, count: int, pitch: int, fill: Callable[..., None]) -> None:
        self._addresses = [first + pitch * slot for slot in range(count)]
        self._fill, self._turn = fill, 0
        self._held: dict[Hashable, int] = {}

    def __call__(self, *tile: Any) -> int:
        if tile not in self._held:
            if len(self._held) == len(self._addresses):
                del self._held[next(iter(self._held))]
            self._held[tile] = self._addresses[self._turn % len(self._addresses)]
            self._turn += 1
            self._fill(self._held[tile], *tile)
        return self._held[tile]


def chosen(write: Callable[..., None], *choice: Any) -> Write:
    return lambda api: write(api, *choice)


def nothing(*_: Any) -> None:
    pass


class Steps(NamedTuple):
    left: Ring
    right: Ring
    sums: Ring
    multiply: Callable[..., None]
    """Takes the addresses of the sums and the factors, and the spans of rows, depth and columns."""
    store: Callable[..., None]


def blocked_product(sizes: Sizes, tile: Sizes, block: Span, steps: Steps) -> None:
    """A block of sums stays on chip while the factors pass."""
    rows, inner, columns = map(spans, sizes, tile)
    for row_block, column_block in itertools.product(*map(blocks, (rows, columns), block)):
        for k, j, i in itertools.product(inner, column_block, row_block):
            sums = steps.sums(i, j)
            steps.multiply(sums, steps.left(i, k), steps.right(k, j), i, k, j)
            if k == inner[-1]:
                steps.store(sums, i, j)


def block_shapes(sizes: Sizes, tile: Sizes, most: int) -> list[Span]:
    """Those that fill all of the room for sums, half of it, or little."""
    rows, _, columns = (len(spans(*each)) for each in zip(sizes, tile, strict=True))
    heights = {-(-rows // parts) for parts in (1, 2, 3)} | {1, 2, 3, 4, 6, 8, 16, 32}
    shapes = {
        (min(height, rows), min(room // height, columns))
        for room in (most, most // 2, 1)
        for height in heights
        if height <= room
    }
    return sorted(shapes)


def gemmini_product(sizes: Sizes, scale: float | None = None) -> Iterator[Write]:
    """With a scale, it also adds a bias and gives bytes."""
    _, depth, width = sizes
    result_bytes = 4 if scale is None else 1

    def write(api: Any, block: Span, left_slots: int) -> None:
        api.config_mvin(stride=depth)
        api.config_mvin2(stride=width)
        api.config_mvout(stride=result_bytes * width)
        if scale is not None:
            api.config_ex(scale=struct.unpack("I", struct.pack("f", scale))[0], relu=1)

        def load_left(row: int, i: Span, k: Span) -> None:
            api.mvin(rows=i[1], columns=k[1], address=LEFT + i[0] * depth + k[0], row=row)

        def load_right(row: int, k: Span, j: Span) -> None:
            api.mvin2(rows=k[1], columns=j[1], address=RIGHT + k[0] * width + j[0], row=row)

        def load_bias(row: int, i: Span, j: Span) -> None:
            api.mvin3(rows=i[1], columns=j[1], address=BIAS + 4 * j[0], row=row)

        array = Ring(0, 1, 0, lambda _, at, k, j: api.preload(rows=k[1], columns=j[1], weights=at))

        def multiply(sums: int, left: int, right: int, i: Span, k: Span, j: Span) -> None:
            array(right, k, j)
            compute = api.compute if k[0] == 0 and scale is None else api.compute_accumulate
            compute(rows=i[1], columns=j[1], depth=k[1], left=left, sums=sums)

        def store(row: int, i: Span, j: Span) -> None:
            address = RESULT + result_bytes * (i[0] * width + j[0])
            move = api.mvout_sums if scale is None else api.mvout_scaled
            move(rows=i[1], columns=j[1], address=address, row=row)

        left = Ring(0, left_slots, 16, load_left)
        right = Ring(16 * left_slots, 1024 - left_slots, 16, load_right)
        sums = Ring(0, 64, 16, nothing if scale is None else load_bias)
        blocked_product(sizes, (16, 16, 16), block, Steps(left, right, sums, multiply, store))

    for block in block_shapes(sizes, (16, 16, 16), 64):
        # The left factor has room for two steps, or for all of the block's rows.
        for slots in {2 * block[0], min(block[0] * (-(-depth // 16) + 1), 960)}:
            yield chosen(write, block, slots)


def amx_product(sizes: Sizes) -> Iterator[Write]:
    """Sizes are whole tiles, and the right factor is in AMX's order of fours."""
    _, depth, width = sizes

    def write(api: Any, block: Span, left_slots: int, sum_slots: int) -> None:
        def load_left(tile: int, i: Span, k: Span) -> None:
            api.tileloadd(tile=tile, address=LEFT + i[0] * depth + k[0], stride=depth)

        def load_right(tile: int, k: Span, j: Span) -> None:
            api.tileloadd(tile=tile, address=RIGHT + k[0] * width + 4 * j[0], stride=4 * width)

        def store(tile: int, i: Span, j: Span) -> None:
            api.tilestored(tile=tile, address=RESULT + 4 * (i[0] * width + j[0]), stride=4 * width)

        steps = Steps(
            Ring(sum_slots, left_slots, 1, load_left),
            Ring(sum_slots + left_slots, 8 - sum_slots - left_slots, 1, load_right),
            Ring(0, sum_slots, 1, lambda tile, *_: api.tilezero(tile=tile)),
            lambda sums, left, right, *_: api.tdpbssd(tile=sums, left=left, right=right),
            store,
        )
        blocked_product(sizes, (16, 64, 16), block, steps)

    for choice in (((2, 2), 2, 4), ((1, 2), 2, 4), ((2, 1), 2, 4), ((1, 1), 3, 2), ((1, 3), 2, 4)):
        yield chosen(write, *choice)


def vnni_product(sizes: Sizes) -> Iterator[Write]:
    """As for AMX. The left factor is unsigned."""
    _, depth, width = sizes

    def write(api: Any, block: Span) -> None:
        def load_left(zmm: int, i: Span, k: Span) -> None:
            api.vpbroadcastd(zmm=zmm, address=LEFT + i[0] * depth + k[0])

        def load_right(zmm: int, k: Span, j: Span) -> None:
            api.vmovdqu32_load(zmm=zmm, address=RIGHT + k[0] * width + 4 * j[0])

        def store(zmm: int, i: Span, j: Span) -> None:
            api.vmovdqu32_store(zmm=zmm, address=RESULT + 4 * (i[0] * width + j[0]))

        steps = Steps(
            Ring(20, 8, 1, load_left),
            Ring(28, 4, 1, load_right),
            Ring(0, 20, 1, lambda zmm, *_: api.vpxord_self(zmm=zmm)),
            lambda sums, left, right, *_: api.vpdpbusd(zmm=sums, left=left, right=right),
            store,
        )
        blocked_product(sizes, (1, 4, 16), block, steps)

    for block in ((4, 4), (4, 2), (8, 2), (5, 4)):
        yield chosen(write, block)


def tpu_product(sizes: Sizes) -> Iterator[Write]:
    """The depth and the columns are multiples of 256."""
    _, depth, width = sizes

    def write(api: Any, rows: int, block: Span) -> None:
        def load_left(row: int, i: Span, k: Span) -> None:
            address = LEFT + i[0] * depth + k[0]
            api.read_host_memory(rows=i[1], address=address, stride=depth, row=row)

        def load_right(slot: int, k: Span, j: Span) -> None:
            api.read_weights(address=RIGHT + k[0] * width + j[0], stride=width, slot=slot)

        def multiply(sums: int, left: int, right: int, i: Span, k: Span, _: Span) -> None:
            call = api.matrix_multiply_accumulate if k[0] else api.matrix_multiply
            call(rows=i[1], row=left, slot=right, sums=sums)

        def store(sums: int, i: Span, j: Span) -> None:
            address = RESULT + 4 * (i[0] * width + j[0])
            api.write_sums(rows=i[1], address=address, stride=4 * width, sums=sums)

        left, right = Ring(0, (96 << 10) // rows, rows, load_left), Ring(0, 4, 1, load_right)
        sums = Ring(0, 4096 // rows, rows, nothing)
        blocked_product(sizes, (rows, 256, 256), block, Steps(left, right, sums, multiply, store))

    for rows in (64, 128, 256, 512, 1024):
        for block in block_shapes(sizes, (rows, 256, 256), 4096 // rows):
            yield chosen(write, rows, block)


def matrix_vector_product(sizes: Sizes) -> Iterator[Write]:
    """A tile is several times as wide as the array, which makes transfers fewer."""
    _, depth, width = sizes

    def write(api: Any, tile: Sizes, block: Span, left_slots: int) -> None:
        def move(call: Any, base: int, stride: int, rows: Span, columns: Span, **at: int) -> None:
            address = base + 4 * (rows[0] * stride + columns[0])
            call(m=rows[1], n=columns[1], address=address, stride=4 * stride, **at)

        def load_left(row: int, i: Span, k: Span) -> None:
            move(api.load, LEFT, depth, i, k, to=row, to_lane=0)

        def load_right(row: int, k: Span, j: Span) -> None:
            for start, count in spans(k[1], 32):
                move(api.load, RIGHT, width, (k[0] + start, count), j, to=row + start, to_lane=0)

        def multiply(sums: int, left: int, right: int, i: Span, k: Span, j: Span) -> None:
            for (inner, d), (lane, n) in itertools.product(spans(k[1], 32), spans(j[1], 32)):
                (api.matmul_add if k[0] + inner else api.matmul)(
                    m=i[1], n=n, k=d, x=left, x_lane=inner, y=right + inner, y_lane=lane,
                    to=sums, to_lane=lane,
                )  # fmt: skip

        sum_slots = block[0] * block[1] + 1
        first_right = 32 * (sum_slots + left_slots)
        steps = Steps(
            Ring(32 * sum_slots, left_slots, 32, load_left),
            Ring(first_right, (1024 - first_right) // tile[1], tile[1], load_right),
            Ring(0, sum_slots, 32, nothing),
            multiply,
            lambda row, i, j: move(api.store, RESULT, width, i, j, x=row, x_lane=0),
        )
        blocked_product(sizes, tile, block, steps)

    for inner, columns, rows in itertools.product((64, 128, 256), (64, 128, 256), (1, 2, 4, 6, 8)):
        for slots in (rows + 1, 2 * rows):
            if 32 * (rows + 1 + slots) + inner <= 1024:
                choice = (32, inner, columns), (rows, 1), slots
                yield chosen(write, *choice)


def partitioned_product(sizes: Sizes) -> Iterator[Write]:
    """The left factor is transposed on chip, through the last two banks."""
    _, depth, width = sizes

    def write(api: Any, columns: int, block: Span, left_slots: int) -> None:
        def move(call: Any, base: int, stride: int, rows: Span, across: Span, **at: int) -> None:
            address = base + 4 * (rows[0] * stride + across[0])
            call(p=rows[1], f=across[1], address=address, stride=4 * stride, **at)

        panels = Ring(0, 4, 512, lambda to, i, k: move(api.load, LEFT, depth, i, k, to=to))
        banks, results = Ring(6, 2, 1, nothing), Ring(2048, 2, 512, nothing)

        def load_left(to: int, i: Span, k: Span) -> None:
            panel = panels(i, spans(depth, 512)[k[0] // 512])
            api.transpose(p=k[1], f=i[1], x=panel + k[0] % 512, bank=banks(i, k))
            api.evict(p=k[1], f=i[1], bank=banks(i, k), to=to)

        def multiply(bank: int, left: int, right: int, i: Span, k: Span, j: Span) -> None:
            call = api.matmul_add if k[0] else api.matmul
            call(p=i[1], f=j[1], k=k[1], x=left, y=right, bank=bank)

        def store(bank: int, i: Span, j: Span) -> None:
            api.evict(p=i[1], f=j[1], bank=bank, to=results(i, j))
            move(api.store, RESULT, width, i, j, x=results(i, j))

        first_right = 3072 + 128 * left_slots
        steps = Steps(
            Ring(3072, left_slots, 128, load_left),
            Ring(
                first_right,
                (16384 - first_right) // columns,
                columns,
                lambda to, k, j: move(api.load, RIGHT, width, k, j, to=to),
            ),
            Ring(0, 6, 1, nothing),
            multiply,
            store,
        )
        blocked_product(sizes, (128, 128, columns), block, steps)

    for choice in itertools.product((128, 256, 512), ((1, 1), (2, 1), (4, 1), (2, 2)), (16, 64)):
        yield chosen(write, *choice)


def outer_product(sizes: Sizes) -> Iterator[Write]:
    """The rows and the columns are multiples of 16, and the left factor is given transposed."""
    height, _, width = sizes

    def write(api: Any, block: Span) -> None:
        def store(tile: int, i: Span, j: Span) -> None:
            api.store(tile=tile, address=RESULT + 4 * (i[0] * width + j[0]), stride=4 * width)

        def load(to: int, base: int, start: int) -> None:
            api.load(address=base + 4 * start, to=to)

        steps = Steps(
            Ring(0, 16, 1, lambda to, i, k: load(to, LEFT, k[0] * height + i[0])),
            Ring(16, 16, 1, lambda to, k, j: load(to, RIGHT, k[0] * width + j[0])),
            Ring(0, 4, 1, lambda tile, *_: api.zero(tile=tile)),
            lambda sums, left, right, *_: api.outer_add(x=left, y=right, tile=sums),
            store,
        )
        blocked_product(sizes, (16, 1, 16), block, steps)

    for block in ((2, 2), (1, 2), (1, 3)):
        yield chosen(write, block)


def reordering_product(sizes: Sizes) -> Iterator[Write]:
    """Whole rows are loaded and stored. The depth and the columns are multiples of 16."""
    height, depth, width = sizes
    inner, columns = depth // 16, width // 16

    def write(api: Any, rows: int) -> None:
        def load_right(to: int, k: int) -> None:
            api.load(n=width, address=RIGHT + 16 * k * width, x=to)
            api.reorder(outer=16, inner=columns, x=to, to=to)

        def load_left(to: int, i: Span) -> None:
            api.load(n=i[1] * inner, address=LEFT + i[0] * depth, x=to)
            api.reorder(outer=i[1], inner=inner, x=to, to=to)

        left = Ring(0, 2, 1024, load_left)
        right = Ring(2048, 6144 // width, width, load_right)
        sums = Ring(0, 1024 // (rows * columns), rows * columns, nothing)
        for i in spans(height, rows):
            for k, j in itertools.product(range(inner), range(columns)):
                (api.matmul_add if k else api.matmul)(
                    n=i[1], x=left(i) + k * i[1], y=right(k) + 16 * j, to=sums(i) + j * i[1]
                )
            # Before the sums are reordered, since one engine does both.
            if i[0] + rows < height:
                left(spans(height, rows)[i[0] // rows + 1])
            api.reorder_sums(outer=columns, inner=i[1], x=sums(i), to=sums(i))
            api.store_sums(n=i[1] * columns, to=sums(i), address=RESULT + 4 * i[0] * width)

    for rows in (16, 32, 64, 128, 256):
        if rows * max(inner, columns) <= 1024:
            yield chosen(write, rows)


def convolution(side: int, channels: int, filters: int) -> Iterator[Write]:
    """For the convolver, with a 3 by 3 window and no padding. `side` is the result's."""
    line = 4 * (side + 2) * channels

    def write(api: Any, rows: int) -> None:
        def load_image(to: int, i: Span, j: Span, c: Span) -> None:
            address = LEFT + i[0] * line + 4 * (j[0] * channels + c[0])
            steps = {"line": line, "pixel": 4 * channels, "channel": 4}
            api.load(h=i[1] + 2, w=j[1] + 2, k=c[1], address=address, to=to, **steps)

        def load_weights(to: int, c: Span, k: Span) -> None:
            pixel, address = 4 * channels * filters, RIGHT + 4 * (c[0] * filters + k[0])
            steps = {"line": 3 * pixel, "pixel": pixel, "depth": 4 * filters, "kernel": 4}
            api.load_weights(r=3, c=c[1], k=k[1], address=address, to=to, **steps)

        across = min(side, 32)
        taken, given = 32 * (rows + 2) * (across + 2), 32 * rows * across
        image = Ring(0, (1 << 16) // taken, taken, load_image)
        weights = Ring(0, 3, 9 * 32 * 32, load_weights)
        sums = Ring(0, (1 << 15) // given, given, nothing)
        for k, i, j in itertools.product(spans(filters, 32), spans(side, rows), spans(side, 32)):
            size = {"h": i[1], "w": j[1], "k": k[1]}
            for c in spans(channels, 32):
                at = {"y": weights(c, k), "x": image(i, j, c), "to": sums(i, j, k)}
                (api.conv_add if c[0] else api.conv)(**size, r=3, c=c[1], s=1, p=0, **at)
            address = RESULT + 4 * ((i[0] * side + j[0]) * filters + k[0])
            steps = {"line": 4 * side * filters, "pixel": 4 * filters, "channel": 4}
            api.store(**size, x=sums(i, j, k), address=address, **steps)

    for rows in (2, 4, 8, 16):
        yield chosen(write, rows)


def short_vector_multiply(height: int, width: int) -> Iterator[Write]:
    """For groups of eight rows, of which the height is a multiple."""

    def write(api: Any) -> None:
        length = Ring(0, 1, 0, lambda _, n: api.set_length(n=n))
        tiles = itertools.product(spans(width, 8), range(0, height, 8))
        for turn, ((j, n), i) in enumerate(tiles):
            if n != 8 or j > 0:
                length(n)
            x, offset = 16 * (turn % 4), 4 * (i * width + j)
            api.load(address=LEFT + offset, stride=4 * width, to=x)
            api.load(address=RIGHT + offset, stride=4 * width, to=x + 8)
            api.multiply(x=x, y=x + 8, to=x)
            api.store(x=x, address=RESULT + offset, stride=4 * width)

    yield write


def attention(length: int, width: int) -> Iterator[Write]:
    """Fused, a block of queries at a time. The values lie at `BIAS`, and the length is at most 512.

    The scores of the next block come before the last product of this one, which must wait.
    """

    def write(api: Any, rows: int) -> None:
        stride = 2 * width
        queries = Ring(
            1024,
            2,
            2 * rows,
            lambda row, i: api.load(
                rows=i[1], columns=width, address=LEFT + i[0] * stride, stride=stride, row=row
            ),
        )
        results = Ring(1024 + 4 * rows, 2, rows, nothing)

        def weigh(i: Span) -> None:
            size, query = {"rows": i[1], "columns": length}, queries(i)
            scores = query + rows
            api.matmul(**size, depth=width, left=query, right=0, result=scores)
            api.row_maximum(**size, left=scores, result=query)
            api.subtract_rows(**size, left=scores, right=query, result=scores)
            api.exponential(**size, left=scores, result=scores)
            api.row_sum(**size, left=scores, result=query)
            api.divide_rows(**size, left=scores, right=query, result=scores)

        parts = spans(length, rows)
        api.load_transposed(rows=width, columns=length, address=RIGHT, stride=stride, row=0)
        weigh(parts[0])
        api.load(rows=length, columns=width, address=BIAS, stride=stride, row=512)
        for i, following in itertools.zip_longest(parts, parts[1:]):
            if following:
                weigh(following)
            size = {"rows": i[1], "columns": width}
            api.matmul(**size, depth=length, left=queries(i) + rows, right=512, result=results(i))
            api.store(**size, address=RESULT + i[0] * stride, stride=stride, row=results(i))

    for rows in (16, 32, 64, 128):
        yield chosen(write, rows)


def quickest(accelerator: Accelerator, choices: Iterator[Write]) -> tuple[int, Write]:
    """The fewest cycles, and the choice that takes them."""
    oracle = generate_oracle(accelerator)

    def cycles(write: Write) -> int:
        counts = oracle.kernel(hbm=MEMORY_BYTES)(lambda: write(oracle.api))("counts")()
        return int(counts["cycles"])

    return min(((cycles(write), write) for write in choices), key=lambda each: each[0])
