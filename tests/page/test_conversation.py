"""The page against a scripted server, which can pause, fail and say anything."""

import json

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


def test_folded_reasoning_turns_into_an_answer(chat, script, expect):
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
    script.say(("ne", "lookup"), "** ", ("", "lookup"), "🙂")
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
    expect(chat.turn.locator(".legend > *")).to_have_text(["draft 2", "lookup 2", "model 4"])
    expect(chat.turn.locator(".prose .draft")).to_have_text(["see", " is ", "fi"])
    expect(chat.turn.locator(".prose .lookup")).to_have_text(["ne"])
    for source, line in {"draft": "solid", "lookup": "dotted", "model": "none"}.items():
        expect(chat.answer.locator(f".{source}").first).to_have_css("border-bottom-style", line)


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
    wait_until(lambda: not script.streams)  # the page has hung up

    chat.button("Retry").click()
    script.say("Anew")
    script.close()
    expect(chat.turn.locator(".error")).to_contain_text("closed before the answer ended")
    expect(chat.answer).to_have_text("Anew")


def test_a_retry_keeps_the_old_answer_until_new_text_arrives(chat, script, expect):
    answer(chat, script, "Hello", "Old")
    chat.set_offline(True)
    chat.button("Retry").click()
    expect(chat.turn.locator(".error")).to_contain_text("cannot be reached")
    chat.set_offline(False)

    chat.button("Retry").click()
    script.finish()
    expect(chat.turn.locator(".error")).to_contain_text("new answer was empty")
    for interrupt in (chat.button("Stop").click, chat.page.reload):
        chat.button("Retry").click()
        expect(chat.turn.locator(".note")).to_have_text("Reading…")
        expect(chat.answer).to_have_text("Old")
        wait_until(lambda: script.streams)
        interrupt()
        chat.wait_for_end()
        expect(chat.answer).to_have_text("Old")
        expect(chat.turn.locator(".note, .error")).to_have_count(0)
        wait_until(lambda: not script.streams)

    chat.button("Retry").click()
    script.say("New")
    expect(chat.turns.locator(".answer")).to_have_text(["New"])
    assert all(request["messages"] == [user("Hello")] for request in script.requests)


def another_tab(chat):
    page = chat.page.context.new_page()
    page.goto(chat.page.url)
    return type(chat)(page)


def test_conversations_outlast_the_tab_and_a_deletion_can_be_undone(chat, script, expect):
    answer(chat, script, "First", "One")
    chat.ask("Second")
    script.say("Half of")
    expect(chat.answer).to_have_text("Half of")
    for _ in range(2):
        chat.button("New chat").click()
    expect(chat.turns).to_have_count(0)
    wait_until(lambda: not script.streams)
    answer(chat, script, "Third", "Three")

    later = another_tab(chat)
    chat.page.close()
    titles = later.page.locator("[data-action=open]")
    expect(titles).to_have_text(["Third", "First"])
    later.button("Open: First").click()
    expect(later.turns.locator(".answer")).to_have_text(["One", "Half of"])
    for title in ("First", "Third"):
        later.button(f"Delete: {title}").click()
    expect(later.turns).to_have_count(0)
    later.button("Undo delete").click()
    later.page.reload()
    expect(titles).to_have_text(["Third"])
    expect(later.answer).to_have_text("Three")


def test_two_tabs_lose_nothing_of_each_others(chat, script, expect):
    answer(chat, script, "First", "One")
    other = another_tab(chat)
    other.button("Open: First").click()
    answer(other, script, "Second", "Two")
    expect(chat.turns.locator(".answer")).to_have_text(["One", "Two"])

    chat.ask("Third")
    script.say("Thr")
    expect(chat.answer).to_have_text("Thr")
    other.button("Delete: First").click()
    expect(other.button("Open: First")).to_be_visible()  # the copy that is still being written
    script.say("ee")
    script.finish()
    other.button("Open: First").click()
    expect(other.turns.locator(".answer")).to_have_text(["One", "Two", "Three"])


def test_a_conversation_keeps_its_model_and_settings(chat, script, expect):
    script.other_models = [{"id": "embedder", "task": "embed"}, {"id": "big", "task": "generate"}]
    chat.page.reload()
    model, temperature = (chat.page.get_by_label(name) for name in ("Model", "Temperature"))
    expect(model.locator("option")).to_have_text([script.model, "big"])
    answer(chat, script, "Plain", "Yes")

    chat.button("New chat").click()
    model.select_option("big")
    chat.page.get_by_label("System prompt").fill("Be brief.")
    temperature.fill("-1")
    chat.ask("Refused")
    expect(temperature).to_be_focused()
    temperature.fill("0")
    answer(chat, script, "Set", "Yes")
    chat.button("New chat").click()
    chat.page.reload()
    answer(chat, script, "Inherited", "Yes")
    chat.button("Open: Plain").click()
    answer(chat, script, "Again", "Yes")

    sent = [(r["model"], r.get("temperature"), r["messages"][0]) for r in script.requests]
    plain = (script.model, None, user("Plain"))
    chosen = ("big", 0, {"role": "system", "content": "Be brief."})
    assert sent == [plain, chosen, chosen, plain]


def test_a_message_with_no_answer_is_marked_and_left_out(chat, script, expect):
    chat.set_offline(True)
    chat.ask("While it is down")
    chat.wait_for_end()
    chat.set_offline(False)
    answer(chat, script, "Nothing", "")
    expect(chat.turn).to_contain_text("answer was empty")
    answer(chat, script, "Blank", " \n")
    chat.ask("Only thought")
    script.say("Hmm", field="reasoning_content")
    script.finish("length")
    chat.wait_for_end()
    chat.ask("Stopped at once")
    wait_until(lambda: script.streams)
    chat.button("Stop").click()
    wait_until(lambda: not script.streams)

    answer(chat, script, "At last", "Yes")
    expect(chat.turns.locator(".note")).to_contain_text(["left out of later requests"] * 5)
    assert script.requests[-1]["messages"] == [user("At last")]


def test_a_double_click_is_one_action(chat, script, expect):
    chat.message.fill("Hello")
    chat.button("Send").dblclick(delay=30)
    script.say("Still going")
    expect(chat.answer).to_have_text("Still going")
    chat.message.fill("A draft")
    chat.button("Stop").dblclick(delay=30)
    expect(chat.turn).to_contain_text("Stopped.")
    expect(chat.message).to_have_value("A draft")
    assert len(script.requests) == 1


def test_the_view_follows_while_the_user_types(chat, script, expect):
    chat.ask()
    script.say("line\n\n" * 40)
    last_line = chat.answer.locator("p").last
    expect(last_line).to_be_in_viewport()
    for typed in ("a\nb", "a\nb\nc\nd", "a\nb\nc\nde", "a"):
        chat.message.fill(typed)
        script.say("line\n\n" * 5, f"after {len(typed)}\n\n")
        expect(last_line).to_have_text(f"after {len(typed)}")
        expect(last_line).to_be_in_viewport()


def test_the_models_name_follows_the_server(chat, script, expect):
    name = chat.page.locator("#model")
    expect(name).to_have_text(script.model)
    script.model = "second"
    answer(chat, script, "Hello", "Hi")
    expect(name).to_have_text("second")
    script.model = "third"
    chat.page.evaluate("dispatchEvent(new Event('focus'))")
    expect(name).to_have_text("third")


def test_a_silent_server_is_reported_and_waited_for(chat, script, expect):
    def wait_until_reported():
        wait_until(lambda: chat.page.clock.fast_forward(20_000) or alert.count())
        expect(alert).to_contain_text("not responding")

    alert, held = chat.page.get_by_role("alert"), []
    chat.page.clock.install()
    chat.page.route("**/chat/completions", lambda route: held.append(route))
    chat.ask()
    wait_until_reported()  # before the reply's headers
    wait_until(lambda: alert.count() and held)
    held[0].continue_()
    script.say("Late")
    expect(chat.answer).to_have_text("Late")
    expect(alert).to_have_count(0)
    wait_until_reported()  # in mid-stream
    script.model = "still there"
    chat.page.evaluate("dispatchEvent(new Event('focus'))")
    expect(chat.page.locator("#model")).to_have_text(script.model)
    assert alert.count()  # another request's answer does not end this one's silence
    script.say("r")
    script.finish()
    expect(chat.answer).to_have_text("Later")
    expect(alert).to_have_count(0)


def test_a_phone_shows_the_whole_of_a_number(visit, script, expect):
    room_left = """list => {
      const pen = document.createElement("canvas").getContext("2d");
      pen.font = getComputedStyle(list).font;
      const marker = pen.measureText(`${list.lastChild.value}. `).width;
      return list.lastChild.getBoundingClientRect().left - marker;
    }"""
    with visit(script.url, viewport={"width": 375, "height": 667}) as chat:
        answer(chat, script, "Seconds?", "86400.\n\n1969. A year\n\n99. a\n\nb\n\n888. c")
        expect(chat.answer.locator("> p")).to_have_text(["86400.", "1969. A year", "b"])
        first, second = (each.evaluate(room_left) for each in chat.answer.locator("ol").all())
        assert min(first, second) > 0


def test_a_conversation_stored_by_the_last_release_opens(chat, script, expect):
    parts = {"reasoning": {"text": "", "marks": ""}, "answer": {"text": "Hi", "marks": "Dd"}}
    turn = {"question": "Hello", **parts, "rates": None, "ending": "stop", "error": ""}
    stored = json.dumps(json.dumps([turn]))
    chat.page.add_init_script(f"sessionStorage['mlcspec:/behind/proxy/:turns'] = {stored}")
    chat.page.reload()
    chat.switch.check()
    expect(chat.answer.locator(".draft")).to_have_text("Hi")


def test_code_and_answers_are_copied_as_written(chat, script, expect):
    program = "if a < b:\n\tprint('*é*')"
    chat.ask()
    chat.switch.check()
    script.say("**Run**\n```py\n", (program, "lookup"))
    chat.button("Copy code").evaluate(  # it says so only for a moment
        """button => new MutationObserver(() => (window.said ??= button.textContent))
          .observe(button, { subtree: true, characterData: true })"""
    )
    chat.button("Copy code").click()  # while it is being written
    wait_until(lambda: chat.page.evaluate("window.said") == "Copied")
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
        chat.page.wait_for_timeout(600)  # or this tap and Send's could be one double tap
        chat.button("Stop").tap()
        expect(chat.turn).to_contain_text("Stopped.")

        chat.button("Menu").tap()
        expect(chat.page.get_by_label("System prompt")).to_be_in_viewport(ratio=1)
        chat.page.locator("[data-action=open]").tap()
        expect(chat.message).to_be_visible()
