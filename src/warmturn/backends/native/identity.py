"""A role's identity, read from the program that it replays."""

from collections.abc import Iterable

from warmturn.backends.identity import Identity, Role, TableIdentity
from warmturn.backends.native.layout import Format, Panels
from warmturn.backends.native.routine import Routine
from warmturn.models.model import Model

_NAMES = {Format.q8: "int8", Format.q4: "int4"}


def name_formats(matrices: Iterable[Panels]) -> str:
    formats = sorted({panels.format for panels in matrices})
    return ",".join(_NAMES.get(format, format.name) for format in formats)


def identify(role: Role, routine: Routine, model: Model, isa: str) -> Identity:
    weights, read = routine.ops.weights, routine.ops.program.matrices()
    parts = {table.parts for table in model.ple_tables}
    tables = [
        each.table.identity() for each in weights.staged if each.table and each.panels in read
    ]
    tables += [
        TableIdentity(
            name=weight.parts[0].module,
            method="device",
            backend=f"{type(weight.panels).__name__}@memory",
            dtype=name_formats([weight.panels]),
            holder=f"the {role}'s weights",
        )
        for weight in weights.all
        if weight.parts in parts and weight.panels in read
    ]
    return Identity(
        role=role,
        backend="native",
        device="cpu",
        isa=isa.partition("_")[0],
        weights=name_formats(read),
        ple_mode=weights.ple_mode,
        tables=tuple(tables),
        plans={"layers": "FULL"} if routine.plan else {},
    )
