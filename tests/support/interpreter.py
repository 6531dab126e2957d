"""Without a GPU, Triton's kernels run in its interpreter. Triton reads this when first imported,
which transformers may do, so pytest loads this module before any other."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
