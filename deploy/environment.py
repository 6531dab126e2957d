"""Settings for an embedded Ray that serves. Ray Serve reads some of them as it is imported."""

import os

from foveate.cluster.embedded import spare_the_cores

# Serve shares its cores with the models here, and by default expects every reply within 0.1 s.
_SETTINGS = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
}


def prepare_for_embedded_ray() -> None:
    spare_the_cores()
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
