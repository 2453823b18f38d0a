import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from surgery.inference.head import Head
from surgery.inference.loss import NextTokens, TeacherLogits, summed_loss

TOKENS, HIDDEN, VOCABULARY = 50, 4, 30


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("objective", ["lm", "distill"])
@pytest.mark.parametrize(("scale", "cap"), [(1, None), (0.3, 2.0)])
def test_the_chunked_loss_equals_the_whole_one_and_never_holds_its_logits(objective, scale, cap, monkeypatch):
    monkeypatch.setattr("surgery.inference.loss.CPU_CHUNK_LOGITS", 7 * VOCABULARY)
    torch.manual_seed(0)
    inputs = [torch.randn(rows, HIDDEN, requires_grad=True) for rows in (TOKENS, VOCABULARY)]
    inputs.append(torch.randn(VOCABULARY, requires_grad=True))
    logits = scale * F.linear(*inputs)
    logits = cap * (logits / cap).tanh() if cap else logits
    if objective == "lm":
        goal = NextTokens(torch.randint(VOCABULARY, (TOKENS,)))
        expected = F.cross_entropy(logits, goal.tokens, reduction="sum")
    else:
        goal = TeacherLogits(torch.randn(TOKENS, 3), Head(torch.randn(VOCABULARY, 3)))
        expected = F.kl_div(
            logits.log_softmax(-1), (goal.hidden @ goal.head.weight.T).softmax(-1), reduction="sum"
        )
    with LargestTensor() as largest:
        loss = summed_loss(inputs[0], Head(*inputs[1:], scale, cap), goal, torch.float32)
        gradients = torch.autograd.grad(loss / 3, inputs)
    assert_close(loss, expected)
    assert_close(gradients, torch.autograd.grad(expected / 3, inputs))
    assert largest.size == 7 * VOCABULARY
