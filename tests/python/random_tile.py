"""Seeded random Tile contractions, and their meaning worked out tuple by tuple."""

import itertools
import os
import random
from dataclasses import dataclass

import numpy as np

REACH = 26
"""No index of a valid tuple is further from zero. `tuples` checks that."""
NAMES = "ijk"


def seeds(usual):
    """SESSILE_TEST_SEEDS asks for more, as it does of the C++ tests."""
    return range(int(os.environ.get("SESSILE_TEST_SEEDS", usual)))


@dataclass
class Index:
    coefficients: tuple[int, ...]
    offset: int
    divisor: int

    def __str__(self):
        terms = [f"{c} * {name}" for c, name in zip(self.coefficients, NAMES, strict=False) if c]
        text = " + ".join([*terms, str(self.offset)]).replace("+ -", "- ").replace("1 * ", "")
        return text if self.divisor == 1 else f"({text}) / {self.divisor}"

    def at(self, points, size):
        """Its values, and where they are whole and in [0, size)."""
        value, rest = divmod(points @ self.coefficients + self.offset, self.divisor)
        return value, (rest == 0) & (value >= 0) & (value < size)


class Contraction:
    def __init__(self, seed, aggregations="+++*><=", combinations=("", "*", "*", "+", "==", "?")):
        self.random = draw = random.Random(seed)
        self.count = draw.randint(1, 3)
        self.aggregation, self.combination = draw.choice(aggregations), draw.choice(combinations)
        tensors = {"": 1, "?": 3}.get(self.combination, 2)
        self.output = self.access(draw.randint(0, 2), 7)
        self.accesses = [self.access(draw.randint(1, 3), 5) for _ in range(tensors)]
        self.constraints = self.access(draw.choice([0, 0, 1, 2]), 4)
        self.has_default = draw.random() < 0.2

    def access(self, rank, largest):
        return [(self.index(), self.random.randint(1, largest)) for _ in range(rank)]

    def index(self):
        draw = self.random
        coefficients = [0] * self.count
        coefficients[draw.randrange(self.count)] = 1
        if draw.random() < 0.55:
            return Index(tuple(coefficients), 0, 1)
        for _ in range(draw.randint(1, 2)):
            coefficients[draw.randrange(self.count)] = draw.choice([-2, -1, 1, 1, 2, 3])
        return Index(tuple(coefficients), draw.randint(-2, 2), draw.choice([1, 1, 1, 1, 2, 3]))

    @property
    def ranges(self):
        return [*self.output, *itertools.chain(*self.accesses), *self.constraints]

    @property
    def shapes(self):
        accesses = [*self.accesses, self.output] if self.has_default else self.accesses
        return [tuple(size for _, size in access) for access in accesses]

    @property
    def names(self):
        return [*"ABC"[: len(self.accesses)], *"D"[: self.has_default]]

    @property
    def text(self):
        def listed(access, part):
            return ", ".join(str(pair[part]) for pair in access)

        reads = [
            f"{name}[{listed(each, 0)}]" for name, each in zip("ABC", self.accesses, strict=False)
        ]
        forms = {"": "{}", "?": "{} == {} ? {}"}
        value = forms.get(self.combination, f"{{}} {self.combination} {{}}").format(*reads)
        left = f"{listed(self.output, 0)} : {listed(self.output, 1)}" if self.output else ""
        rest = "".join(f", {index} < {size}" for index, size in self.constraints)
        rest += " default D" if self.has_default else ""
        statement = f"O[{left}] = {self.aggregation}({value}){rest};"
        return f"function ({', '.join(self.names)}) -> (O) {{ {statement} }}"

    def used(self):
        matrix = np.array([index.coefficients for index, _ in self.ranges])
        return matrix, matrix.any(axis=0)

    def is_bounded(self):
        matrix, used = self.used()
        return np.linalg.matrix_rank(matrix) == used.sum()

    def tuples(self):
        """For each valid tuple, the place of the output and those of the accesses."""
        axes = [np.arange(-REACH, REACH + 1) if used else [0] for used in self.used()[1]]
        points = np.stack(np.meshgrid(*axes), -1).reshape(-1, self.count)
        for index, size in self.ranges:
            points = points[index.at(points, size)[1]]
        if np.abs(points).max(initial=0) > REACH - 8:
            return None
        return [
            [
                tuple(index.at(point, size)[0] for index, size in access)
                for access in (self.output, *self.accesses)
            ]
            for point in points
        ]

    def terms(self, arrays):
        """The terms of each element that has any."""
        combine = {
            "": lambda a: a,
            "*": lambda a, b: a * b,
            "+": lambda a, b: a + b,
            "==": lambda a, b: a == b,
            "?": lambda a, b, c: c if a == b else 0,
        }[self.combination]
        terms = {}
        for place, *reads in self.tuples():
            values = [array[read] for array, read in zip(arrays, reads, strict=False)]
            terms.setdefault(place, []).append(combine(*values))
        return terms

    def evaluate(self, arrays):
        """Nothing if an element is assigned twice."""
        aggregate = {"+": np.sum, "*": np.prod, ">": np.max, "<": np.min, "=": np.sum}[
            self.aggregation
        ]
        shape = [size for _, size in self.output]
        result = np.array(arrays[-1], np.float64) if self.has_default else np.zeros(shape)
        for place, terms in self.terms(arrays).items():
            if self.aggregation == "=" and len(terms) > 1:
                return None
            result[place] = aggregate(np.array(terms, np.float64))
        return result
