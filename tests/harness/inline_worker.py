"""A worker that runs each job in the calling thread, so that a test can patch the job's functions."""

from cloud_hub.workers.base import Worker


class InlineWorker(Worker):
    def __init__(self):
        super().__init__("inline")

    def _attempt_job(self, job):
        return "result", job()

    def _kill_process(self):
        pass
