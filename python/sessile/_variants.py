"""The variants of a model that has too many to compile at once."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from sessile._locks import make_lock

# Each variant packs weights of its own. A question mostly reads a few integers.
MOST_VARIANTS = 16
MOST_QUESTIONS = 1024

Compiled = TypeVar("Compiled")
Route = tuple[bool, ...]


class Variants(Generic[Compiled]):
    """A tree of small models that each answer one question, with the variants as its leaves."""

    def __init__(self, compile_route: Callable[[Route], tuple[Compiled, bool]]) -> None:
        """`compile_route` also tells whether its result is a question."""
        self._compile_route = compile_route
        self._questions: OrderedDict[Route, Compiled] = OrderedDict()
        self._variants: OrderedDict[Route, Compiled] = OrderedDict()
        self._lock = make_lock()

    def find(self, ask: Callable[[Compiled], bool]) -> Compiled:
        route: Route = ()
        while True:
            with self._lock:
                compiled, is_question = self._at(route)
            if not is_question:
                return compiled
            route += (ask(compiled),)

    def _at(self, route: Route) -> tuple[Compiled, bool]:
        if route not in self._questions and route not in self._variants:
            compiled, is_question = self._compile_route(route)
            (self._questions if is_question else self._variants)[route] = compiled
        is_question = route in self._questions
        kept = self._questions if is_question else self._variants
        kept.move_to_end(route)
        if len(kept) > (MOST_QUESTIONS if is_question else MOST_VARIANTS):
            kept.popitem(last=False)
        return kept[route], is_question
