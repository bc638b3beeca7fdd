"""The divergence's kernels against float64. They run on a GPU, and in Triton's interpreter."""

import pytest
import torch
from torch.nn import functional as F

from gaugelasso.method.token_kernels import BLOCK, MeanDivergence

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16 if DEVICE == "cuda" else torch.float16])
@pytest.mark.parametrize("offset", [-200, 200])
@pytest.mark.parametrize("vocabulary", [3, BLOCK, 2 * BLOCK + 17])
def test_the_divergence_and_its_gradient_are_pytorchs(vocabulary, offset, dtype):
    torch.manual_seed(0)
    wanted = 3 * torch.randn(6, vocabulary, device=DEVICE) + offset
    wanted[0, 0] += 30  # The largest logit comes first in one row, and last in another.
    wanted[1, -1] += 30
    got, wanted = (wanted + torch.randn_like(wanted) - 7).to(dtype).requires_grad_(), wanted.to(dtype)
    fused = MeanDivergence.apply(got, wanted)
    logs = (logits.double().log_softmax(-1) for logits in (got, wanted))
    exact = F.kl_div(*logs, reduction="batchmean", log_target=True)
    assert fused.item() == pytest.approx(exact.item(), abs=1e-4)
    found, right = (torch.autograd.grad(5 * loss, got)[0] for loss in (fused, exact))
    torch.testing.assert_close(found, right, rtol=0.01, atol=1e-4)
