"""A cache goes on only in the model that made it, or in one with the same weights."""

import copy
import pickle

import pytest
import torch
from helpers import make_model, perturb

IDS = torch.arange(1, 13).view(2, 6)


@pytest.mark.parametrize("variant", ["mag", "full", "hope"])
@pytest.mark.parametrize("time", [1, 6])
@torch.no_grad()
def test_a_cache_from_other_weights_is_refused(variant, time):
    model = make_model(variant=variant)
    cache = model(IDS[:, :1], cache=model(IDS).cache).cache.select([1, 0]).detach()
    other = copy.deepcopy(model)
    perturb(other.layers[1].mixer_norm, 1e-4)
    model.load_state_dict(other.state_dict())
    for taker in (other, other.base_model, model):
        with pytest.raises(ValueError, match="it had other weights"):
            taker(IDS[:, :time], cache=cache, use_cache=False)


@torch.no_grad()
def test_the_same_weights_take_it_in_any_object_and_type(tmp_path):
    model = make_model(tie_word_embeddings=False)
    model.save_pretrained(tmp_path)
    cache = pickle.loads(pickle.dumps(model(IDS).cache))
    expected = model(IDS, cache=cache, output_hidden_states=True).hidden_states[-1]
    loaded = type(model).from_pretrained(tmp_path)
    for taker in (loaded, copy.deepcopy(model).double(), copy.deepcopy(model).bfloat16()):
        hidden = taker.base_model(IDS, cache=cache).last_hidden_state
        assert (hidden - expected).norm() < 0.05 * expected.norm()


def test_a_stream_goes_on_over_an_optimizers_step():
    model = make_model()
    first = model(IDS, labels=IDS)
    first.loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    cache = model(IDS, cache=first.cache.detach()).cache
    assert copy.deepcopy(model)(IDS, cache=cache).cache.get_seq_length() == 18
