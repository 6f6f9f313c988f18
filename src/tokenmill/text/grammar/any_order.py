"""Members in any order, in a grammar whose size is linear in their number.

llguidance's parametric rules carry 64 bits, which record the members that have been written.
"""

from collections.abc import Sequence

from tokenmill.text.grammar.lark import Lark

_BITS = 64


def any_order(
    lark: Lark,
    required: Sequence[str],
    optional: Sequence[str],
    separator: str = "",
    other: str | None = None,
    least: int = 0,
    most: int | None = None,
) -> str:
    """Each required member once, each optional one once at most, and `other` any number of times.

    `least` and `most` bound the number of members, and must be possible to meet.
    Where the bits run out, the last optional members may repeat, and the last required ones keep
    their order among themselves.
    """
    if most == 0 or not (required or optional or other):
        return '""'
    if other and not required and not optional:
        rest = times(f"({separator} {other})", max(least - 1, 0), most and most - 1)
        return lark.rule(f"{other} {rest}") + ("" if least else "?")

    # The highest bits count the members that are not required, if anything bounds their number.
    needed = max(least - len(required), 0)
    room = None if most is None else most - len(required)
    free = _BITS - max(needed, room or 0).bit_length()
    count = f"[{free}:{_BITS}]"
    member, after = lark.declare(), lark.declare()
    choices, ends, used = _required_choices(lark, required, after, free)
    if needed:
        ends.append(f"ge({count}, {needed})")
    # A separator must not be allowed where no member could follow it.
    goes_on = f"not({_all(ends)})"
    if room != 0 and (optional or other):
        spares, has_more = _spare_choices(lark, optional, other, after, range(used, free))
        has_room = f"le({count}, {room - 1})" if room else "true"
        if free < _BITS:
            counted = lark.declare()
            lark.define(counted, " | ".join(spares), is_parametric=True)
            # Under a plain "true", llguidance would take the rule for an alias, and never count.
            spares = [f"{counted}::incr({count}) %if and({has_room}, ge({count}, 0))"]
        choices += spares
        goes_on = f"or({goes_on}, and({has_room}, {has_more}))"
    lark.define(member, " | ".join(choices), is_parametric=True)
    ending = f'"" %if {_all(ends)} | {separator} {member}::_ %if {goes_on}'
    lark.define(after, ending, is_parametric=True)
    return lark.rule(f"{member}::0") + ("" if required or least else "?")


def _spare_choices(
    lark: Lark, optional: Sequence[str], other: str | None, after: str, bits: range
) -> tuple[list[str], str]:
    """The alternatives that are not required, and the condition that one of them is left."""
    choices = [
        f"{lark.rule(item)} {after}::set_bit({bit}) %if bit_clear({bit})"
        for bit, item in zip(bits, optional, strict=False)
    ]
    repeatable = [*optional[len(bits) :], *([other] if other else [])]
    choices += [f"{lark.rule(item)} {after}::_" for item in repeatable]
    if repeatable:
        return choices, "true"
    return choices, f"not(is_ones([{bits.start}:{bits.start + len(optional)}]))"


def _required_choices(
    lark: Lark, required: Sequence[str], after: str, free: int
) -> tuple[list[str], list[str], int]:
    """The alternatives, the conditions that all have been written, and the bits used."""
    width = 0 if len(required) <= free else len(required).bit_length()
    tracked, queued = required[: free - width], required[free - width :]
    choices = [
        f"{lark.rule(item)} {after}::set_bit({bit}) %if bit_clear({bit})"
        for bit, item in enumerate(tracked)
    ]
    ends = [f"is_ones([0:{len(tracked)}])"] if tracked else []
    if queued:
        turn = f"[{len(tracked)}:{free}]"
        for index, item in enumerate(queued):
            choices.append(f"{lark.rule(item)} {after}::incr({turn}) %if eq({turn}, {index})")
        ends.append(f"eq({turn}, {len(queued)})")
    return choices, ends, len(tracked) + width


def _all(conditions: Sequence[str]) -> str:
    return f"and({conditions[0]}, {_all(conditions[1:])})" if conditions else "true"


def times(item: str, least: int, most: int | None) -> str:
    if most == 0:
        return ""
    if most is None:
        return f"{item}{{{least},}}" if least else f"{item}*"
    return f"{item}{{{least},{most}}}"
