"""`--group-by`: reduce axes to one row for each distinct value of some parameters."""

from collections.abc import Collection, Sequence

from farm.errors import InputError
from farm.model import limits
from farm.model.sweep.axes import LIST_SEPARATOR, Axis, TableAxis
from farm.model.sweep.product import Sweep
from farm.model.units import format_size
from farm.model.values import count_bytes, make_unknown_name_error, quote_value


def group_axes(axes: Sequence[Axis], keys: Sequence[str], used_names: Collection[str]) -> TableAxis:
    """Return one row for each distinct value of `keys`, in the order of first occurrence.

    Every other parameter in `used_names` becomes a list parameter, and the rest are dropped.
    """
    names = [name for axis in axes for name in axis.names if name not in axis.list_names]
    keys = [key + "_" if key + "_" in names and key not in names else key for key in keys]
    if unknown_key := next((key for key in keys if key not in names), None):
        raise make_unknown_name_error("parameter", unknown_key, names)
    list_names = [name for name in names if name in used_names and name not in keys]
    selected_names = {*keys, *list_names}
    sweep = Sweep(None, [axis for axis in axes if not selected_names.isdisjoint(axis.names)])
    if len(sweep) > limits.TABLE_ROWS:
        raise InputError(f"up to {limits.TABLE_ROWS:,} points can be grouped, and there are {len(sweep):,}")
    groups: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for row in zip(*map(sweep.iter_column, [*keys, *list_names]), strict=True):
        members = groups.setdefault(row[: len(keys)], [])
        if list_names:
            members.append(row[len(keys) :])
    return TableAxis.from_rows(
        [*keys, *list_names],
        ([*key, *_join_members(key, members)] for key, members in groups.items()),
        list_names,
    )


def _join_members(key: Sequence[str], members: Sequence[Sequence[str]]) -> list[str]:
    """Return the value of each list parameter for the group that has the rows `members`."""
    values = [LIST_SEPARATOR.join(column) for column in zip(*members, strict=True)]
    group = quote_value(",".join(key))
    if any(value.count(LIST_SEPARATOR) >= len(members) for value in values):
        raise InputError(f"a value in the group {group} contains a line break; remove it")
    if count_bytes("".join(values)) > limits.ROW_BYTES:
        raise InputError(
            f"the {len(members):,} rows of the group {group} are over {format_size(limits.ROW_BYTES)}; "
            "use only the keys in the command, and match the group's files with a pattern"
        )
    return values
