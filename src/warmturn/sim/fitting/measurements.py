"""Reads a folder of measurements into clusters and workloads that the simulator can run."""

import csv
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from warmturn.cluster.file import Cluster, Pool
from warmturn.errors import InputError
from warmturn.routing import RoutingSettings
from warmturn.sim.costs.shape import Shape, read_config, shape_of
from warmturn.sim.loads import ROUNDS, ClosedLoop
from warmturn.workload.readers import ReadOptions, read_trace
from warmturn.workload.trace import Trace

MAX_ROWS = 100_000
_LENGTH_RATIOS = {"inferencex": 0.8}
_LOG_OPTIONS = (
    *("tensor_parallel_size", "max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens"),
    *("gpu_memory_utilization", "enable_prefix_caching"),
)


@dataclass(frozen=True)
class Benchmark:
    """A closed-loop run. Its times are taken to be means."""

    model: str
    shape: Shape
    cluster: Cluster
    load: ClosedLoop
    ttft_s: float
    tpot_s: float

    @property
    def disaggregated(self) -> bool:
        return len(self.cluster.pools) > 1

    @property
    def setup(self) -> str:
        pool = self.cluster.pools[0]
        return f"{pool.engine} on {pool.hardware}"


@dataclass(frozen=True)
class Log:
    """An open-loop run, with its means."""

    name: str
    model: str
    shape: Shape
    cluster: Cluster
    trace: Trace
    ttft_s: float
    tpot_s: float
    latency_s: float


class _Timed(msgspec.Struct):
    ttft_s: float
    tpot_s: float
    latency_s: float


def read_measurements(folder: Path) -> tuple[list[Benchmark], list[Log]]:
    """serving.csv, models/NAME.json, and any requests/NAME.jsonl with its NAME.settings.json."""
    shapes: dict[str, Shape] = {}

    def model(name: str) -> tuple[str, Shape]:
        path = str(folder / "models" / f"{name}.json")
        if name not in shapes:
            shapes[name] = shape_of(read_config(path), name)
        return path, shapes[name]

    where = str(table := folder / "serving.csv")
    benchmarks: list[Benchmark] = []
    logs = []
    try:
        with table.open(newline="", encoding="utf-8-sig") as file:
            for row in (reader := csv.DictReader(file, restval="")):
                where = f"{table}, line {reader.line_num}"
                if len(benchmarks) == MAX_ROWS:
                    raise ValueError(f"the limit is {MAX_ROWS:,} rows")
                benchmarks.append(_benchmark(row, *model(row["model"])))
        for path in sorted(folder.glob("requests/*.jsonl")):
            where = str(path)
            settings = msgspec.json.decode(path.with_suffix(".settings.json").read_bytes())
            logs.append(_log(path, settings, *model(settings["model"])))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    except KeyError as error:
        raise InputError(f"{where}: {error} is missing. Add it.") from None
    except (ValueError, TypeError, csv.Error, msgspec.DecodeError) as error:
        raise InputError(f"{where}: {error}") from None
    if len({benchmark.model for benchmark in benchmarks}) < 2:
        raise InputError(f"{table} needs rows of two models or more, to leave one out.")
    return benchmarks, logs


def _positive(row: Mapping[str, str], column: str, kind: Any = int) -> Any:
    try:
        if 0 < (value := kind(row[column])) < math.inf:
            return value
    except ValueError:
        pass
    raise ValueError(f"{column} is {row[column]!r:.40}, and should be a number above 0.")


def _benchmark(row: Mapping[str, str], path: str, shape: Shape) -> Benchmark:
    def pool(role: Any, prefix: str) -> Pool:
        named: dict[str, Any] = {
            "engine": row["engine"],
            "weight_dtype": row["weight_dtype"],
            "kv_cache_dtype": row["kv_dtype"] or "auto",
        }
        return Pool(
            role=role,
            count=_positive(row, f"{prefix}workers") if prefix else 1,
            hardware=row["gpu"],
            data_parallel_size=_positive(row, f"{prefix}dp"),
            expert_parallel_size=_positive(row, f"{prefix}ep"),
            options={"tensor_parallel_size": _positive(row, f"{prefix}tp")},
            **named,
        )

    if row["mode"] == "disagg":
        pools = pool("prefill", "prefill_"), pool("decode", "decode_")
        routing = RoutingSettings(mechanism="pd-disaggregation")
        cluster = Cluster(model=path, routing=routing, pools=pools)
    else:
        cluster = Cluster(model=path, pools=(pool("both", ""),))
    lengths, clients = (_positive(row, "isl"), _positive(row, "osl")), _positive(row, "concurrency")
    load = ClosedLoop(*lengths, clients, ROUNDS * clients, _LENGTH_RATIOS.get(row["suite"], 1.0))
    ttft, tpot = (_positive(row, name, float) / 1000 for name in ("ttft_ms", "tpot_ms"))
    return Benchmark(row["model"], shape, cluster, load, ttft, tpot)


def _log(path: Path, settings: Mapping[str, Any], config: str, shape: Shape) -> Log:
    copies = settings["data_parallel_size"]
    pool = Pool(
        engine=settings["engine"],
        hardware=settings["gpu"],
        data_parallel_size=copies,
        expert_parallel_size=copies * settings["tensor_parallel_size"]
        if settings["enable_expert_parallel"]
        else 1,
        options={name: value for name in _LOG_OPTIONS if (value := settings.get(name)) is not None},
    )
    rows = msgspec.json.Decoder(_Timed).decode_lines(path.read_bytes())
    trace, cluster = read_trace(path, ReadOptions()), Cluster(model=config, pools=(pool,))
    means = (
        sum(getattr(row, name) for row in rows) / len(rows) for name in _Timed.__struct_fields__
    )
    return Log(path.stem, settings["model"], shape, cluster, trace, *means)
