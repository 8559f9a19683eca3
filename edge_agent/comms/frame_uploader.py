"""Uploads the frames that the hub requested."""

from dataclasses import dataclass

from acclimate.media.images import encode_jpeg
from edge_agent.comms.connection import HubConnection
from edge_agent.pipeline.engine import InferenceEngine
from edge_agent.tuning.service import TuningService
from schemas.messages import Frame


@dataclass
class FrameUploader:
    connection: HubConnection
    engine: InferenceEngine
    tuning_service: TuningService

    def upload_ready_frames(self, now_s: float) -> None:
        """Upload each complete batch, and drop the frames that would exceed the traffic quota."""
        for request, index, domain, image in self.engine.pop_ready_frames():
            jpeg = encode_jpeg(image)
            self.connection.update_usage(now_s)
            if self.connection.can_transfer(len(jpeg)):
                self.connection.send_message(Frame(request=request.id, index=index, jpeg=jpeg))
                if not request.alarm:  # `domain` is unreliable for alarm frames, which precede the hub's assignment.
                    self.tuning_service.record_uploaded_frame(request.id, index, domain, jpeg)
