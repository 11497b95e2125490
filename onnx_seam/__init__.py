"""What `partitioner` and `verifier` both stand on. Nothing here is public."""

import os

__version__ = "1.0.0"

# Models are confidential, and both runtimes read these switches when they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
