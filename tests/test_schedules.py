import math

import pytest

from itgen import InputError, schedules


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ({"kind": "constant", "value": 2}, [2, 2, 2, 2, 2]),
        ({"kind": "polynomial", "scale": 6}, [6, 3, 2, 1.5, 1.2]),
        (
            {"kind": "polynomial", "scale": 36, "power": 2, "offset": 1, "floor": 2},
            [9, 4, 2.25, 2, 2],
        ),
        ({"kind": "exponential", "start": 8, "decay": 0.5, "floor": 1}, [8, 4, 2, 1, 1]),
        ({"kind": "staircase", "start": 8, "decay": 0.25, "every": 2, "floor": 1}, [8, 8, 2, 2, 1]),
        ({"kind": "cosine", "start": 5, "floor": 1}, [5, 4, 2, 1, 1]),
        ({"kind": "cyclical", "start": 4, "period": 3}, [4, 3, 1, 4, 3]),
        ({"kind": "piecewise", "boundaries": [1, 3], "values": [3, 2, 1]}, [3, 2, 2, 1, 1]),
        (
            {"kind": "warmup", "steps": 2, "schedule": {"kind": "cosine", "start": 4}},
            [2, 3, 1, 0, 0],
        ),
    ],
)
def test_first_values(setting, expected):
    schedule = schedules.from_config("lr", setting, steps=3)
    assert [schedule(step) for step in range(1, 6)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        (math.nan, "finite"),
        ({"kind": "cosin"}, "one of"),
        ({"kind": "from_lr"}, "one of"),
        ({"kind": "cosine"}, "needs 'start'"),
        ({"kind": "cosine", "start": 1, "flor": 0}, "no key 'flor'"),
        ({"kind": "exponential", "start": 1, "decay": 2}, "at most 1"),
        ({"kind": "piecewise", "boundaries": [3, 1], "values": [1, 1, 1]}, "increasing"),
    ],
)
def test_bad_schedules_name_their_fault(setting, cause):
    with pytest.raises(InputError, match=cause):
        schedules.from_config("lr", setting, steps=3)


def test_arguments_may_be_positional_in_the_documented_order():
    assert schedules.Exponential(1.0, 0.5, 0.3)(2) == 0.5
    assert schedules.Staircase(1, 0.5, 10) == schedules.Staircase(start=1, decay=0.5, every=10)
