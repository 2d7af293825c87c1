"""The page against a scripted server, which can pause, fail and say anything."""

import pytest

from serving import wait_until

pytestmark = pytest.mark.browser


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def answer(chat, script, question, text):
    chat.ask(question)
    script.say(text)
    script.finish()
    chat.wait_for_end()


def clipboard(chat):
    return chat.page.evaluate("navigator.clipboard.readText()")


def test_an_answer_streams_with_its_reasoning_folded(chat, script, expect):
    chat.ask()
    script.say("Let me ", ("see", "draft"), field="reasoning_content")
    expect(chat.turn.locator("summary")).to_have_text("Thinking…")
    reasoning = chat.turn.locator(".reasoning")
    expect(reasoning).to_be_hidden()
    chat.turn.locator("summary").press("Enter")

    script.say("It", (" is **fi", "draft"))
    expect(chat.answer.locator("strong")).to_have_text("fi")
    expect(chat.turn.locator(".rates")).to_contain_text("≈2.00 tokens a round")
    chat.page.evaluate("getSelection().selectAllChildren(document.querySelector('strong'))")
    script.say(("ne", "lookup"), "** 🙂")
    script.finish("length")
    chat.wait_for_end()
    assert chat.page.evaluate("getSelection().toString()").startswith("fi")
    expect(reasoning).to_be_visible()
    expect(chat.turn.locator(".rates > *")).to_have_text(["12.5 tokens/s", "2.25 tokens a round"])
    expect(chat.page.get_by_role("status")).to_have_text(
        "It is fine 🙂 Cut short: the context is full."
    )

    expect(chat.turn.locator(".token")).to_have_count(0)
    chat.switch.press("Space")
    expect(chat.turn.locator(".legend > *")).to_have_text(["draft 2", "lookup 1", "model 3"])
    expect(chat.turn.locator(".prose .draft")).to_have_text(["see", " is ", "fi"])
    expect(chat.turn.locator(".prose .lookup")).to_have_text(["ne"])
    for guesser, line in {"draft": "solid", "lookup": "dotted", "model": "none"}.items():
        expect(chat.answer.locator(f".{guesser}").first).to_have_css("border-bottom-style", line)


def test_stop_retry_and_new_chat(chat, script, expect):
    chat.message.press("Enter")  # nothing to send
    chat.page.keyboard.type("a")
    chat.page.keyboard.press("Shift+Enter")
    chat.page.keyboard.type("b\n")
    script.say("Once upon")
    expect(chat.answer).to_have_text("Once upon")
    chat.ask("Too soon")
    expect(chat.message).to_have_value("Too soon")
    chat.page.keyboard.press("Escape")
    expect(chat.turn).to_contain_text("Stopped.")
    wait_until(lambda: not script.streams)  # the server has seen the client leave

    answer(chat, script, "Go on", "a time")
    chat.button("Retry").press("Enter")
    expect(chat.message).to_be_focused()
    script.say("a hill")
    expect(chat.turns.locator(".answer")).to_have_text(["Once upon", "a hill"])

    chat.button("New chat").click()
    expect(chat.turns).to_have_count(0)
    wait_until(lambda: not script.streams)
    answer(chat, script, "Afresh", "Yes")
    second = [user("a\nb"), assistant("Once upon"), user("Go on")]
    sent = [request["messages"] for request in script.requests]
    assert sent == [[user("a\nb")], second, second, [user("Afresh")]]


def test_a_reload_loses_nothing(chat, script, expect):
    answer(chat, script, "First", ("One", "draft"))
    chat.switch.check()
    chat.ask("Second")
    script.say("Half of")
    expect(chat.answer).to_have_text("Half of")
    chat.message.fill("Unsent")
    chat.page.reload()
    expect(chat.turns.locator(".answer")).to_have_text(["One", "Half of"])
    expect(chat.turns.locator(".answer .draft")).to_have_text(["One"])
    expect(chat.turn).to_contain_text("Stopped.")
    expect(chat.message).to_have_value("Unsent")

    chat.page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('full') } }")
    wait_until(lambda: not script.streams)
    answer(chat, script, "Third", "Three")
    expect(chat.page.get_by_role("alert")).to_contain_text("a reload will lose messages")


def test_a_failed_stream_keeps_its_text_and_says_why(chat, script, expect):
    chat.ask()
    script.say("So far")
    script.event({"error": {"message": "The <i>engine</i> has stopped."}})
    expect(chat.turn.locator(".error")).to_have_text("The <i>engine</i> has stopped.")
    expect(chat.answer).to_have_text("So far")
    script.close()
    wait_until(lambda: not script.streams)

    chat.button("Retry").click()
    script.close()
    expect(chat.turn.locator(".error")).to_contain_text("closed before the answer ended")

    chat.page.context.set_offline(True)
    chat.button("Retry").click()
    expect(chat.turn.locator(".error")).to_contain_text("cannot be reached")


def test_code_and_answers_are_copied_as_written(chat, script, expect):
    program = "if a < b:\n\tprint('*é*')"
    chat.ask()
    chat.switch.check()
    script.say("**Run**\n```py\n", (program, "lookup"))
    chat.button("Copy code").click()  # while it is being written
    expect(chat.button("Copied")).to_be_visible()
    assert clipboard(chat) == program
    script.finish()
    chat.button("Copy").click()
    wait_until(lambda: clipboard(chat) == f"**Run**\n```py\n{program}")

    chat.page.evaluate("navigator.clipboard.writeText = undefined")  # as over plain HTTP
    chat.turn.locator("figure button").click()
    wait_until(lambda: clipboard(chat) == program)


def test_hostile_text_stays_text(chat, script, expect):
    bait = script.url.replace("behind/proxy/", "bait")  # outside the page's prefix, so a stray
    markup = [
        "<script>window.owned = true</script>",
        f'<img src="{bait}" onerror="window.owned = true">',
        f"<iframe src='{bait}'></iframe><style>@import '{bait}';</style>",
        "</p></div><svg onload=window.owned=true>&lt;b&gt;",
    ]
    places = ["{}", "# {}", "> - {}", "`{}`", "```{0}\n{0}\n```", "| {0} |\n|-|\n| {0} |"]
    links = f'![a]({bait}) [b]({bait}"onfocus="window.owned=true) [c](javascript:window.owned=true)'
    text = "\n\n".join([*(place.format(line) for place in places for line in markup), links])
    chat.ask(text)
    script.say(text, field="reasoning_content")
    script.say((text, "draft"))
    script.finish()
    chat.wait_for_end()
    chat.switch.check()
    chat.page.reload()

    expect(chat.page.locator("#model")).to_have_text("<b>scripted</b>")
    assert chat.turn.locator(".question").text_content() == text
    for line in markup:
        expect(chat.answer).to_contain_text(line)
    expect(chat.turn.locator("script, img, iframe, style, svg, [onfocus]")).to_have_count(0)
    targets = chat.turn.locator("a").evaluate_all("links => links.map(link => link.href)")
    assert targets and all(target.startswith(bait) for target in targets)
    assert chat.page.evaluate("window.owned") is None


def test_a_phone_in_the_dark(visit, script, expect):
    phone = {"viewport": {"width": 320, "height": 560}, "is_mobile": True, "has_touch": True}
    with visit(script.url, **phone, color_scheme="dark") as chat:
        wide = "w" * 200
        chat.ask(wide)
        expect(chat.message).to_have_value(wide + "\n")
        chat.button("Send").tap()
        script.say(f"{wide}\n\n```{wide}\n{wide}\n```\n\n| {wide} |\n|-|\n\n", "line\n\n" * 30)
        last_line = chat.answer.locator("p").last
        expect(last_line).to_have_text("line")
        expect(last_line).to_be_in_viewport()

        chat.page.get_by_role("main").evaluate("main => main.scrollTo(0, 0)")
        script.say("more")
        expect(last_line).to_have_text("more")
        expect(last_line).not_to_be_in_viewport()  # whoever scrolls back is left to read

        for control in (chat.switch, chat.button("New chat"), chat.message, chat.button("Stop")):
            expect(control).to_be_in_viewport(ratio=1)
        frame = chat.page.locator("html, header, main, footer")
        widths = frame.evaluate_all("parts => parts.map(part => part.scrollWidth)")
        assert widths == [320] * 4
        expect(chat.page.locator("body")).to_have_css("background-color", "rgb(25, 26, 26)")
        chat.button("Stop").tap()
        expect(chat.turn).to_contain_text("Stopped.")
