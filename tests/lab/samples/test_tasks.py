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
from fastweights.common.errors import InputError
from fastweights.lab.samples.haystack import Haystack, Role, join
from fastweights.lab.samples.tasks import LISTINGS, NEEDLES, Stories, needle_task, training_task
from fastweights.lab.samples.tokenizer import byte_tokenizer
from fastweights.lab.scoring import Scorer, pieces
from fastweights.lab.training.batches import guide_loss
from fastweights.layers.gates import CLOSED_LOGIT, write_strength

TOKENIZER = byte_tokenizer()
HAYSTACK = Haystack(np.array(list(TEXT.encode())), TOKENIZER)
EXACT = [name for name in NEEDLES if name not in LISTINGS]
STATEMENT = re.compile(rb"(?:[Pp]ass key|magic \w+ (?:for|of) (\w+))(?: is|:| =| to| as) ([\da-f-]{7,})")


def draw(task, seed, length, depth, haystack=HAYSTACK):
    runs = haystack.sample(
        NEEDLES.get(task, task) if isinstance(task, str) else task, np.random.default_rng(seed), length, depth
    )
    return join(runs.spans)


def as_bytes(ids):
    return bytes(ids.tolist())


@given(st.sampled_from(EXACT), st.integers(0, 2**32), st.integers(260, 3000), st.floats(0, 1))
def test_the_answer_is_the_last_value_stated_for_the_key(task, seed, length, depth):
    ids, roles = draw(task, seed, length, depth)
    *facts, (key, answer) = STATEMENT.findall(as_bytes(ids))
    assert len(ids) == length and as_bytes(ids).endswith(answer)
    assert len(facts) == {"multikey": 4, "overwrite": 2}.get(task, 1)
    assert dict(facts)[key] == answer
    assert as_bytes(ids[roles == Role.ANSWER]) == b" " + answer
    assert as_bytes(ids[roles == Role.VALUE]) == b"".join(value for _, value in facts)


@pytest.mark.parametrize("task", EXACT)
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
    assert sum(len(piece) - 1 for piece in pieces((span.ids for span in runs.spans), 512)) == 4_999_999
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
    train, held_out = (training_task("qa1", tmp_path, flag).questions for flag in (False, True))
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


@pytest.mark.parametrize("task", EXACT)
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


@given(st.integers(0, 2**32), st.integers(300, 3000), st.floats(0, 1))
def test_multivalue_asks_for_the_four_numbers_of_one_key(seed, length, depth):
    ids, roles = draw("multivalue", seed, length, depth)
    keys, values = zip(*STATEMENT.findall(as_bytes(ids[roles != Role.ANSWER])), strict=True)
    assert len(ids) == length and len(set(keys)) == 1 and len(set(values)) == 4
    assert as_bytes(ids).count(keys[0]) == 5
    assert as_bytes(ids[roles == Role.ANSWER]) == b" " + b", ".join(values) + b"."


@given(st.integers(0, 2**32), st.integers(200, 3000), st.floats(0, 1))
def test_variable_tracking_asks_for_a_chain_of_four_hops(seed, length, depth):
    ids, roles = draw("variable-tracking", seed, length, depth)
    text, values = as_bytes(ids[roles != Role.ANSWER]), {}
    for name, source in re.findall(rb"([A-Z]{5}) = (\d{5}|[A-Z]{5})\.", text):
        values[name] = source if source.isdigit() else values[source]
    assert list(values.values()) == [re.findall(rb"\d{5}", text)[-1]] * 5 and b"whale" not in text
    assert as_bytes(ids[roles == Role.ANSWER]) == b" " + b", ".join(values) + b"."


class Lister:
    """Replies to multivalue with `reply` of the numbers that it has seen. "$" is its end of text."""

    device, config = "cpu", None

    def __init__(self, reply):
        self.reply = reply

    def forward(self, ids, use_cache):
        following = []
        for text in map(as_bytes, ids % 256):
            asked = re.search(rb"numbers for \w+ are|every magic number of \w+:", text)
            reply = self.reply([value for _, value in STATEMENT.findall(text[: asked.start()])])
            following.append(reply.ljust(200)[len(text) - asked.end()])
        tokens = torch.tensor(following)[:, None]
        return SimpleNamespace(logits=F.one_hot(tokens.masked_fill(tokens == ord("$"), 256), 257))

    __call__ = forward


@pytest.mark.parametrize(
    ("reply", "share"),
    [
        (lambda values: b" I think " + b" and ".join(reversed(values)), 1),
        (lambda values: b" ".join([values[2]] * 4), 0.25),
        (lambda values: b" %b %b$ %b %b" % tuple(values), 0.5),
        (lambda values: b" %b0 %b %b %b" % tuple(values), 0.75),
        (lambda values: b" " * 80 + b" ".join(values), 0),
    ],
    ids=["any order", "a repeat", "the end of text", "a longer number", "too late"],
)
def test_a_listing_scores_the_share_of_its_values_in_the_reply(reply, share):
    assert score(Lister(reply), "multivalue", 530, 2) == [share] * 2


@pytest.mark.parametrize("piece", [8, 512])
def test_rows_with_answers_of_different_lengths_get_the_replies_of_generate(piece, monkeypatch):
    def task(rng, depth):
        answer = " " + "x" * int(rng.integers(1, 12))
        return fw.data.Problem([], [], "\nSay:", answer, expected=["x"])

    model, replies = make_model(vocab_size=257, tie_word_embeddings=False), []
    monkeypatch.setattr("fastweights.lab.scoring._share_found", lambda _, reply: replies.append(reply))
    monkeypatch.setattr("fastweights.pretrained.context.PIECE_TOKENS", piece)
    Scorer(model, HAYSTACK, 0, 3, lambda tokens: None).score(task, 40, 3)
    assert len(set(map(len, replies))) > 1
    for number, reply in enumerate(replies):
        ids, roles = torch.from_numpy(
            join(HAYSTACK.sample(task, np.random.default_rng([0, 40, number, 1]), 40, 0).spans)
        )
        prompt, size = ids[roles != Role.ANSWER], int((roles == Role.ANSWER).sum())
        assert reply == TOKENIZER.decode(
            model.generate(prompt[None], max_new_tokens=2 * size)[0, len(prompt) :]
        )


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ("None", "returned NoneType"),
        ("1 / 0", r"ZeroDivisionError at .*mine.py, line 4"),
        ("Problem(['a'], [0], 'q', 'a')", "not a Fact"),
        ("Problem([fact], [], 'q', 'a')", "a depth for each fact"),
        ("Problem([fact, fact], [0.6, 0.5], 'q', 'a')", "rising"),
        ("Problem([fact], [2], 'q', 'a')", "from 0 to 1"),
        ("Problem([fact], [0], 'q', '')", "not empty"),
        ("Problem([fact], [0], 'q', 'a', expected='abc')", "list of strings"),
        ("Problem([fact], [0], 'q', 'a', spacing=0)", "spacing"),
    ],
)
def test_a_fault_in_a_users_task_is_named(tmp_path, result, cause):
    code = "from fastweights.data import Fact, Problem\nfact = Fact('a', ' b', '')"
    (tmp_path / "mine.py").write_text(f"{code}\ndef task(rng, depth):\n    return {result}")
    with pytest.raises(InputError, match=cause):
        draw(needle_task(f"{tmp_path}/mine.py:task"), 0, 100, 0)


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

    first = logits.detach().requires_grad_()
    traces = [SimpleNamespace(strength_logit=first), SimpleNamespace(strength_logit=logits)]
    guide_loss(traces, roles, all_long_term=True).backward()
    assert first.grad.sign()[0, :, 0].tolist() == [1, 1, -1, 0]


@pytest.mark.parametrize("variant", ["mac", "mag", "hope"])
def test_a_trace_holds_the_logit_of_its_strength(variant):
    model, ids = make_model(variant=variant), torch.randint(32, (2, 21))
    for trace in (*model(ids, output_traces=True).traces, *model(ids[:, :1], output_traces=True).traces):
        torch.testing.assert_close(write_strength(trace.strength_logit), trace.strength)
    with fw.writes_disabled(model):
        assert not model(ids, output_traces=True).traces[0].strength.any()
