"""The example converts published weights, and its saved model predicts as the tuned one does."""

import pytest
import torch
from torch.testing import assert_close

from examples import bring_your_own


@pytest.mark.pretrained
def test_the_tuned_model_learns_and_opens_without_transformers(tmp_path):
    logits = bring_your_own.main([str(tmp_path)])
    labels = torch.tensor([*bring_your_own.SLANG.values()])
    assert_close(logits["converted"], logits["published"], atol=1e-4, rtol=1e-4)
    assert_close(logits["saved"], logits["tuned"], atol=1e-4, rtol=1e-4)
    assert not torch.equal(logits["published"].argmax(-1), labels)
    assert torch.equal(logits["saved"].argmax(-1), labels)
