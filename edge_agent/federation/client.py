"""Responds to the round requests of federated jobs on a dedicated thread."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from acclimate.errors import AcclimateError
from acclimate.transport.mqtt_client import PACKET_OVERHEAD_BYTES, MqttClient
from edge_agent.federation.data_sources import DataSources
from edge_agent.federation.jobs import load_job_data, train_round
from edge_agent.federation.participant import BudgetState, Participant
from edge_agent.storage.blob_cache import BlobCache
from edge_agent.storage.state_store import StateStore
from edge_agent.worker_process import WorkerProcess
from schemas.base import StoredModel
from schemas.federation import CostModel, DataSummary, RoundRequest, RoundResponse

log = logging.getLogger(__name__)
MAX_TRACKED_JOBS = 16
WORKER_IDLE_TIMEOUT_S = 60
INITIAL_ROUND_OVERHEAD_S = 0.003
MAX_CHARGED_WAIT_S = 10  # A longer wait for the hub indicates an outage, and the excess is not charged to the round.
ENVELOPE_BYTES = 1024 + 2 * PACKET_OVERHEAD_BYTES


class BudgetStates(StoredModel):
    """The budget state of each recent job, keyed by the nonce of its plan."""

    file_name = "ledgers.json"

    jobs: dict[str, BudgetState] = {}


@dataclass(frozen=True)
class _LoadedJob:
    """The job whose data `worker` holds, with the measurements from its trial run."""

    nonce: str
    worker: WorkerProcess
    summary: DataSummary
    step_duration_s: float
    model_bytes: int
    update_bytes: int


class FederationClient:
    """Trains rounds in a worker process. `can_transfer` returns whether a byte count fits in the monthly quota."""

    def __init__(
        self,
        data_sources: DataSources,
        blob_cache: BlobCache,
        state_store: StateStore,
        can_transfer: Callable[[int], bool],
        send_response: Callable[[RoundResponse], bool],
        mqtt_client: MqttClient,
    ) -> None:
        self._data_sources = data_sources
        self._blob_cache = blob_cache
        self._state_store = state_store
        self._can_transfer = can_transfer
        self._send_response = send_response
        self._mqtt_client = mqtt_client
        self._budget_states = dict((state_store.load_record(BudgetStates) or BudgetStates()).jobs)
        self._pending_requests: dict[int, RoundRequest] = {}
        self._condition = threading.Condition()
        self._stop_event = threading.Event()
        self._worker: WorkerProcess | None = None
        self._loaded_job: _LoadedJob | None = None
        self._last_response_job_id = -1
        self._last_response_s = 0.0
        self._thread = threading.Thread(target=self._process_requests, name="federation", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def handle_round(self, request: RoundRequest) -> None:
        with self._condition:
            if request.job in self._pending_requests or len(self._pending_requests) < MAX_TRACKED_JOBS:
                self._pending_requests[request.job] = request
            self._condition.notify()

    def stop(self) -> None:
        with self._condition:
            self._stop_event.set()
            self._condition.notify()
        while self._thread.is_alive():
            self._stop_worker()
            self._thread.join(0.1)
        self._stop_worker()

    def _process_requests(self) -> None:
        pending_requests = self._pending_requests
        while not self._stop_event.is_set():
            with self._condition:
                self._condition.wait_for(lambda: pending_requests or self._stop_event.is_set(), WORKER_IDLE_TIMEOUT_S)
                request = pending_requests.pop(next(iter(pending_requests))) if pending_requests else None
            if not request:
                self._stop_worker()
                continue
            try:
                response = self._build_response(request)
                if not self._stop_event.is_set():
                    self._send_response(response)
                self._last_response_job_id = request.job
                self._last_response_s = time.monotonic()
            except Exception as error:  # The hub resends a request that gets no response.
                log.warning("round %d of federated job %d failed: %s", request.number, request.job, error)

    def _build_response(self, request: RoundRequest) -> RoundResponse:
        nonce = request.plan.nonce
        budget_state = self._budget_states.get(nonce) or BudgetState(
            cost_model=CostModel(step=0, round=INITIAL_ROUND_OVERHEAD_S)
        )
        idle_s = time.monotonic() - self._last_response_s
        wait_s = min(idle_s, MAX_CHARGED_WAIT_S) if self._last_response_job_id == request.job and request.steps else 0
        load_error = None
        try:
            loaded_job = self._load_job(request)
            cost_model = self._estimate_cost_model(request, budget_state, loaded_job)
            budget_state = budget_state.model_copy(update={"cost_model": cost_model})
        except AcclimateError as error:
            load_error = error
        participant = Participant(budget_state)
        response = participant.begin_round(request)
        if not response:
            self._save_budget_state(nonce, participant.budget_state, persist=True)
            response = (
                participant.decline_round(request, load_error)
                if load_error
                else self._run_round(request, participant, loaded_job, wait_s)
            )
        self._save_budget_state(nonce, participant.budget_state, persist=False)
        return response

    def _run_round(
        self, request: RoundRequest, participant: Participant, loaded_job: _LoadedJob, wait_s: float
    ) -> RoundResponse:
        if participant.is_summary_required(request):
            summary = loaded_job.summary
            byte_count = ENVELOPE_BYTES + len(request.model_dump_json()) + len(summary.model_dump_json())
            return participant.report_summary(request, summary, byte_count if request.plan.unit == "bytes" else None)
        start_s = time.monotonic()
        parameters = request.parameters
        if not self._can_transfer(2 * (request.stored.size if request.stored else len(parameters))):
            return participant.decline_round(request, "the round would exceed the device's monthly traffic quota")
        if request.stored and request.address:
            parameters = self._blob_cache.download_blob(request.stored, request.address.url, self._stop_event)
            self._blob_cache.get_path(request.stored).unlink(missing_ok=True)
        try:
            update, training_s = loaded_job.worker.call_function(
                train_round, participant.feature_schema, parameters, request.steps, secrets.randbits(32)
            )
        except AcclimateError:
            self._stop_worker()
            raise
        overhead_s = max(1e-6, wait_s + time.monotonic() - start_s - training_s)
        measured_costs = (
            CostModel(step=training_s / request.steps, round=overhead_s) if request.plan.unit == "seconds" else None
        )
        return participant.finish_round(request, update, measured_costs)

    def _estimate_cost_model(
        self, request: RoundRequest, budget_state: BudgetState, loaded_job: _LoadedJob
    ) -> CostModel:
        """Return the expected costs of `request`.

        Costs in seconds are initialized from the trial run. Costs in bytes are known in advance: the model and the
        update in base64, plus the plan and the feature schema as JSON.
        """
        if request.plan.unit == "seconds":
            if budget_state.cost_model.step:
                return budget_state.cost_model
            overhead_s = INITIAL_ROUND_OVERHEAD_S + self._mqtt_client.round_trip_s
            return CostModel(step=loaded_job.step_duration_s, round=overhead_s)
        model_bytes = max(loaded_job.model_bytes, request.stored.size if request.stored else len(request.parameters))
        json_bytes = sum(len(part.model_dump_json()) for part in (request.plan, request.terms or loaded_job.summary))
        base64_bytes = 4 / 3 * model_bytes * (1 + loaded_job.update_bytes / loaded_job.model_bytes)
        return CostModel(step=0, round=ENVELOPE_BYTES + json_bytes + base64_bytes)

    def _load_job(self, request: RoundRequest) -> _LoadedJob:
        plan = request.plan
        loaded_job = self._loaded_job
        if not loaded_job or loaded_job.nonce != plan.nonce:
            source = self._data_sources.get_source(plan)
            self._loaded_job = None
            worker = self._worker = self._worker or WorkerProcess()
            try:
                loaded_job = _LoadedJob(plan.nonce, worker, *worker.call_function(load_job_data, plan, source))
            except AcclimateError:
                self._stop_worker()
                raise
            self._loaded_job = loaded_job
        return loaded_job

    def _save_budget_state(self, nonce: str, budget_state: BudgetState, persist: bool) -> None:
        """Update the state in memory and, if `persist` is set, on disk.

        A round's cost must be on disk before it starts. Its response need not be, since the hub also records the total.
        """
        self._budget_states = dict(list((self._budget_states | {nonce: budget_state}).items())[-MAX_TRACKED_JOBS:])
        if persist:
            compact_states = {job_nonce: state.strip_payloads() for job_nonce, state in self._budget_states.items()}
            self._state_store.save_record(BudgetStates(jobs=compact_states))

    def _stop_worker(self) -> None:
        worker, self._worker = self._worker, None
        self._loaded_job = None
        if worker:
            worker.close()
