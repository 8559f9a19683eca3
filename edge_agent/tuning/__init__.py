"""On-device adapter tuning: the sample buffer, the scheduling service and the training job."""
