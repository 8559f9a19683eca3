"""A test double for the NVIDIA providers, active in processes with this directory on PYTHONPATH. It runs on the CPU.

Like the real TensorRT provider, it builds an engine when a session is created, and its cache key ignores the weights.
NVIDIA_DOUBLE names a control directory. Each build appends its process ID to `builds` there, blocks while `hold`
exists, and fails if `fail` exists.
"""

import os
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

# Each option name occurs as a string in the provider libraries of onnxruntime-gpu 1.32.
PROVIDER_OPTIONS = {
    "CPUExecutionProvider": set(),
    "CUDAExecutionProvider": {"cudnn_conv_algo_search"},
    "TensorrtExecutionProvider": {
        "trt_fp16_enable",
        "trt_engine_cache_enable",
        "trt_engine_cache_path",
        "trt_timing_cache_enable",
        "trt_timing_cache_path",
    },
}


class FakeInferenceSession(onnxruntime.InferenceSession):
    def __init__(self, graph, options=None, providers=(), **kwargs):
        self.requested_providers = dict(
            provider if isinstance(provider, tuple) else (provider, {}) for provider in providers
        )
        assert all(
            set(provider_options) <= PROVIDER_OPTIONS[name]
            for name, provider_options in self.requested_providers.items()
        )
        if tensorrt_options := self.requested_providers.get("TensorrtExecutionProvider"):
            engine_path = Path(tensorrt_options["trt_engine_cache_path"], "model.engine")
            control_directory = Path(os.environ["NVIDIA_DOUBLE"])
            if not engine_path.exists():
                with (control_directory / "builds").open("a") as build_log:
                    print(os.getpid(), file=build_log)
                while (control_directory / "hold").exists():
                    time.sleep(0.02)
                if (control_directory / "fail").exists():
                    raise RuntimeError("no memory for the builder")
                engine_path.write_bytes(graph)
            graph = engine_path.read_bytes()
        super().__init__(graph, options, ["CPUExecutionProvider"], **kwargs)

    def get_providers(self):
        return list(self.requested_providers)


if __name__ == "sitecustomize":
    onnxruntime.InferenceSession = FakeInferenceSession
