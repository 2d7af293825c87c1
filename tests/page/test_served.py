"""The page as `mlcspec serve` gives it, with a tiny model, its draft and an API key."""

import json

import pytest

from scripted import scripted_engine
from serving import held, hosted, wait_until

pytestmark = pytest.mark.browser

# The model is random, so its answers are held to one length and to letters.
LETTERS = {"logit_bias": dict.fromkeys(range(ord("a"), ord("z") + 1), 100), "temperature": 0}
STEERING = LETTERS | {"max_tokens": 40}


@pytest.fixture
def chat(visit, server):
    def steer(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | STEERING))

    with visit(f"http://127.0.0.1:{server.port}/") as chat:
        chat.page.route("**/chat/completions", steer)
        yield chat


def give_key(chat, key):
    chat.page.get_by_role("textbox", name="API key").fill(key)
    chat.page.keyboard.press("Enter")


def test_the_key_is_asked_for_until_it_is_right(chat, server, expect):
    dialog = chat.page.get_by_role("dialog")
    expect(dialog).to_be_visible()
    chat.page.keyboard.press("Escape")
    expect(chat.page.get_by_role("alert")).to_contain_text("Press “Enter API key”")

    chat.ask()
    expect(dialog).to_be_visible()
    chat.page.keyboard.press("Escape")
    expect(chat.turn.locator(".error")).to_contain_text("Press “Enter API key”")
    chat.button("Enter API key").click()
    chat.button("Cancel").click()
    chat.page.evaluate("dispatchEvent(new Event('focus'))")
    chat.page.evaluate("fetch('v1/models')")  # answered after any request of the page's own
    expect(dialog).to_be_hidden()

    chat.button("Retry").click()
    give_key(chat, "wrong")
    expect(dialog).to_contain_text("refused that key")
    give_key(chat, f" {server.key} ")
    expect(chat.turn.locator(".rates")).to_contain_text("tokens/s")
    chat.wait_for_end()
    expect(chat.page.get_by_role("alert")).to_have_count(0)
    expect(chat.button("Enter API key")).to_be_hidden()

    chat.page.reload()
    expect(chat.page.locator("#model")).not_to_be_empty()
    expect(dialog).to_be_hidden()


def test_the_colours_and_rates_are_the_engines(chat, server, expect):
    give_key(chat, server.key)
    chat.wait_for_models()
    chat.switch.check()
    chat.ask("Hello")
    chat.wait_for_end()

    metrics = server.metrics()
    accepted, speed, rounds = (
        metrics[f"last_finished_request_{name}"]
        for name in ("accepted_tokens", "decode_tokens_per_s", "verify_rounds")
    )
    assert 0 < accepted < 40
    expect(chat.answer.locator(".draft, .lookup")).to_have_count(int(accepted))
    expect(chat.answer.locator(".model")).to_have_count(40 - int(accepted))
    figures = [float(text) for text in chat.turn.locator(".rates b").all_text_contents()]
    assert figures == [pytest.approx(speed, abs=0.051), pytest.approx(39 / rounds, abs=0.0051)]

    messages = [{"role": "user", "content": "Hello"}]
    plain = server.client.chat.completions.create(
        model="any", messages=messages, **STEERING, extra_body={"speculative": False}
    )
    assert chat.answer.text_content() == plain.choices[0].message.content


def test_a_message_that_does_not_fit_returns_to_the_box(chat, server, expect):
    too_long = "word " * 200
    body = {"messages": [{"role": "user", "content": too_long}], **STEERING}
    refusal = json.loads(server.fetch("/v1/chat/completions", body).text)["error"]
    give_key(chat, server.key)
    chat.wait_for_models()  # the dialog hands over the key a frame after it closes
    chat.ask(too_long)
    alert = chat.page.get_by_role("alert")
    expect(alert).to_contain_text(refusal["message"])
    expect(chat.message).to_have_value(too_long)
    expect(chat.turns).to_have_count(0)

    for _ in range(20):
        chat.ask("Hi")
        chat.wait_for_end()
        if alert.count():
            break
    expect(alert).to_contain_text("This conversation is full")
    chat.button("Start a new chat").click()
    chat.message.press("Enter")
    chat.wait_for_end()
    expect(chat.turns.locator(".question")).to_have_text(["Hi"])
    assert len(chat.answer.text_content()) == 40


def test_a_model_that_reasons_is_stopped_and_asked_again(visit, tmp_path, expect):
    with (
        scripted_engine(tmp_path) as engine,
        hosted(engine) as server,
        visit(f"http://127.0.0.1:{server.port}/") as chat,
    ):
        with held(engine):
            chat.ask()
            wait_until(lambda: server.metrics()["queue_size"] == 1)
            chat.button("Stop").click()
            wait_until(lambda: server.metrics()["queue_size"] == 0)
        expect(chat.turn).to_contain_text("Stopped.")

        engine.core.sampling.say("<think>\nHmm, <b>.\n</think>\n\n**Café** 🙂 <script>")
        chat.switch.check()
        chat.ask("Go on")
        chat.wait_for_end()
        expect(chat.turn.locator(".reasoning")).to_have_text("Hmm, <b>.")
        expect(chat.answer.locator("strong")).to_have_text("Café")
        assert "".join(chat.answer.locator(".token").all_text_contents()) == "Café 🙂 <script>"
        expect(chat.answer.locator(".lookup").first).to_be_visible()
        # The marks of reasoning, the first bytes of a character and the end have no text.
        counts = [
            int(text.split()[1]) for text in chat.turn.locator(".legend > *").all_inner_texts()
        ]
        metrics = server.metrics()
        assert sum(counts) == metrics["last_finished_request_completion_tokens"]
        assert sum(counts[:2]) == metrics["last_finished_request_accepted_tokens"]


def test_the_browser_is_told_to_refuse_markup_and_other_origins(browser, server, running_script):
    """The second line of defence, should the page's own code ever slip."""
    attempts = """async (elsewhere) => {
      const refused = (attempt) => attempt().then(() => false, () => true);
      return [
        await refused(async () => (document.body.innerHTML = "<b>")),
        await refused(() => fetch(elsewhere, { mode: "no-cors" })),
        await refused(() => fetch("health")),
      ];
    }"""
    with browser.new_page() as page:
        page.goto(f"http://127.0.0.1:{server.port}/")
        assert page.evaluate(attempts, running_script.url) == [True, True, False]
