groups:
  - name: acclimate
    rules:
      - alert: AcclimateHubDown
        expr: up{job="acclimate"} == 0 or acclimate_broker_connected == 0
        for: 2m
        annotations:
          summary: The hub is down, or cannot reach its broker. Run `acclimate doctor`.
      - alert: AcclimateDeviceLost
        expr: acclimate_device_lost == 1
        for: 15m
        annotations:
          summary: "{{ $labels.device }} disconnected unexpectedly."
      - alert: AcclimateDeviceCloned
        expr: acclimate_device_cloned == 1
        annotations:
          summary: "Two agents use the identity of {{ $labels.device }}. Revoke it."
      - alert: AcclimateDeviceStuck
        expr: acclimate_device_problem == 1 or acclimate_device_in_step == 0 or acclimate_device_fps == 0
        for: 10m
        annotations:
          summary: "Run `acclimate doctor --device {{ $labels.device }}`."
      - alert: AcclimateCameraFault
        expr: acclimate_camera_fault == 1
        for: 5m
        annotations:
          summary: "The image from {{ $labels.device }}/{{ $labels.camera }} is black, covered or frozen."
      - alert: AcclimateFallback
        expr: acclimate_device_fallback == 1
        for: 30m
        annotations:
          summary: "{{ $labels.device }} is not using its accelerator. `acclimate status` shows the reason."
      - alert: AcclimateAccuracyLow
        expr: acclimate_camera_accuracy_ratio < 0.6 and acclimate_camera_accuracy_frames >= 8
        for: 1h
        annotations:
          summary: "{{ $labels.device }} has not recovered its accuracy in {{ $labels.domain }}."
      - alert: AcclimateRetrainingFails
        expr: acclimate_retraining_failed == 1
        for: 30m
        annotations:
          summary: "Retraining {{ $labels.domain }} fails. `acclimate status` shows the reason."
      - alert: AcclimateRolloutNeedsYou
        expr: acclimate_rollouts{stage=~"waiting|paused"} > 0
        for: 30m
        annotations:
          summary: "A rollout in {{ $labels.group }} is {{ $labels.stage }}."
      - alert: AcclimateRolledBack
        expr: delta(acclimate_rollouts{stage="rolled-back"}[30m]) > 0
        annotations:
          summary: "A model was rolled back in {{ $labels.group }}."
