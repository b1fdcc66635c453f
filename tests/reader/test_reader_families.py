"""A reader on the families in the manual's table that test_reader leaves out."""

import pytest
import torch
import torch.nn.functional as F
from tiny_models import IDS, MORE_FAMILIES, open_reader, save_tiny, shared, tiny
from transformers import FalconConfig, FalconForCausalLM

import fastweights as fw
from fastweights.reader.frozen_model import FrozenModel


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
        torch.testing.assert_close(reader.score(ids[1:]).losses, expected, rtol=1e-3, atol=1e-3)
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
        whole._model.memory._recurrent = True
        expected = cached.read(IDS[:48]).losses
        torch.testing.assert_close(whole.read(IDS[:48]).losses, expected, rtol=0, atol=0.01)


def test_a_reader_learns_in_gpt_neo_and_refuses_opt(tmp_path):
    with pytest.raises(ValueError, match=r"dense MLP .* this opt model"):
        open_reader(tmp_path, tiny("opt", ffn_dim=48, word_embed_proj_dim=32))
    with open_reader(
        tmp_path, tiny("gpt_neo", attention_types=[[["global"], 3]], num_layers=3), rate=0.02
    ) as reader:
        reader.read(IDS[:10] * 5)
        assert reader.score(IDS[:10]).loss < reader.score(IDS[:10], memory=False).loss - 0.3
