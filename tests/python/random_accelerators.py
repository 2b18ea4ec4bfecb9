"""Random descriptions, random programs of their instructions, and random graphs for any of them."""

import itertools
import random

import numpy as np

from sessile.isa import Accelerator

SIZE = 4
TILE = f"s32[{SIZE},{SIZE}]"
TILE_BYTES = 4 * SIZE * SIZE
DOT = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"

# The number of operands, and the lines that compute `r` from `p0`, `p1` and so on. T is a tile.
SEMANTICS = {
    "add": (2, "r = T add(p0, p1)"),
    "subtract": (2, "r = T subtract(p0, p1)"),
    "maximum": (2, "r = T maximum(p0, p1)"),
    "negate": (1, "r = T negate(p0)"),
    "square": (1, "r = T multiply(p0, p0)"),
    "product": (2, f"r = T dot(p0, p1), {DOT}"),
    "product_add": (3, f"d = T dot(p0, p1), {DOT}\nr = T add(d, p2)"),
    "crossed": (2, "r = T dot(p0, p1), lhs_contracting_dims={0}, rhs_contracting_dims={1}"),
    "flip_xor": (2, "f = T reverse(p0), dimensions={0}\nr = T xor(f, p1)"),
    "symmetric": (1, "t = T transpose(p0), dimensions={1,0}\nr = T add(t, p0)"),
    "shift": (
        1,
        "c = s32[] constant(`@c.k`)\nb = T broadcast(c), dimensions={}\nr = T shift_left(p0, b)",
    ),
    "centre": (
        1,
        f"z = s32[] constant(0)\ns = s32[{SIZE}] reduce(p0, z), dimensions={{1}}, to_apply=sum\n"
        "b = T broadcast(s), dimensions={0}\nr = T subtract(p0, b)",
    ),
    "window": (
        1,
        "z = s32[] constant(0)\n"
        "r = T reduce-window(p0, z), window={size=3x2 pad=1_1x0_1}, to_apply=sum",
    ),
    "strided": (
        1,
        "z = s32[] constant(0)\n"
        "r = T reduce-window(p0, z), window={size=3x1 stride=2x1 pad=3_2x0_0}, to_apply=sum",
    ),
    "flagged": (
        2,
        "c = pred[] constant(`@c.k % 2`)\n"
        f"f = pred[{SIZE},{SIZE}] broadcast(c), dimensions={{}}\n"
        "a = T or(p0, p1)\nb = T minimum(p0, p1)\nr = T select(f, a, b)",
    ),
    "shuffle": (
        1,
        f"a = s32[2,2,{SIZE}] reshape(p0)\nb = s32[2,2,{SIZE}] transpose(a), dimensions={{1,0,2}}\n"
        "r = T reshape(b)",
    ),
    # The other result is an output too.
    "pair": (2, "other = T multiply(p0, p1)\nr = T and(other, p0)"),
}
SETTINGS = ("shift", "flagged")
SUM = "sum { a = s32[] parameter(0)\nb = s32[] parameter(1)\nROOT c = s32[] add(a, b) }\n"


def body(name):
    count, lines = SEMANTICS[name]
    parameters = "".join(f"p{k} = T parameter({k})\n" for k in range(count))
    return f"{{\n{parameters}{lines}\n}}\n".replace(" T ", f" {TILE} ")


class RandomUnit:
    """Buffers in a chain from main memory, and some instructions between random ones of them."""

    def __init__(self, seed):
        self.random = choice = random.Random(seed)
        self.unit = Accelerator(f"Unit{seed}")
        self.slots = {f"b{k}": choice.randint(4, 6) for k in range(choice.randint(1, 3))}
        self.spacing = {name: choice.choice([SIZE, SIZE, 2 * SIZE]) for name in self.slots}
        # A tile's columns are a unit, or a dimension after or before the addressed one, or a part
        # of a longer row.
        forms = ["unit", "rows", "columns", "lanes"]
        self.forms = {name: choice.choice(forms) for name in self.slots}
        self.engines = [None, "first", "second"][: choice.randint(1, 3)]
        for name, count in self.slots.items():
            rows = count * self.spacing[name]
            sizes = {"unit": [rows], "columns": [SIZE, rows], "lanes": [rows, 3 * SIZE]}.get(
                self.forms[name], [rows, SIZE]
            )
            self.unit.add_data_model(name, sizes, [SIZE] * (len(sizes) == 1), "s32")
        self.unit.add_initial_state("k", 1)
        self.unit.add_instruction("configure", ["k"], [], cost=1, update=["@s.k = @c.k"])
        self.instructions = {}
        chain = ["d0", *self.slots]
        for near, far in itertools.pairwise(chain):
            self.add(f"{near}_to_{far}", None, [near], far)
            self.add(f"{far}_to_{near}", None, [far], near)
        for name in choice.sample(sorted(SEMANTICS), choice.randint(3, 6)):
            # An operand is at most three moves from any result.
            sources = [choice.choice(chain[1:]) for _ in range(SEMANTICS[name][0])]
            self.add(name, name, sources, choice.choice(chain[1:]))

    def region(self, buffer, start):
        if buffer == "d0":
            return [buffer, [start], [TILE_BYTES]]
        forms = {"unit": [start], "columns": [0, start], "lanes": [start, f"{start}_lane"]}
        starts = forms.get(self.forms[buffer], [start, 0])
        return [buffer, starts, [SIZE] * len(starts)]

    def add(self, name, operation, sources, target):
        choice = self.random
        addresses = [f"a{k}" for k in range(len(sources))]
        is_in_place = operation not in (None, "pair") and sources[-1] == target
        is_in_place = is_in_place and choice.random() < 0.4
        ports = [
            *zip(sources, addresses, strict=True),
            (target, addresses[-1] if is_in_place else "out"),
        ]
        outputs = ports[-1:]
        if operation == "pair":
            outputs.insert(choice.randint(0, 1), (target, "other"))
        every = ports[:-1] + outputs
        lanes = [f"{a}_lane" for b, a in every if self.forms.get(b) == "lanes"]
        uses_register = choice.random() < 0.5
        attributes = ["k"] if operation in SETTINGS and not uses_register else []
        instruction = self.unit.add_instruction(
            name,
            attributes,
            list(dict.fromkeys([*(address for _, address in every), *lanes])),
            cost=choice.randint(0, 9),
            constraints=[f"@a.{a} % {self.spacing[b]} == 0" for b, a in every if b != "d0"],
            engine=choice.choice(self.engines),
        )
        instruction.set_inputs([self.region(buffer, f"@a.{at}") for buffer, at in ports[:-1]])
        instruction.set_outputs([self.region(buffer, f"@a.{at}") for buffer, at in outputs])
        if not is_in_place and choice.random() < 0.5:
            instruction.set_apart([True] * len(sources))
        text = body(operation) if operation else f"{{ p0 = {TILE} parameter(0) }}"
        if operation == "pair":
            results = ", ".join("r" if at == "out" else at for _, at in outputs)
            text = text.removesuffix("}\n") + f"ROOT both = ({TILE}, {TILE}) tuple({results})\n}}"
        instruction.add_semantics(
            SUM + "ENTRY main " + text.replace("@c.", "@s." if uses_register else "@c.")
        )
        self.instructions[name] = operation, ports, attributes, lanes

    def program(self, inputs, length):
        """Valid calls, the HLO of what they store, and the addresses of those results."""
        choice = self.random
        held = {("d0", k * TILE_BYTES): f"x{k}" for k in range(inputs)}
        lines = [f"x{k} = {TILE} parameter({k})" for k in range(inputs)]
        functions, calls, results = [SUM], [], {}
        while len(calls) < length or not results:
            name = choice.choice(sorted(self.instructions))
            operation, ports, attributes, lanes = self.instructions[name]
            filled = [[a for b, a in held if b == buffer] for buffer, _ in ports[:-1]]
            if not all(filled):
                continue
            arguments = {
                a: choice.choice(rows) for (_, a), rows in zip(ports, filled, strict=False)
            }
            operands = [(buffer, arguments[address]) for buffer, address in ports[:-1]]
            target, address = ports[-1]
            if target == "d0":
                arguments[address] = (inputs + len(results)) * TILE_BYTES
            elif address not in arguments:
                rows = [k * self.spacing[target] for k in range(self.slots[target])]
                free = [row for row in rows if (target, row) not in operands]
                arguments[address] = choice.choice(free)
            arguments |= dict.fromkeys(lanes, SIZE)
            value = held[operands[0]]
            if operation:
                amount, value = choice.randint(0, 5), f"v{len(calls)}"
                text = body(operation).replace("`@c.k % 2`", str(amount % 2))
                functions.append(f"f{value} " + text.replace("`@c.k`", str(amount)))
                names = ", ".join(held[operand] for operand in operands)
                lines.append(f"{value} = {TILE} call({names}), to_apply=f{value}")
                if operation == "pair":
                    arguments["other"] = choice.choice([r for r in free if r != arguments[address]])
                    lines.append(f"{value}_other = {TILE} multiply({names})")
                    held[target, arguments["other"]] = f"{value}_other"
                if attributes:
                    arguments["k"] = amount
                elif operation in SETTINGS:
                    calls.append(("configure", {"k": amount}))
            if target == "d0":
                if value.startswith("x") and len(calls) < 10 * length:
                    continue
                results[arguments[address]] = value
            held[target, arguments[address]] = value
            calls.append((name, arguments))
        types = ", ".join([TILE] * len(results))
        lines.append(f"ROOT all = ({types}) tuple({', '.join(results.values())})")
        return (
            calls,
            "".join(functions) + "ENTRY main {\n" + "\n".join(lines) + "\n}",
            list(results),
        )


class RandomGraph:
    """Products of ragged sizes, with views and elementwise operations between them."""

    def __init__(self, seed, element, sums, largest):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.element, self.sums, self.largest = element, sums, largest
        self.lines, self.inputs, self.values = [], [], []
        self.products = 0
        results = [self.result() for _ in range(self.random.choice([1, 1, 2]))]
        types = ", ".join(self.type(*value[1:]) for value in results)
        self.lines.append(f"ROOT all = ({types}) tuple({', '.join(name for name, *_ in results)})")
        self.text = "ENTRY main {\n" + "\n".join(self.lines) + "\n}"

    @staticmethod
    def type(element, shape):
        return f"{element}[{','.join(map(str, shape))}]"

    def emit(self, element, shape, operation, *operands, rest=""):
        name = f"v{len(self.lines)}"
        listed = ", ".join(each[0] if isinstance(each, tuple) else str(each) for each in operands)
        self.lines.append(f"{name} = {self.type(element, shape)} {operation}({listed}){rest}")
        return name, element, tuple(shape)

    def size(self):
        return self.random.choice(
            [self.random.randint(2, self.largest), 16, 32, self.random.randint(2, 6)]
        )

    def parameter(self, element, shape):
        types = {"s8": np.int8, "s32": np.int32, "bf16": "bfloat16"}
        bound = {"s8": 128, "s32": 1000, "bf16": 2}[element]
        self.inputs.append(self.numbers.integers(-bound, bound, shape).astype(types[element]))
        return self.emit(element, shape, "parameter", len(self.inputs) - 1)

    def filled(self, element, shape, number):
        scalar = self.emit(element, (), "constant", number)
        return self.emit(element, shape, "broadcast", scalar, rest=", dimensions={}")

    def transposed(self, value):
        _, element, shape = value
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        rest = f", dimensions={{{','.join(map(str, order))}}}"
        return self.emit(element, [shape[k] for k in order], "transpose", value, rest=rest)

    def operand(self, shape, depth):
        kind = self.random.random()
        same = [value for value in self.values if value[2] == shape]
        if same and kind < 0.3:
            return self.random.choice(same)
        if kind < 0.15:
            value = self.transposed(self.operand((*shape[:-2], shape[-1], shape[-2]), depth))
        elif kind < 0.25:
            step, start = self.random.choice([1, 1, 2]), self.random.randint(0, 3)
            larger = self.operand((*shape[:-2], start + step * shape[-2], shape[-1] + 2), depth)
            ranges = [f"[0:{size}]" for size in shape[:-2]]
            ranges += [f"[{start}:{larger[2][-2]}:{step}]", f"[1:{shape[-1] + 1}]"]
            value = self.emit(
                self.element, shape, "slice", larger, rest=f", slice={{{','.join(ranges)}}}"
            )
        elif kind < 0.3 and shape[-2] > 1:
            cut = self.random.randint(1, shape[-2] - 1)
            parts = [
                self.operand((*shape[:-2], n, shape[-1]), depth) for n in (cut, shape[-2] - cut)
            ]
            value = self.emit(
                self.element,
                shape,
                "concatenate",
                *parts,
                rest=f", dimensions={{{len(shape) - 2}}}",
            )
        elif kind < 0.35:
            value = self.emit(
                self.element, shape, "reshape", self.parameter(self.element, [int(np.prod(shape))])
            )
        elif kind < 0.65 and depth > 0:
            value = self.narrowed(self.product(shape, depth - 1))
        else:
            value = self.parameter(self.element, shape)
        self.values.append(value)
        return value

    def product(self, shape, depth):
        inner, rank = self.size(), len(shape)
        left = self.operand((*shape[:-1], inner), depth)
        right = self.operand((*shape[:-2], inner, shape[-1]), depth)
        rest = f", lhs_contracting_dims={{{rank - 1}}}, rhs_contracting_dims={{{rank - 2}}}"
        rest += ", lhs_batch_dims={0}, rhs_batch_dims={0}" * (rank == 3)
        value = self.emit(self.sums, shape, "dot", left, right, rest=rest)
        self.products += 1
        if self.random.random() < 0.4:
            axis = self.random.choice([rank - 1, rank - 1, rank - 2])
            bias = self.parameter(self.sums, [shape[axis]])
            bias = self.emit(self.sums, shape, "broadcast", bias, rest=f", dimensions={{{axis}}}")
            value = self.emit(self.sums, shape, "add", *self.random.sample([value, bias], 2))
        if self.random.random() < 0.2:
            value = self.emit(self.sums, shape, "add", value, self.parameter(self.sums, shape))
        return value

    def narrowed(self, value):
        shape = value[2]
        if self.sums == self.element:
            return self.emit(self.sums, shape, "divide", value, self.filled(self.sums, shape, 4))
        element = self.sums
        if self.random.random() < 0.7:
            element, value = "f32", self.emit("f32", shape, "convert", value)
            scale = self.filled("f32", shape, self.random.choice([0.003, 0.001, 2**-9]))
            value = self.emit(
                "f32",
                shape,
                "round_nearest_even",
                self.emit("f32", shape, "multiply", value, scale),
            )
        bounds = [
            self.filled(element, shape, n) for n in (self.random.choice([-128, -128, 0, -5]), 127)
        ]
        return self.emit(
            self.element,
            shape,
            "convert",
            self.emit(element, shape, "clamp", bounds[0], value, bounds[1]),
        )

    def result(self):
        rows = self.random.choice([self.size(), self.size(), 1])
        value = self.product((*self.random.choice([(), (), (2,)]), rows, self.size()), 2)
        if self.random.random() < 0.5:
            value = self.narrowed(value)
        return self.transposed(value) if self.random.random() < 0.2 else value
