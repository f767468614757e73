"""A record compares, hashes and prints like a frozen dataclass."""

from dataclasses import field, replace

from partialout.records import record


@record()
class Point:
    x: int
    y: int
    label: str = field(default="", compare=False, repr=False)


@record(eq=False)
class Handle:
    name: str


def test_record_compares_and_hashes_by_its_compared_fields():
    point = Point(1, 2, "a")
    assert len({point, Point(1, 2, "b"), replace(point, y=3)}) == 2
    assert point != (1, 2)
    assert repr(point) == "Point(x=1, y=2)"


def test_record_without_eq_compares_by_identity():
    assert len({Handle("a"), Handle("a")}) == 2
