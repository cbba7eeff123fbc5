"""The Flower layer: the only part of the package that imports `flwr`."""

import os

# Flower and Ray call home unless these are set before they are imported.
OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
for _name, _value in OFFLINE.items():
    os.environ.setdefault(_name, _value)
