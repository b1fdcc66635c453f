"""The manual's table of model families, for those that test_reader and test_adapter leave out."""

import pytest
import torch
import torch.nn.functional as F
from test_adapter import DOCUMENTS, ROWS, close, trained
from tiny_models import IDS, MORE_FAMILIES, open_reader, save_tiny, shared, tiny
from transformers import FalconConfig, FalconForCausalLM

import fastweights as fw
from fastweights.reader.frozen_model import FrozenModel

RECURRENT = ["qwen3_5_text", "qwen3_5_moe_text"]


@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_a_reader_scores_as_the_model_does_learns_and_replays(tmp_path, monkeypatch, family):
    monkeypatch.setattr(FrozenModel, "continuation", lambda self, prompt, made: made)
    ids, text = torch.tensor([256, *IDS[:22]]), IDS[:10] * 5
    with fw.Reader.open(
        tmp_path / "memory",
        save_tiny(tmp_path / "model", family),
        window=24,
        periods=[8],
        rate=0.02,
        probe="A",
    ) as reader:
        expected = F.cross_entropy(shared(family)(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        close(reader.score(ids[1:]).losses, expected)
    with fw.Reader.open(tmp_path / "memory", probe_margin=float("inf")) as reader:
        reader.read(text)
        assert reader.score(text[:10]).loss < reader.score(text[:10], memory=False).loss - 0.3
        assert reader.verify(text) == 1
        made = reader.generate(max_new_tokens=8)
        assert all(reader.generate(made[:count], max_new_tokens=1) == [made[count]] for count in (3, 7))


def test_a_reader_learns_in_a_model_that_adds_to_its_mlps_output_in_place(tmp_path):
    torch.manual_seed(0)
    config = FalconConfig(vocab_size=257, hidden_size=32, num_hidden_layers=2, num_attention_heads=2)
    with open_reader(tmp_path, FalconForCausalLM(config), rate=0.02) as reader:
        reader.read(IDS[:10] * 5)
        assert reader.score(IDS[:10]).loss < reader.score(IDS[:10], memory=False).loss


def test_a_window_read_in_one_pass_teaches_what_one_read_through_a_cache_does(tmp_path):
    with open_reader(tmp_path / "a", rate=0.05) as cached, open_reader(tmp_path / "b", rate=0.05) as whole:
        whole._learning.memory._recurrent = True
        expected = cached.read(IDS[:48]).losses
        torch.testing.assert_close(whole.read(IDS[:48]).losses, expected, rtol=0, atol=0.01)


@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_an_attached_memory_changes_nothing_trains_and_follows_the_cache(tmp_path, family):
    assert torch.equal(fw.attach_memory(tiny(family))(ROWS).logits, shared(family)(ROWS).logits)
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
    model = fw.attach_memory(tiny(family), window=8)
    close(model(ROWS[:, 11:], cache=model(ROWS[:, :11]).cache).logits, expected[:, 11:])
    model = trained(family)
    close(model(ROWS[:1], seq_idx=DOCUMENTS).logits[:, 12:], model(ROWS[:1, 12:]).logits)


@pytest.mark.parametrize("family", RECURRENT)
def test_recurrent_layers_refuse_a_window_and_packed_documents(family):
    with pytest.raises(ValueError, match="window cannot hold the recurrent layers"):
        trained(family, window=8)
    with pytest.raises(ValueError, match="do not keep packed documents apart"):
        trained(family)(ROWS[:1], seq_idx=DOCUMENTS)
