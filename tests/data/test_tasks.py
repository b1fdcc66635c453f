"""The recall tasks are fair, and their scorer can fail."""

import re
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import BABI, TEXT, make_model, write_babi
from hypothesis import given
from hypothesis import strategies as st

import fastweights as fw
from fastweights.data.haystack import Haystack, Role, Scorer, _pieces, join
from fastweights.data.tasks import NEEDLES, Stories, training_tasks
from fastweights.data.tokenizer import byte_tokenizer
from fastweights.layers.gates import CLOSED_LOGIT, write_strength
from fastweights.training.batches import guide_loss

TOKENIZER = byte_tokenizer()
HAYSTACK = Haystack(np.array(list(TEXT.encode())), TOKENIZER)
STATEMENT = re.compile(rb"(?:[Pp]ass key|magic \w+ (?:for|of) (\w+))(?: is|:| =| to| as) ([\da-f-]{7,})")


def draw(task, seed, length, depth, haystack=HAYSTACK):
    runs = haystack.sample(
        NEEDLES.get(task, task) if isinstance(task, str) else task, np.random.default_rng(seed), length, depth
    )
    return join(runs)


def as_bytes(ids):
    return bytes(ids.tolist())


@given(st.sampled_from(list(NEEDLES)), st.integers(0, 2**32), st.integers(260, 3000), st.floats(0, 1))
def test_the_answer_is_the_last_value_stated_for_the_key(task, seed, length, depth):
    ids, roles = draw(task, seed, length, depth)
    *facts, (key, answer) = STATEMENT.findall(as_bytes(ids))
    assert len(ids) == length and as_bytes(ids).endswith(answer)
    assert len(facts) == {"multikey": 4, "overwrite": 2}.get(task, 1)
    assert dict(facts)[key] == answer
    assert as_bytes(ids[roles == Role.ANSWER]) == b" " + answer
    assert as_bytes(ids[roles == Role.VALUE]) == b"".join(value for _, value in facts)


@pytest.mark.parametrize("task", NEEDLES)
@pytest.mark.parametrize("depth", [0, 0.4, 1])
def test_depth_places_the_deciding_fact(task, depth):
    text = as_bytes(draw(task, 0, 20_000, depth)[0])
    assert text.index(text[-7:]) / len(text) == pytest.approx(depth, abs=0.01)


def test_pass_keys_are_fresh_and_variously_worded_among_other_numbers():
    texts = [as_bytes(draw("passkey-text", seed, 4000, 0.5)[0]) for seed in range(60)]
    assert len({text[-7:] for text in texts}) == 60
    assert len({re.search(rb".{7}(?=%b)" % text[-7:], text)[0] for text in texts}) == 4
    assert min(len(re.findall(rb"\d{7}", text)) for text in texts) > 8
    assert b"whale" in texts[0] and b"whale" not in as_bytes(draw("passkey", 0, 4000, 0.5)[0])


def test_facts_fall_between_the_words_of_unbroken_text():
    for seed in range(20):
        filler, _, rest = re.split(
            rb" (?:The|Note the|We gave the) magic .*?\d{7}\.()", as_bytes(draw("number", seed, 900, 0.5)[0])
        )
        assert rest.startswith(b" ") and (filler + rest)[:700] in 2 * TEXT.encode()


def test_a_tokenizer_of_words_and_a_text_without_spaces():
    words = TOKENIZER.train_new_from_iterator([TEXT], 300, show_progress=False)
    ids, roles = draw("uuid", 0, 500, 0.5, Haystack(np.array(words.encode(TEXT)), words))
    assert len(ids) == 500 and words.decode(ids).count(words.decode(ids[roles == Role.ANSWER])) == 2
    assert len(draw("passkey-text", 0, 500, 0.5, Haystack(np.array([97]), TOKENIZER))[0]) == 500


def test_a_sample_is_made_in_flat_memory():
    tracemalloc.start()
    runs = HAYSTACK.sample(NEEDLES["number"], np.random.default_rng(0), 5_000_000, 0.5)
    assert sum(piece.shape[1] - 1 for piece in _pieces(runs, 5_000_000, 512)) == 4_999_999
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


@pytest.mark.parametrize(
    "saved", [BABI, "\ufeff" + BABI.replace("\n", "\r\n") + "\r\n"], ids=["clean", "crlf"]
)
def test_a_babi_question_gets_its_storys_facts_so_far_in_order(tmp_path, saved):
    stories = Stories.read(write_babi(tmp_path, saved), "qa1", "test")
    assert [(len(facts), answer) for facts, _, answer in stories.questions] == [
        (2, " attic"),
        (3, " yard"),
        (1, " attic"),
    ]
    assert stories.chance() == 2 / 3
    ids, roles = draw(Stories(stories.questions[1:2]), 0, 2000, 0)
    story = rb".+".join([rb"went to the attic\.", b"the shed", b"the yard", rb"Ada\? Answer: yard$"])
    assert re.search(story, as_bytes(ids), re.DOTALL)
    assert as_bytes(ids[roles == Role.VALUE]) == b"attic.shed.yard."
    train, held_out = (training_tasks(["qa1"], tmp_path, flag)["qa1"].questions for flag in (False, True))
    assert (train, held_out) == (stories.questions[:2], stories.questions[2:])


class Oracle:
    """Reads the answer off the text that it has seen. `slip` is a place in the answer that it gets wrong."""

    device, config = "cpu", None

    def __init__(self, slip=None):
        self.slip = slip

    def forward(self, ids, use_cache):
        following = torch.zeros_like(ids)
        for row, text in zip(following, map(as_bytes, ids), strict=True):
            asked = re.search(rb"(?:for|of) (\w+)(?: is|:) [\da-f-]+$|()pass key(?: is|:) \d+$", text)
            stated = dict(STATEMENT.findall(text[: asked.start()])).get(asked[1] or b"", b"?")
            row[-len(stated) - 1 :] = torch.tensor(list(b" " + stated))
            if self.slip is not None:
                row[self.slip] = 0
        return SimpleNamespace(logits=F.one_hot(following, 257))

    __call__ = forward


def score(model, task, length, count, window=None, rows=3):
    return Scorer(model, HAYSTACK, 0, rows, lambda tokens: None, window).score(NEEDLES[task], length, count)


@pytest.mark.parametrize("task", NEEDLES)
def test_a_model_that_is_given_the_answer_scores_all_and_one_slip_scores_none(task):
    assert score(Oracle(), task, 1030, 5) == [True] * 5
    assert not any(any(score(Oracle(slip), task, 1030, 2)) for slip in (-1, -4, -8))


def test_the_babi_scorer_passes_a_reader_of_the_story_and_fails_a_guess(tmp_path):
    class Reader:
        device = "cpu"

        def __init__(self, guess):
            self.guess = guess

        def forward(self, ids, use_cache):
            text = as_bytes(ids[0])
            asked = re.search(rb"Where is (\w+)\? Answer:", text)
            place = self.guess or re.findall(asked[1] + rb" \w+ to the( \w+)", text)[-1]
            following = (text[1 : asked.end()] + place).ljust(len(text))[: len(text)]
            return SimpleNamespace(logits=F.one_hot(torch.tensor([list(following)]), 257))

        __call__ = forward

    stories = Stories.read(write_babi(tmp_path), "qa1", "test")
    right, guessed = (
        np.mean(Scorer(Reader(guess), HAYSTACK, 0, 1, lambda tokens: None).score(stories, 600, 90))
        for guess in (None, b" attic")
    )
    assert right == 1 and guessed == pytest.approx(stories.chance(), abs=0.12)


def test_a_window_hides_the_early_facts():
    assert score(Oracle(), "number", 2000, 5, window=700) == [False, False, False, True, True]


def test_the_guide_moves_even_a_closed_gate_and_makes_other_memories_forget():
    roles = torch.tensor([[Role.FILLER, Role.TEXT, Role.VALUE, Role.ANSWER]])
    logits = torch.full((1, 4, 2), CLOSED_LOGIT - 0.01, requires_grad=True)
    forgetting = torch.tensor([0.001, 0.2]).repeat(1, 4, 1).requires_grad_()
    assert not write_strength(logits).any() and write_strength(logits + 0.02).all()
    guide_loss(
        [SimpleNamespace(forgetting=forgetting), SimpleNamespace(strength_logit=logits)], roles
    ).backward()
    assert logits.grad.sign()[0, :, 0].tolist() == [1, 1, -1, 0]
    assert forgetting.grad.sign()[0, 0].tolist() == [-1, 0]


@pytest.mark.parametrize("variant", ["mac", "mag", "hope"])
def test_a_trace_holds_the_logit_of_its_strength(variant):
    model, ids = make_model(variant=variant), torch.randint(32, (2, 21))
    for trace in (*model(ids, output_traces=True).traces, *model(ids[:, :1], output_traces=True).traces):
        torch.testing.assert_close(write_strength(trace.strength_logit), trace.strength)
    with fw.writes_disabled(model):
        assert not model(ids, output_traces=True).traces[0].strength.any()
