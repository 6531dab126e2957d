"""Settings for an embedded Ray that serves. Ray Serve reads some of them as it is imported."""

import os

# Here Ray shares its cores with the models. With its defaults, which suit a cluster that changes,
# its housekeeping takes a fifth of a core, and Serve expects every reply within 0.1 s.
_SETTINGS = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_worker_niceness": "0",  # or the models would give way to every other program
    # With no dashboard, nothing reads Ray's own metrics and events.
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Ray's, about itself
}


def prepare_for_embedded_ray() -> None:
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
