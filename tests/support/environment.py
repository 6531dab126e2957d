"""Environment variables for the whole test run.

pytest loads this plugin before any other, since torch and Triton read them on import.
"""

import os
import secrets
from pathlib import Path

STARTUP = Path(__file__).with_name("startup")

os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(STARTUP)]))
# Tests run in parallel, so idle threads must not spin and Ray's workers must not be starved.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("RAY_worker_niceness", "0")
# Otherwise two clusters that start at the same time would both write ~/.ray/auth_token.
os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))

import torch  # noqa: E402

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton's kernels then run in its interpreter
