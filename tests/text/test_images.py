"""Images in prompts, with the templates that each family's authors published."""

from dataclasses import replace
from functools import cache

import pytest
from image_files import claiming, image_url, plain, text

from chat_templates import published_template
from mlcspec import templates
from mlcspec.engine.preprocessor import Preprocessor
from mlcspec.errors import ContextLengthError, RequestError
from mlcspec.spec.vision import Vision
from mlcspec.stages.gen_config import gen_config
from mlcspec.templates.render import render
from mlcspec.text.prompts.chat_tokenizer import ChatTokenizer
from mlcspec.text.prompts.image_parts import placeholder
from mlcspec.vision.access import MediaAccess
from mlcspec.vision.picture import Picture
from tool_models import Family, published, user

RED, BLUE = plain("red", (64, 32)), plain("blue", (32, 32))
ANSWER = {"role": "assistant", "content": "Yes"}
CALLS = [{"id": name, "function": {"name": "look", "arguments": {}}} for name in "ab"]
CALLING = {"role": "assistant", "content": "", "tool_calls": CALLS}
QWEN = ("<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>", "<|image_pad|>")
MARKS = {  # what is written, the placeholder, a row's token, and what is before and after the rows
    "qwen3_6": QWEN,
    "qwen3_8": QWEN,
    "gemma3": (*["<start_of_image>"] * 2, "<soft>", "\n\n<start_of_image>", "<end_of_image>\n\n"),
    "gemma4_v10": (*["<|image|>"] * 3, "<|image>", "<image|>"),
    "smolvlm": (*["<image>"] * 3, "<fake>", "<fake>"),
}
each_template = pytest.mark.parametrize("name", MARKS)


@pytest.fixture(scope="module")
def model_of(checkpoint, tmp_path_factory):
    """Its image tokens are not even special, and a row takes 32 by 32 pixels."""

    @cache
    def make(name, conv_template=None):
        keys = ("written", "placeholder", "row_token", "before", "after")
        marks = dict(zip(keys, MARKS[name], strict=False))
        vision = Vision(cell=32, resizing="bounded", most_pixels=2**20, **marks)
        tokens = sorted({*"".join(MARKS[name]).replace("><", "> <").split()})
        smol = Family(published_template(name), ("<|im_start|>", "<end_of_utterance>"))
        family = smol if name == "smolvlm" else published(name)
        source = checkpoint(replace(family, ordinary=(*family.ordinary, *tokens)).files())
        folder = tmp_path_factory.mktemp("artifact")
        config = gen_config(source, "q0f32", folder, standalone=False)
        config = config.model_copy(update={"vision": vision})
        return Preprocessor(name, config, ChatTokenizer.open(folder, config, conv_template), 4096)

    return make


def shown(model, *messages):
    """The prompt, and the files of its pictures, whose rows are checked to be there."""
    ids, _, pictures = model.chat_prompt(messages, model.context_size)
    assert len(model.picture_tokens().spans(ids, pictures)) == len(pictures)
    return model.tokenizer.decode(ids, skip_special_tokens=False), [each.data for each in pictures]


def result(call, *parts):
    return {"role": "tool", "tool_call_id": call, "content": list(parts)}


@each_template
def test_the_prompt_is_the_templates_own(model_of, name):
    model, tokens = model_of(name), model_of(name).picture_tokens()
    red, blue = image_url(RED), image_url(BLUE)
    chat = [user([red, text(" One "), blue]), ANSWER, user([text("Two\n"), blue, red, text("?")])]
    chat[1] = ANSWER | {"content": [text("Yes")]}
    as_transformers = [
        each | {"content": [p if "text" in p else {"type": "image"} for p in each["content"]]}
        for each in chat
    ]
    own = templates.Template("own", published_template(name))
    expected, files = render(own, as_transformers, {}), [RED, BLUE, BLUE, RED]
    first, *rests = expected.split(tokens.placeholder)
    texts = (tokens.text_of(Picture.read(file)) for file in files)
    expected = first + "".join(a + b for a, b in zip(texts, rests, strict=True))
    prompt, pictures = shown(model, *chat)
    assert (prompt.removeprefix("<s>"), pictures) == (expected, files)


def test_a_template_that_takes_only_parts_gets_text_in_one(model_of):
    model = model_of("smolvlm")
    assert "User: Hi<end_of_utterance>\nAssistant: Yes" in shown(model, user("Hi"), ANSWER)[0]
    assert model.tokenizer.added["<end_of_utterance>"] in model.tokenizer.stop_token_ids


@each_template
def test_text_that_spells_an_images_tokens_stays_text(model_of, name):
    model, spelled = model_of(name), " ".join(MARKS[name])

    def added(words):
        chat = [user([text(words), image_url(RED)]), ANSWER | {"content": words}, user(words)]
        assert shown(model, *chat)[0].count(words.strip()) == 3
        return [token for token in model.tokenize(chat) if token >= 256]

    assert added(spelled) == added("plain")


@each_template
def test_pictures_stay_with_their_messages_wherever_those_are_moved(model_of, name):
    green, white = plain("green"), plain("white")
    system = {"role": "system", "content": [text("ONE"), image_url(green)]}
    late, early = (
        result("b", text("FOUR"), image_url(BLUE)),
        result("a", text("TWO"), image_url(RED)),
    )
    chat = [system, user("Hi"), CALLING, late, early, user([text("FIVE"), image_url(white)])]
    model = model_of(name)
    prompt, pictures = shown(model, *chat)
    assert pictures == [green, RED, BLUE, white]
    row = model.config.vision.row_token
    assert row in prompt[prompt.index("TWO") : prompt.index("FOUR")]


def test_a_template_that_knows_no_images_gets_their_tokens_as_text(model_of):
    prompt, _ = shown(model_of("qwen3_6", "chatml"), user([image_url(BLUE), text("Hi")]))
    assert f"user\n{QWEN[0]}Hi<|im_end|>" in prompt


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (image_url(RED[:60]), "The image is damaged"),
        (image_url(claiming(9000, 9000)), "over 80 million pixels"),
        (image_url(plain("red", (900, 1))), "200"),
        (image_url("file:///absent.png"), "--allowed-local-media-path"),
        ({"type": "input_image", "file_id": "file-1"}, "nothing is stored"),
        ({"type": "image", "source": {}}, "no address"),
    ],
)
def test_what_cannot_be_read_is_refused_wherever_it_is(model_of, part, words):
    model, question = model_of("qwen3_6"), user([image_url(RED), part])
    calling = [user("Hi"), CALLING]
    for place, chat in [
        ("", [question]),
        ("", [*calling, result("a", text("Done")), question]),
        (", in a tool's result", [*calling, result("a", *question["content"])]),
        (", in an earlier message", [question, user("And?")]),
        (", in an earlier message", [question, ANSWER, user("And?")]),
    ]:
        with pytest.raises(RequestError, match=f"^Image 2 of 2{place}: .*{words}"):
            shown(model, *chat)


def test_a_model_that_cannot_see_refuses_only_a_new_picture(model_of):
    blind = replace(model_of("qwen3_6"), media=MediaAccess(most_images=0))
    question = user([text("A"), image_url(RED), image_url(BLUE[:60]), text("B")])
    for chat in ([question], [question, {"role": "system", "content": "Be brief"}]):
        with pytest.raises(RequestError, match="allows no images"):
            shown(blind, *chat)
    with pytest.raises(RequestError, match="allows no images"):
        blind.chat_prompt([question, ANSWER], None, continue_final_message=True)
    beside_a_result = [user("Hi"), CALLING, result("a", text("Done")), question]
    in_a_result = [user("Hi"), CALLING, result("a", *question["content"])]
    note = placeholder("image")
    for chat in ([question, ANSWER, user("Hi")], beside_a_result, in_a_result):
        prompt, pictures = shown(blind, *chat)
        assert not pictures and f"A\n{note}\n{note}\nB" in prompt


def test_a_request_has_limits_which_hold_before_anything_is_decoded(model_of):
    model = replace(model_of("qwen3_6"), media=MediaAccess(most_images=7))
    for count, words in {8: "8 images, and the limit is 7", 7: "500 million pixels"}.items():
        with pytest.raises(ContextLengthError, match=words):
            shown(model, user([image_url(claiming(8900, 8900))] * count))
    with pytest.raises(ContextLengthError, match="images take 6 tokens"):
        shown(replace(model, context_size=5), user([image_url(RED)] * 3))
