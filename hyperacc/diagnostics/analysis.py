"""Compares the ranks' dumps, and says who did not join what.

It goes by sequence numbers, because Gloo marks every call `scheduled`, and one that timed out as completed.
"""

import collections
import re
from collections.abc import Callable, Hashable, Iterable, Iterator

from hyperacc.diagnostics.dumps import Call, Dump
from hyperacc.hardware.topology import format_cpus as format_numbers

#: One group's calls, by rank and then by sequence number.
Calls = dict[int, dict[int, Call]]

#: Operations whose inputs differ between ranks by design.
_UNEVEN = re.compile(r"all_?to_?all|^scatter|^gather|coalesced|sparse|barrier")
_MAX_LINES = 4


def _ranks(ranks: Iterable[int]) -> str:
    unique = frozenset(ranks)
    return f"{'ranks' if len(unique) > 1 else 'rank'} {format_numbers(unique)}"


def _described(call: Call) -> str:
    return f"{call.operation}({call.inputs[:100]})" + (f" at {call.site}" if call.site else "")


def _shape(call: Call) -> Hashable:
    return call.operation, None if _UNEVEN.search(call.operation) else call.inputs


def _identity(call: Call) -> Hashable:
    return _shape(call), call.site


def _sides(calls: Calls, number: int, key: Callable[[Call], Hashable]) -> list[list[int]]:
    """The ranks that made this call, grouped by `key`. The largest side comes first."""
    sides = collections.defaultdict(list)
    for rank, own in calls.items():
        if number in own:
            sides[key(own[number])].append(rank)
    return sorted(sides.values(), key=len, reverse=True)


def _skipped(own: dict[int, Call], theirs: dict[int, Call], number: int) -> bool:
    """Whether a rank left out the others' call: its own is the one that comes next, or that used to."""
    mine, missed = _identity(own[number]), _identity(theirs[number])
    if number + 1 in theirs and _identity(theirs[number + 1]) == mine:
        return True
    before = own.get(number - 1)
    return before is not None and any(
        [_identity(own[n]) for n in (earlier, earlier + 1, earlier + 2) if n in own]
        == [_identity(before), missed, mine]
        for earlier in own
        if earlier + 2 < number
    )


def _mismatch(name: str, calls: Calls, key: Callable[[Call], Hashable]) -> list[str]:
    for number in sorted({number for own in calls.values() for number in own}):
        if len(sides := _sides(calls, number, key)) < 2:
            continue
        made = [calls[side[0]][number] for side in sides]
        details = [f"  {_ranks(side)}: {_described(call)}" for side, call in zip(sides, made, strict=True)]
        for side, other in ((sides[1], sides[0]), (sides[0], sides[1])):
            if _skipped(calls[side[0]], calls[other[0]], number):
                missed = calls[other[0]][number].operation
                return [f"{_ranks(side)} skipped {missed} #{number} of {name}:", *details[:_MAX_LINES]]
        if key is _shape:  # one collective may well be called from different lines
            what = "sizes or types" if len({call.operation for call in made}) == 1 else "operations"
            odd = [rank for side in sides[1:] for rank in side]
            blame = f", on {_ranks(odd)}" if len(sides[0]) > len(sides[1]) else ""
            return [f"{what} differ in collective #{number} of {name}{blame}:", *details[:_MAX_LINES]]
    return []


def _absence(name: str, calls: Calls, dumps: dict[int, Dump]) -> list[str]:
    last = {rank: max(own, default=0) for rank, own in calls.items()}
    later = [number for own in calls.values() for number in own if number > min(last.values())]
    if later:
        number = min(later)
        absent = [rank for rank in calls if last[rank] < number]
    else:
        # A device's queue may hold the call on every rank, while some have not reached it.
        started = [n for own in calls.values() for n, call in own.items() if call.state == "started"]
        number = min(started, default=0)
        absent = [rank for rank, own in calls.items() if number in own and own[number].state == "scheduled"]
    if not absent:
        return []
    joined = [rank for rank in calls if number in calls[rank] and rank not in absent]
    call = calls[joined[0]][number]
    lines = [f"{_ranks(absent)} did not join {call.operation} #{number} of {name}:"]
    lines.append(f"  {_ranks(joined)}: {_described(call)}")
    return lines + _whereabouts({rank: dumps[rank] for rank in absent})


def _whereabouts(dumps: dict[int, Dump]) -> list[str]:
    places = collections.defaultdict(list)
    for rank, dump in dumps.items():
        if dump.reason:
            places[dump.reason + (f", at {dump.site}" if dump.site else "")].append(rank)
    return [f"  {_ranks(ranks)} {place}" for place, ranks in places.items()][:_MAX_LINES]


def _groups(dumps: dict[int, Dump]) -> Iterator[tuple[str, set[int], Calls]]:
    """Each group's name, its members, and the calls of those that left a dump."""
    for key in sorted({key for dump in dumps.values() for key in dump.calls}):
        members = {rank for rank, dump in dumps.items() if key in dump.calls}
        members = members.union(*(dump.members.get(key[0], ()) for dump in dumps.values()))
        if key[0] == "0":
            members |= _everyone(dumps)
        # A full ring may have dropped all of a rank's calls in this group.
        known = [r for r in sorted(members & dumps.keys()) if key in dumps[r].calls or not dumps[r].wrapped]
        name = "the default group" if key[0] == "0" else f"group {key[0]} ({_ranks(members)})"
        yield name, members, {rank: dumps[rank].calls.get(key, {}) for rank in known}


def _everyone(dumps: dict[int, Dump]) -> set[int]:
    listed = [members for dump in dumps.values() for members in dump.members.values()]
    return set(dumps).union(range(max((dump.world_size for dump in dumps.values()), default=0)), *listed)


def explain(dumps: dict[int, Dump], unusable: dict[int, str]) -> list[str]:
    """The findings, most telling first."""
    findings, last_calls = [], []
    everyone = _everyone(dumps)
    silent = everyone - dumps.keys()
    for name, members, calls in _groups(dumps):
        absence = _absence(name, calls, dumps)
        found = _mismatch(name, calls, _shape)
        # Skipping a call that looks like the next one shows only later, when some rank is left waiting.
        if not found and (absence or members & silent):
            found = _mismatch(name, calls, _identity) or absence
        if found:
            findings.append(found)
        if members & silent:
            number, rank = max((max(own, default=0), rank) for rank, own in calls.items())
            who = _ranks(r for r in calls if number in calls[r])
            last_calls.append(f"  last call of {who} in {name}, #{number}: {_described(calls[rank][number])}")
    if silent:
        head = f"{_ranks(silent)} left no usable dump: killed, ended early, or writing to another folder."
        findings.append([head, *last_calls[:_MAX_LINES], *_whereabouts(dumps)])
    elif dumps and not findings:
        recorded = any(dump.calls for dump in dumps.values())
        head = "the ranks agree on every recorded collective." if recorded else "no collective was recorded."
        findings.append([head, *_whereabouts(dumps)])
    lines = [line[0].upper() + line[1:] for found in findings[:_MAX_LINES] for line in found]
    if len(findings) > _MAX_LINES:
        lines.append(f"And {len(findings) - _MAX_LINES} more findings.")
    lines += [f"Rank {rank}: {problem}." for rank, problem in sorted(unusable.items())[:_MAX_LINES]]
    return [*lines, f"Read the dumps of {len(dumps)} of {len(everyone or unusable)} ranks."]
