"""The adapter on the families in the manual's table that test_adapter leaves out."""

import pytest
import torch
from adapter_cases import DOCUMENTS, ROWS, close, trained
from tiny_models import MORE_FAMILIES, shared, tiny

import fastweights as fw

RECURRENT = ["qwen3_5_text", "qwen3_5_moe_text"]


@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_an_attached_memory_changes_nothing_trains_and_follows_the_cache(tmp_path, family):
    assert torch.equal(
        fw.attach_memory(tiny(family), source="block")(ROWS).logits, shared(family)(ROWS).logits
    )
    model = trained(family)
    output = model(ROWS, labels=ROWS, use_cache=False)
    output.loss.backward()
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
    with torch.no_grad():
        close(model(ROWS[:, 20:], cache=model(ROWS[:, :20]).cache).logits, output.logits[:, 20:])
    mask = (torch.arange(12) >= torch.tensor([[0], [3]])).long()
    options = dict(max_new_tokens=3, min_new_tokens=3, num_beams=2, pad_token_id=256)
    together = model.generate(ROWS[:, :12], attention_mask=mask, **options)
    assert torch.equal(together[1:, 3:], model.generate(ROWS[1:, 3:12], use_cache=False, **options))
    fw.save_memory(model, tmp_path)
    close(fw.load_memory(tiny(family), tmp_path)(ROWS).logits, output.logits)


@pytest.mark.parametrize("family", [family for family in MORE_FAMILIES if family not in RECURRENT])
@torch.no_grad()
def test_a_window_and_packed_documents(family):
    expected = torch.cat([shared(family)(segment).logits for segment in ROWS.split(8, 1)], 1)
    model = fw.attach_memory(tiny(family), window=8, source="block")
    close(model(ROWS[:, 11:], cache=model(ROWS[:, :11]).cache).logits, expected[:, 11:])
    model = trained(family)
    close(model(ROWS[:1], seq_idx=DOCUMENTS).logits[:, 12:], model(ROWS[:1, 12:]).logits)


@pytest.mark.parametrize("family", RECURRENT)
def test_recurrent_layers_refuse_a_window_and_packed_documents(family):
    with pytest.raises(ValueError, match="window cannot hold the recurrent layers"):
        trained(family, window=8)
    with pytest.raises(ValueError, match="do not keep packed documents apart"):
        trained(family)(ROWS[:1], seq_idx=DOCUMENTS)
