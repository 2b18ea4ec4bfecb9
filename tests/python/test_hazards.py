import pytest

import sessile
from hazards import CASES
from support import assert_same


@pytest.mark.parametrize("name", CASES)
def test_hazard(name):
    case = CASES[name]()
    outputs = sessile.compile(case.model).run(case.feeds)
    assert_same(outputs, case.expected, case.rtol, case.atol)
