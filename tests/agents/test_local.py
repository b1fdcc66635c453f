"""`Assistant` with a Hugging Face model. tests/reader/test_answers.py has its prompts and its sampling."""

from dataclasses import replace

import pytest
import torch
from answering import model, script, text_of
from tiny_models import TOKENIZER, tiny

import fastweights as fw
from fastweights.common.errors import InputError
from fastweights.lab.samples.tokenizer import byte_tokenizer

CODE = "What is the vault code?"
TEMPLATE = "{% for m in messages %}{{ m.content }}\n{% endfor %}"


@pytest.fixture
def memory(store):
    store.tenant("ada").remember("The vault code is kestrel9041.")
    return store.tenant("ada")


def chatting(memory, opening="", base=None):
    (tokenizer := byte_tokenizer()).chat_template = TEMPLATE + opening
    return fw.Assistant(memory, base or model(), tokenizer=tokenizer)


def test_a_folder_and_an_object_answer_alike_and_the_object_keeps_its_mode(memory, tmp_path):
    (base := tiny("gpt2", max_position_embeddings=300).train()).save_pretrained(tmp_path / "model")
    TOKENIZER.save_pretrained(tmp_path / "model")
    assistants = fw.Assistant(memory, tmp_path / "model"), fw.Assistant(memory, base, tokenizer=TOKENIZER)
    one, other = (each.ask(CODE, max_new_tokens=8) for each in assistants)
    assert one == other and one.new_tokens and one.sources[0].id and base.training


@pytest.mark.parametrize(("opening", "start"), [("<think>\n", ""), ("", " <think>")])
def test_thinking_is_no_part_of_the_answer_or_its_tokens(memory, opening, start):
    assistant, pieces = chatting(memory, opening), []
    prompts = script(assistant, f"{start}Hm, END.</think>Yes, it is.")
    answer = assistant.ask(CODE, max_new_tokens=3, stop="END", on_text=pieces.append)
    assert (answer.text, "".join(pieces), answer.finish_reason) == ("Yes", "Yes", "length")
    assert text_of(prompts[0]).rstrip().endswith("<think>") == bool(opening)


@pytest.mark.parametrize("thought", [ord("m"), 256], ids=["without end", "ends the reply"])
def test_thinking_that_does_not_close_is_closed_in_time_for_an_answer(memory, thought):
    def predict(ids, cache):
        read = (cache or "") + text_of(ids.tolist())
        token = ord("a") if read.endswith("</think>\n\n") else 256 if "</think>" in read else thought
        return torch.eye(257)[token], read

    (assistant := chatting(memory, "<think>"))._model.predict = predict
    answer = assistant.ask(CODE)
    assert (answer.text, answer.finish_reason) == ("a", "stop")
    assert answer.prompt_tokens + answer.new_tokens < 400


def test_a_larger_model_gets_more_and_dated_quotations(memory):
    memory.remember_many(f"The vault code {number} is " + "long " * 10 for number in range(30))
    assistant = chatting(memory, base=tiny(max_position_embeddings=4096))
    prompts, few = script(assistant), assistant.ask(CODE).sources
    assistant._model.parameters = 10**9
    assert len(assistant.ask(CODE).sources) > 5 > len(few) >= len(assistant.ask(CODE, budget=50).sources)
    assert ["From chat, 20" in text_of(each) for each in prompts[:2]] == [False, True]


def test_a_tiny_model_sees_a_whole_hit_and_then_its_most_pertinent_sentence(store):
    text = "The vault is old. Its code is kestrel9041, says the vault's keeper. Nobody goes there."
    store.tenant("bo").remember(text)
    prompts = script(assistant := chatting(store.tenant("bo")))
    assert [source.text for source in assistant.ask(CODE, min_score=0).sources] == [text]
    again = "Its code is kestrel9041, says the vault's keeper."
    assert f"Text: {text}\n\nText: {again}\n\nQuestion: {CODE}" in text_of(prompts[0])


def test_a_tiny_model_is_spared_a_hit_far_behind_the_best(memory):
    assistant, (best,) = chatting(memory), memory.recall(CODE)
    hits = [replace(best, id=str(x), text=str(x), relevance=x) for x in (0.9, 0.89, 0.5)]
    assistant._recall = lambda *_, **__: hits
    script(assistant)
    assert [len(assistant.ask(CODE, min_score=least).sources) for least in (None, 0.25)] == [2, 3]


def test_a_tiny_model_gets_a_row_of_a_long_table_with_its_header(memory):
    rows = "".join(f"| town{number}x | {number} |\n" for number in range(60))
    memory.remember_document(f"| Depot | Trucks |\n|---|---|\n{rows}", source="depots.md")
    assistant = fw.Assistant(memory, tiny(max_position_embeddings=2048), tokenizer=TOKENIZER)
    (source, *_) = assistant.ask("And town57x?", max_new_tokens=1, min_score=0).sources
    assert "town57x" in source.text and "Trucks" in source.text


def test_mistakes(memory, store):
    for arguments in ((store, model()), (memory, 3)):
        with pytest.raises(TypeError, match="give a"):
            fw.Assistant(*arguments)
    for options, phrase in (
        ({"tokenizer": None}, "give tokenizer="),
        ({"context": 401}, "400 positions"),
        ({"dtype": torch.float16}, "its own device"),
    ):
        with pytest.raises(InputError, match=phrase):
            fw.Assistant(memory, model(), **{"tokenizer": TOKENIZER} | options)
