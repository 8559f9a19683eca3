"""The `federate` command."""

import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from acclimate.errors import AcclimateError
from deploy.commands import DevicesOption, GroupOption, JsonOption, StateDirectoryOption, TagsOption, print_result

SUFFIX_FACTORS_BY_UNIT = {
    "seconds": {"s": 1.0, "min": 60, "h": 3600},
    "bytes": {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9},
}
LEARNER_HELP = "A learner (svm, kmeans, environments or adapter) to start a job, or a job number to follow that job."


def parse_budget(text: str) -> tuple[float, str]:
    """Return the amount and the unit, "seconds" or "bytes", of a budget such as "5min" or "20MB"."""
    match = re.fullmatch(r"(\d+\.?\d*) ?([a-z]+)", text.strip().lower())
    for unit, factors in SUFFIX_FACTORS_BY_UNIT.items():
        if match and match[2] in factors:
            return float(match[1]) * factors[match[2]], unit
    raise AcclimateError(
        f"invalid --budget {text!r}: expected the budget per device with its unit, such as 90s, 5min, 2h, 500kB or 20MB"
    )


def run_federated_job(
    learner_or_job_id: Annotated[str, typer.Argument(metavar="LEARNER | NUMBER", help=LEARNER_HELP)],
    budget: Annotated[str, typer.Option(help="The time or traffic budget per device, such as 90s or 20MB.")] = "",
    devices: DevicesOption = None,
    tags: TagsOption = None,
    group: GroupOption = "default",
    label_column: Annotated[str | None, typer.Option("--label", help="For svm: the column to predict.")] = None,
    cluster_count: Annotated[
        int | None, typer.Option("--clusters", help="For kmeans and environments: the number of clusters. [default: 3]")
    ] = None,
    ignored_columns: Annotated[
        list[str] | None, typer.Option("--ignore", metavar="COLUMN", help="Exclude this column. Can be repeated.")
    ] = None,
    decimal_mark: Annotated[
        str | None, typer.Option("--decimal", help="The decimal mark, for tables in which it is ambiguous.")
    ] = None,
    table: Annotated[str, typer.Option(help="The name of the table to use on each device.")] = "main",
    domain: Annotated[str, typer.Option(help="For adapter: the domain to tune for.")] = "",
    test_file: Annotated[
        Path | None, typer.Option("--test", help="A CSV file on which the hub evaluates the model.")
    ] = None,
    sync: Annotated[bool, typer.Option("--sync", help="Run synchronous rounds, which wait for all devices.")] = False,
    fixed_costs: Annotated[
        bool, typer.Option("--fixed-costs", help="Measure each device's costs once, in an initial trial.")
    ] = False,
    longest_interval: Annotated[int, typer.Option(help="The maximum number of local steps per round.")] = 1024,
    detach: Annotated[bool, typer.Option("--detach", help="Start the job and exit without following it.")] = False,
    stop: Annotated[bool, typer.Option("--stop", help="Stop the job with this number.")] = False,
    output_path: Annotated[
        Path | None, typer.Option("--out", help="The model file to write. [default: federated-NUMBER.json]")
    ] = None,
    state_directory: StateDirectoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Start, follow or stop a federated job.

    Each device trains within a budget and does not upload its rows. Ctrl-C leaves the job running.
    """
    from acclimate import Fleet
    from deploy.output.formatting import format_clusters, format_job, format_participants
    from schemas.federation import FederatedJob

    if stop and not learner_or_job_id.isdecimal():
        raise AcclimateError(f"--stop requires a job number, got {learner_or_job_id!r}")
    last_printed_decile = -1

    def print_progress(job: FederatedJob) -> None:
        nonlocal last_printed_decile
        budget_decile = int(10 * job.curve[-1].spent / job.order.plan.budget) + 1 if job.curve else 0
        if job.is_active and budget_decile > last_printed_decile:
            last_printed_decile = budget_decile
            print(format_job(job), file=sys.stderr, flush=True)

    with Fleet(state_directory) as fleet:
        if learner_or_job_id.isdecimal():
            job_id = int(learner_or_job_id)
            job = fleet.stop_job(job_id) if stop else fleet.job(job_id)
        else:
            budget_amount, unit = parse_budget(budget)
            learner_options = {
                "label": label_column,
                "clusters": cluster_count,
                "ignore": ignored_columns,
                "decimal": decimal_mark,
            }
            options: dict[str, Any] = {name: value for name, value in learner_options.items() if value is not None}
            options |= {"devices": devices or (), "tags": tags or (), "group": group, "table": table, "domain": domain}
            options |= {"sync": sync, "fixed_costs": fixed_costs, "longest_interval": longest_interval}
            job = fleet.federate(learner_or_job_id.lower(), budget_amount, unit=unit, test=test_file, **options)
        job = job if detach else fleet.follow(job, progress=print_progress)
        lines = [format_job(job), *format_participants(job)]
        if job.version and not job.is_active:
            learned_model = fleet.learned(job)
            output_path = output_path or Path(f"federated-{job.id}.json")
            output_path.write_text(learned_model.model_dump_json())
            lines += [*format_clusters(learned_model), f"Wrote the model to {output_path}."]
    print_result(as_json, job, lines)
    if job.stage == "failed":
        raise typer.Exit(1)
