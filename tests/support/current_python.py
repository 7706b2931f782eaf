"""A script that uses Python 3.15's features in calls. It exits with 0 if they behave as they do locally."""

# ruff: noqa: RUF013
import abc
import dataclasses
import enum
import functools
import inspect
import sys
import typing
from annotationlib import Format, get_annotations
lazy import colorsys
lazy import wsgiref.headers
lazy import wsgiref.util
lazy from fractions import Fraction as Ratio
lazy from graphlib import TopologicalSorter

lazy import missing_everywhere
lazy import node_only.values
lazy from node_only.values import ANSWER

import farm

if typing.TYPE_CHECKING:
    from decimal import Decimal

UNSET = sentinel("UNSET", repr="<unset>")
LIMITS = frozendict(low=1, unset=UNSET)
UserId = typing.NewType("UserId", int)
OldParameters = typing.ParamSpec("OldParameters")
OldVariable = typing.TypeVar("OldVariable", int, str, default=str)
type Tree[T: int = bool, **P = ...] = T | list[Tree[T]]
type Undefined[*Ts] = tuple[Decimal, *Ts]


class Point(abc.ABC):
    type Coordinate = float
    x: int
    y: Coordinate

    @functools.cached_property
    def norm(self) -> Coordinate:
        return 5.0

    def scale(self, factor: Decimal) -> Point:
        return self


class Node[T: Node, U: (int, str)]:
    parent: T


@dataclasses.dataclass(frozen=True, slots=True)
class Sample[T]:
    value: T
    price: Decimal = None
    tags: list[str] = dataclasses.field(default_factory=list, metadata={"unit": "m"})
    _: dataclasses.KW_ONLY
    marker: object = UNSET
    count: typing.ClassVar[int] = 0


class Pair(typing.NamedTuple):
    left: int
    right: Decimal = None


class Options(typing.TypedDict, total=False):
    depth: int


class Database:
    Connection = int

    def __reduce__(self):
        raise TypeError("an open database cannot be pickled")


database = Database()


class Session:
    connection: database.Connection


class Color(enum.Enum):
    description: str
    RED = 1


def format_price(price: Decimal, order: TopologicalSorter = None) -> str:
    return str(price)


def select_first[T: Point, **P](items: list[T], *args: P.args, **kwargs: P.kwargs) -> T:
    return items[0]


def double(number: int) -> int:
    return 2 * number


double.__annotations__["number"] = float


def create_counter():
    count = 0

    def increment():
        nonlocal count
        count += 1

    return increment, lambda: count


def check_lazy_imports():
    assert colorsys.rgb_to_hsv(0, 0, 0) == (0, 0, 0)
    assert Ratio(2, 4) == 0.5
    assert wsgiref.headers.Headers and wsgiref.util.guess_scheme({}) == "http"
    assert node_only.values.ANSWER == ANSWER == 42
    if ANSWER != 42:
        missing_everywhere.run()


def check_function_annotations():
    assert "graphlib" not in sys.modules
    assert format_price(1) == "1"
    expected = {"price": "Decimal", "order": "TopologicalSorter", "return": "str"}
    assert get_annotations(format_price, format=Format.STRING) == expected
    assert get_annotations(format_price, format=Format.FORWARDREF)["order"].__module__ == "graphlib"
    assert functools.wraps(double)(lambda: 0).__annotations__ == {"number": float, "return": int}
    assert get_annotations(double, format=Format.STRING) == {"number": "float", "return": "int"}


def check_class_annotations():
    assert Point.__annotations__ == {"x": int, "y": Point.Coordinate}
    assert get_annotations(Point.scale, format=Format.FORWARDREF)["return"] is Point
    assert get_annotations(Pair, format=Format.STRING) == {"left": "int", "right": "Decimal"}
    assert typing.get_type_hints(Options) == {"depth": int}
    assert Color.__annotations__ == {"description": str}
    assert Session.__annotations__ == {"connection": int}
    assert Point().norm == 5


def check_type_objects():
    variable, parameters = Tree.__type_params__
    assert Tree.__value__ == variable | list[Tree[variable]]
    assert (variable.__bound__, variable.__default__, type(parameters)) == (int, bool, typing.ParamSpec)
    assert (Undefined.__name__, Undefined.__module__) == ("Undefined", "__main__")
    recursive, constrained = Node.__type_params__
    assert (recursive.__bound__, constrained.__constraints__) == (Node, (int, str))
    assert Node.__annotations__ == {"parent": recursive}
    assert select_first.__annotations__["return"] is select_first.__type_params__[0]
    assert select_first.__type_params__[0].__bound__ is Point
    assert (OldVariable.__default__, OldVariable.__constraints__) == (str, (int, str))
    assert (UserId.__supertype__, OldParameters.__name__) == (int, "OldParameters")


def check_dataclasses():
    sample = dataclasses.replace(Sample[int](1), value=2)
    assert dataclasses.astuple(sample) == (2, None, [], UNSET)
    assert dataclasses.fields(Sample)[0].default is dataclasses.MISSING
    assert Sample(1).tags is not Sample(1).tags
    assert "price: Decimal" in str(inspect.signature(Sample, annotation_format=Format.FORWARDREF))
    assert not hasattr(sample, "__dict__")


def check_sentinels():
    assert LIMITS["unset"] is UNSET
    assert (repr(UNSET), type(LIMITS)) == ("<unset>", frozendict)


def check_class_body_sees_globals():
    class Local:
        marker = UNSET
        owner: UserId

    assert (repr(Local.marker), Local.__annotations__["owner"].__name__) == ("<unset>", "UserId")


def check_shared_cell(counter=create_counter()):  # noqa: B008
    increment, get_count = counter
    increment()
    assert get_count() == 1


def create_definitions():
    type Nested[T: int] = list[Nested[T]]

    @dataclasses.dataclass
    class Remote:
        price: Decimal
        nested: Nested

    return Remote(1, []), Nested


def run_checks(executor):
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            executor.submit(check).result()
    originals = [UNSET, Tree, Undefined, Point, Node, UserId, OldVariable, Color.RED, *Node.__type_params__]
    returned = executor.submit(list, originals).result()
    assert [id(each) for each in returned] == [id(each) for each in originals]
    values = [Sample(1), Pair(1), LIMITS, Tree[int], Node[Node, int]]
    assert executor.submit(list, values).result() == values
    assert executor.submit(lambda: format_price).result()(3) == "3"
    remote, alias = executor.submit(create_definitions).result()
    assert get_annotations(type(remote), format=Format.FORWARDREF)["nested"] is alias
    assert alias.__value__ == list[alias[alias.__type_params__[0]]]
    traceback_text = str(executor.submit(select_first, []).exception().__cause__)
    assert f'File "{__file__}"' in traceback_text and "return items[0]" in traceback_text


if __name__ == "__main__":
    for initializer in (None, create_counter):
        with farm.Executor(1, initializer=initializer, env={"PYTHONPATH": sys.argv[1]}) as executor:
            run_checks(executor)
