"""Format API objects as the text that the commands print."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from schemas.api import DeviceStatus, FleetStatus, GroupStatus
from schemas.domain import format_domain
from schemas.federation import FederatedJob, Learned
from schemas.manifest import Accuracy, Expert
from schemas.messages import Diagnosis
from schemas.outputs import USER_SOURCE
from schemas.rollouts import Rollout
from schemas.teachers import FittedTeacher

MAX_LISTED_ITEMS = 8
TIME_UNITS = ((86_400, "days"), (3600, "h"), (60, "min"), (1, "s"))
CHECK_LABELS = {True: "ok", False: "FAIL", None: "?"}


@contextmanager
def show_progress_bars() -> Iterator[Callable[[str, float], None]]:
    """Yield a `(stage, fraction)` callback that draws a bar per stage on stderr, or a line if that is no terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    bars = Progress(*columns, TimeRemainingColumn(elapsed_when_finished=True), console=console, refresh_per_second=3)
    task_id_by_stage: dict[str, TaskID] = {}

    def update_progress(stage: str, fraction: float) -> None:
        if stage not in task_id_by_stage:
            if console.is_terminal:
                bars.start()
            else:
                console.print(stage, markup=False)
            for previous_task_id in task_id_by_stage.values():
                bars.update(previous_task_id, completed=1)
            task_id_by_stage[stage] = bars.add_task(stage, total=1)
        bars.update(task_id_by_stage[stage], completed=fraction)

    try:
        yield update_progress
    finally:
        if console.is_terminal:
            bars.stop()


def format_device_list(names: Sequence[str]) -> str:
    suffix = f" and {len(names) - MAX_LISTED_ITEMS:,} more" if len(names) > MAX_LISTED_ITEMS else ""
    return ", ".join(names[:MAX_LISTED_ITEMS]) + suffix if names else "no device yet"


def format_age(age_s: float) -> str:
    """Format `age_s` in the largest unit that fits at least twice, such as "90 min ago"."""
    unit_s, unit = next((unit_s, unit) for unit_s, unit in TIME_UNITS if age_s >= 2 * unit_s or unit_s == 1)
    return f"{max(0, age_s) / unit_s:.0f} {unit} ago"


def format_accuracy(accuracy: Accuracy | None, age_s: float | None = None) -> str:
    if not accuracy:
        return "not measured"
    reference = "against your labels" if accuracy.source == USER_SOURCE else f"agreement with {accuracy.source}"
    age = format_age(time.time() - accuracy.measured if accuracy.measured else age_s or 0)
    return f"{100 * accuracy.score:.1f} {accuracy.metric} on {accuracy.frames} frames, {reference}, {age}"


def format_expert(expert: Expert) -> str:
    return f"{format_domain(expert.domain)} expert {expert.hash[:8]}: {format_accuracy(expert.validation)}"


def format_rollout(rollout: Rollout) -> str:
    expert_name = f"{format_domain(rollout.expert.domain)} expert {rollout.expert.hash[:8]}"
    has_progress = rollout.total and (rollout.is_active or rollout.stage == "done")
    progress = f", on {rollout.ready} of {rollout.total}" if has_progress else ""
    return f"rollout {rollout.id}, {expert_name} to {rollout.targets}: {rollout.stage}{progress} ({rollout.detail})"


def format_job(job: FederatedJob) -> str:
    plan = job.order.plan
    budget_used = max((participant.spent for participant in job.devices.values()), default=0)
    score = f", {job.measure} {job.curve[-1].value:.3g}" if job.curve else ""
    budget = f"{_format_amount(budget_used)} of {_format_amount(plan.budget)} {plan.unit}"
    return f"job {job.id}, {plan.learner} on {len(job.devices):,} devices: {job.stage}, {budget}{score} ({job.detail})"


def _format_amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_participants(job: FederatedJob) -> Iterator[str]:
    """Yield a line for each of the first MAX_LISTED_ITEMS participants, with excluded participants first."""
    participants = sorted(job.devices.items(), key=lambda item: (item[1].standing != "excluded", item[0]))
    for name, participant in participants[:MAX_LISTED_ITEMS]:
        detail = f" ({participant.detail})" if participant.detail else ""
        budget_used = _format_amount(participant.spent)
        yield f"  {name}: {participant.standing}, {participant.rounds:,} rounds, budget used {budget_used}{detail}"


def format_clusters(learned_model: Learned) -> Iterator[str]:
    for index, cluster in enumerate(learned_model.clusters):
        device_fractions = sorted(cluster.devices.items(), key=lambda item: -item[1])
        device_list = format_device_list([f"{name} {fraction:.0%}" for name, fraction in device_fractions])
        nearest_domain = f", similar to {format_domain(cluster.domain)}" if cluster.domain else ""
        yield f"  cluster {index}: {cluster.share:.0%} of the data{nearest_domain}; {device_list}"


def format_diagnosis(diagnosis: Diagnosis) -> Iterator[str]:
    for check in diagnosis.checks:
        yield f"{CHECK_LABELS[check.ok]:5} {check.name:13} {check.detail}"
        if check.advice:
            yield f"{'':20}{check.advice}"
    if diagnosis.decisions:
        yield "Recent decisions"
        yield from (f"  {format_age(decision.age_s):>11}  {decision.text}" for decision in diagnosis.decisions)


def format_fleet_status(status: FleetStatus) -> Iterator[str]:
    presence_counts = Counter(device.presence for device in status.devices)
    summary = ", ".join(f"{count:,} {presence}" for presence, count in presence_counts.items())
    yield f"Devices: {summary}" if summary else "No devices yet: run `acclimate provision NAME`."
    for device in status.devices:
        yield from _format_device(device)
    if status.observers:
        yield f"Observers: {', '.join(status.observers)}"
    if not any(group.experts for group in status.groups):
        yield "No experts yet: run `acclimate train DATA` or `acclimate push MODEL`."
    for group in status.groups:
        yield from _format_group(group)
    yield from (f"Federated {format_job(job)}" for job in status.jobs if job.is_active or job in status.jobs[-3:])


def _format_device(device: DeviceStatus) -> Iterator[str]:
    state = device.state
    report_by_camera = {report.camera: report for report in device.reports}
    details = [
        device.presence,
        device.cloned and "CLONED: two agents use this identity, so revoke it",
        device.muted and "MUTED for a few minutes for exceeding the message rate limit",
        f"group {device.group}",
        device.tags and f"tags {' '.join(device.tags)}",
        device.hardware,
        device.pinned and "pinned",
        state and not device.in_step and "latest manifest not applied yet",
        state and f"version {state.version or '0.1.0'}",
        state and state.runtime,
        state and state.fallback and f"FALLBACK: {state.fallback}",
        state and state.problem,
    ]
    yield f"  {device.name}: {', '.join(str(detail) for detail in details if detail)}"
    if not state:
        return
    for name, camera in state.cameras.items():
        report = report_by_camera.get(name)
        accuracy = format_accuracy(report.accuracy, report.age_s) if report else format_accuracy(None)
        model = (camera.expert or "none")[:8] + (f" with adapter {camera.adapter[:8]}" if camera.adapter else "")
        fault = f"FAULT: the image is {camera.fault}, " if camera.fault else ""
        yield f"    {name}: {fault}in {format_domain(camera.domain)}, expert {model}, {accuracy}"
    yield from (f"    rejected {expert_hash[:8]}: {reason}" for expert_hash, reason in state.refused.items())
    if state.tuning:
        yield f"    tuner: {state.tuning}"


def format_teacher(teacher: FittedTeacher) -> Iterator[str]:
    yield f"  {teacher.name}, from {teacher.frames} frames: {format_accuracy(teacher.validation)}"
    for name, entry in teacher.classes.items():
        scores = (
            "not on the held-out frames"
            if entry.score is None
            else f"{100 * entry.score:.1f} (expert {100 * (entry.expert_score or 0):.1f})"
        )
        usage = f"labeled by {' + '.join(entry.components)}" if entry.components else "not labeled"
        yield f"    {name}: {scores}, {usage}"


def _format_group(group: GroupStatus) -> Iterator[str]:
    yield f"Group {group.name} ({group.mode}; {', '.join(group.dimensions)})"
    for domain_status in group.domains:
        yield f"  {format_domain(domain_status.domain)}: {domain_status.frames} frames"
    for expert in group.experts:
        yield f"  {format_expert(expert)}"
        yield from (f"    for {variant.accelerator}: {variant.detail}" for variant in group.forms.get(expert.hash, ()))
    if group.teacher:
        yield from format_teacher(group.teacher)
    if progress := group.teacher_progress:
        state = f"FAILED, will retry: {progress.error}" if progress.error else f"{progress.stage}, {progress.share:.0%}"
        yield f"  fitting a teacher: {state}"
    yield from (f"  WARNING: accuracy has dropped in {format_domain(domain)}" for domain in group.drifting)
    if group.untaught and not group.teacher_progress:
        yield f"  unmeasured, as the teacher does not know them: {', '.join(group.untaught)}"
    domain_by_expert = {expert.hash: format_domain(expert.domain) for expert in group.experts}
    for domain_scores in group.standings:
        for expert_hash, accuracy in domain_scores.scores.items():
            if expert_hash in domain_by_expert:
                suffix = ", selected" if expert_hash == domain_scores.best else ""
                label = f"in {format_domain(domain_scores.domain)}, the {domain_by_expert[expert_hash]} expert"
                yield f"  {label}: {format_accuracy(accuracy)}{suffix}"
    queues = group.queues
    if queues.running:
        yield f"  training: {format_domain(queues.running.domain)}"
    for job in *queues.high, *queues.middle, *queues.low:
        yield f"  {job.queue} queue: {format_domain(job.domain)}"
    for attempt in group.attempts[-3:]:
        age = format_age(time.time() - attempt.ended)
        yield f"  trained {format_domain(attempt.domain)} {age}: {attempt.outcome} ({attempt.detail})"
    for rollout in group.rollouts:
        is_targeted_override = rollout.targets.is_restricted and rollout.stage == "done"
        if rollout.is_active or rollout in group.rollouts[-3:] or is_targeted_override:
            yield f"  {format_rollout(rollout)}"
