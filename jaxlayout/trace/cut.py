"""Cuts a graph into what precedes its repeated blocks, one block that stands for all, and what follows."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from jaxlayout.errors import UserError
from jaxlayout.trace.graph import SEALED, Graph, Op, Paths, Value, every, free, scanned
from jaxlayout.trace.likeness import constant_key, op_key


@dataclass
class Carried:
    """A value that each block hands to the next. One that only the last hands on has no `taken`."""

    taken: Value | None
    given: Value
    initial: Value | None = None
    final: Value | None = None


@dataclass
class Cut:
    blocks: list[str]
    depth: int
    before: list[Op]
    body: list[Op]
    after: list[Op]
    carried: list[Carried] = field(default_factory=list)
    shared: dict[Value, Value] = field(default_factory=dict)
    """What the body reads, and the value that it is in every block."""
    own: dict[Value, Sequence[Value]] = field(default_factory=dict)
    """What the body reads, and each block's value; or one stack of them all."""
    collected: dict[Value, Sequence[Value | None]] = field(default_factory=dict)
    """What the body makes for later, in the same way."""
    stacked: bool = False

    @property
    def inputs(self) -> list[Value]:
        """All that the blocks are given."""
        initial = (carried.initial for carried in self.carried if carried.initial)
        return [*initial, *self.shared.values(), *(value for each in self.own.values() for value in each)]


def cut_at(graph: Graph, is_block: Callable[[Paths], bool]) -> Cut:
    """Raises a `UserError` that says why, if the blocks are not alike and one after another."""

    def blocks_in(op: Op) -> list[str]:
        outermost = (next(filter(is_block, inner.modules), None) for inner in every([op]))
        return list(dict.fromkeys(paths[0] for paths in outermost if paths))

    def opened(ops: list[Op]) -> Iterator[tuple[Op, list[str]]]:
        for op in ops:
            blocks = blocks_in(op)
            around = bool(blocks) and not any(map(is_block, op.modules))
            if (
                around
                and op.name in ("jit", "closed_call", "remat2")
                and (len(blocks) > 1 or _scans(op, is_block))
            ):
                yield from opened(op.bodies[0])
            elif around and op.name in ("while", "cond", *SEALED):
                raise UserError(f"{blocks[0]} runs inside JAX's `{op.name}`, where it cannot be cut out.")
            else:
                yield op, blocks

    marked = list(opened(graph.ops))
    ops = [op for op, _ in marked]
    if scans := [
        (op, blocks) for op, blocks in marked if op.name == "scan" and blocks and _scans(op, is_block)
    ]:
        others = [blocks[0] for op, blocks in marked if blocks and op is not scans[0][0]]
        if others or scans[0][0].params["reverse"]:
            cause = f"and {others[0]} runs outside it" if others else "which runs backwards"
            raise UserError(f"{scans[0][1][0]} runs in a scan, {cause}.")
        return _cut_scan(ops, *scans[0])
    calls = [
        (name, [op for op, _ in group]) for name, group in itertools.groupby(marked, lambda pair: pair[1][:1])
    ]
    try:
        return _cut_list(calls, graph.outputs, whole_gaps=False)
    except UserError:
        return _cut_list(calls, graph.outputs, whole_gaps=True)


def _scans(op: Op, is_block: Callable[[Paths], bool]) -> bool:
    """Whether a scan that is no part of a block has one in its body."""
    loops = (inner for inner in every([op]) if inner.name == "scan" and not any(map(is_block, inner.modules)))
    return any(any(map(is_block, inner.modules)) for loop in loops for inner in every([loop]))


def _cut_scan(ops: list[Op], scan: Op, blocks: list[str]) -> Cut:
    (carries, slices), (body,), place = scanned(scan), scan.bodies, ops.index(scan)
    edges = {op.outputs[0]: op.inputs[0] for op in (*ops[:place], *body) if op.eqn is None}
    inner = [op for op in body if op.eqn or op.outputs[0] not in scan.outputs]
    before = [op for op in ops[:place] if op.eqn or op.outputs[0] not in (*carries, *slices)]
    cut = Cut(blocks, scan.params["length"], before, inner, ops[place + 1 :], stacked=True)
    cut.carried = [
        Carried(v, edges[end], edges[v], end) for v, end in zip(carries, scan.outputs, strict=False)
    ]
    cut.own = {value: [edges[value]] for value in slices}
    for stack in scan.outputs[len(carries) :]:
        cut.body.append(Op("result", [edges[stack]], [Value.of(edges[stack])], {}, scan.scope, None))
        cut.collected[cut.body[-1].outputs[0]] = [stack]
    read = free(inner, [carried.given for carried in cut.carried])
    cut.shared = {v: v for v in read if v not in (*carries, *slices) and v.constant is None}
    return cut


def _cut_list(calls: list[tuple[list[str], list[Op]]], outputs: list[Value], whole_gaps: bool) -> Cut:
    """What a model does between two blocks, such as adding a residual, joins the first of them.

    That is what the next block needs, or with `whole_gaps` all of it.
    """
    names, blocks = [name[0] for name, _ in calls if name], [ops for name, ops in calls if name]
    if len(names) > len(set(names)):
        raise UserError(f"{next(n for n in names if names.count(n) > 1)} is called more than once.")
    needed = {v for ops in blocks for v in free(ops)}
    for op in reversed([op for name, ops in calls if not name for op in ops]):
        needed.update(free([op]) if not needed.isdisjoint(op.outputs) else ())
    cut, units, late = Cut(names, len(names), [], [], []), list[list[Op]](), set[Value]()
    for name, ops in calls:
        units += [[]] if name else []
        for op in ops:
            reads, between = free([op]), 0 < len(units) < len(names)
            if name or (between and whole_gaps):
                units[-1].append(op)
            elif late.isdisjoint(reads):
                cut.before.append(op)
                continue
            else:
                (units[-1] if between and not needed.isdisjoint(op.outputs) else cut.after).append(op)
            late.update(set(op.outputs) - set(reads))
    if len(units) > 1:
        _link(
            cut,
            [_Unit(block, ops[len(block) :]) for block, ops in zip(blocks, units, strict=True)],
            free(cut.after, outputs),
        )
    return cut


class _Unit:
    """One block's operations, in a form that can be compared with another's."""

    def __init__(self, block: list[Op], gap: list[Op]) -> None:
        self.ops, self.outline = block + gap, list[Hashable]()
        self.made: dict[Value, int] = {}
        self.uses: list[Value] = []
        """What it reads from outside, once for each use."""
        self._walk(block)
        length = len(self.outline)
        self._walk(gap)
        self.gap = len(self.outline) - length

    def _walk(self, ops: list[Op]) -> None:
        for op in ops:
            self.uses += [value for value in op.inputs if value not in self.made]
            self.outline.append((op_key(op), tuple((self.made.get(v), v.shape, v.dtype) for v in op.inputs)))
            for body in () if op.name in SEALED else op.bodies:
                self._walk(body)
            for value in op.outputs if not op.bodies or op.name in SEALED else ():
                self.made.setdefault(value, len(self.made))

    def reading(self, ops: list[Op], inputs: Iterator[Value]) -> list[Op]:
        """A copy whose uses are `inputs`, in the same order."""
        copies = []
        for op in ops:
            op = replace(op, inputs=[value if value in self.made else next(inputs) for value in op.inputs])
            if op.bodies and op.name not in SEALED:
                op = replace(op, bodies=[self.reading(body, inputs) for body in op.bodies], edited=True)
            copies.append(op)
        return copies


def _link(cut: Cut, units: list[_Unit], wanted: list[Value]) -> None:
    """Tells from each use's sources what kind of input it is. The last block has no gap after it."""
    first, last = units[0], units[-1]
    for name, unit in zip(cut.blocks, units, strict=True):
        if unit.outline != first.outline[: len(first.outline) - first.gap * (unit is last)]:
            raise UserError(f"{name}, with what follows it, does not compute the same as {cut.blocks[0]}.")
    made = [list(unit.made) for unit in units]
    makers = {value: number for number, values in enumerate(made) for value in values}
    inner: dict[tuple[Hashable, ...], Value] = {}
    inputs = []
    for place in range(len(first.uses)):
        sources = [unit.uses[place] for unit in units if place < len(unit.uses)]
        key = tuple(map(constant_key, sources))
        key = key if len(key) == len(units) else next((k for k in inner if k[:-1] == key), key)
        if key not in inner:
            inner[key] = _input(cut, sources, units, makers)
        inputs.append(inner[key])
    cut.body = first.reading(first.ops, iter(inputs))

    wanted = [value for value in wanted if value in makers]
    handed = {made[-2][first.made[c.given]]: c.taken for c in cut.carried}
    for place in dict.fromkeys(units[makers[value]].made[value] for value in wanted):
        each = [values[place] if place < len(values) and values[place] in wanted else None for values in made]
        if any(each[:-2]) or (each[-2] and each[-2] not in handed):
            cut.collected[made[0][place]] = each
            continue
        for value, given in ((each[-1], made[0][place]), (each[-2], handed.get(each[-2] or made[0][0]))):
            if value and given:
                if same := next((c for c in cut.carried if c.given is given and not c.final), None):
                    same.final = value
                else:
                    cut.carried.append(Carried(None, given, final=value))


def _input(cut: Cut, sources: list[Value], units: list[_Unit], makers: dict[Value, int]) -> Value:
    value = Value.of(sources[0])
    if any(source in makers for source in sources):
        places = {unit.made.get(source) for unit, source in zip(units, sources[1:], strict=False)}
        if len(places) > 1 or None in places:
            user, source = next(
                ((n, makers[s]) for n, s in enumerate(sources) if makers.get(s, n - 1) != n - 1), (None, 0)
            )
            if user is None:
                raise UserError("the blocks do not each take the same from the one before.")
            raise UserError(
                f"{cut.blocks[user]} takes a value from {cut.blocks[source]}, past those between them."
            )
        cut.carried.append(Carried(value, list(units[0].made)[places.pop() or 0], sources[0]))
    elif len(set(map(constant_key, sources))) > 1:
        cut.own[value] = sources + sources[-1:] * (len(units) - len(sources))
    elif sources[0].constant is None:
        cut.shared[value] = sources[0]
    else:
        return sources[0]
    return value
