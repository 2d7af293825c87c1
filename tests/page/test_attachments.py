"""Pictures in the page, against a scripted server."""

import base64

import pytest
from image_files import address, encoded, image_url, plain, saved, text
from PIL import Image

from mlcspec.vision.picture import Picture
from serving import wait_until

pytestmark = pytest.mark.browser

RED, GREEN, BLUE = map(plain, ["red", "green", "blue"])
GIVE = """([kind, data, texts]) => {
  const given = new DataTransfer();
  const bytes = Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0));
  given.items.add(new File([bytes], "a.png", { type: "image/png" }));
  for (const type of texts) given.setData(type, "Copied");
  const options = { bubbles: true, cancelable: true, clipboardData: given, dataTransfer: given };
  const event = new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options);
  return !document.querySelector("main").dispatchEvent(event);
}"""
COPY = """async (data) => {
  const bytes = Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0));
  const blob = new Blob([bytes], { type: "image/png" });
  await navigator.clipboard.write([new ClipboardItem({ "image/png": blob })]);
}"""
STORED = """() => new Promise((resolve) => {
  indexedDB.open(`mlcspec:${location.pathname}:`).onsuccess = ({ target: { result } }) => {
    const count = result.transaction("pictures").objectStore("pictures").count();
    count.onsuccess = () => resolve(count.result);
  };
})"""


def choose(chat, *files, kind="image/png"):
    with chat.page.expect_file_chooser() as chooser:
        chat.button("Add images").click()
    chooser.value.set_files([{"name": "a", "mimeType": kind, "buffer": data} for data in files])


def answer(chat, script, question):
    asked = len(script.requests)
    chat.ask(question)
    wait_until(lambda: chat.page.title() and len(script.requests) > asked)
    script.say("Seen")
    script.finish()
    chat.wait_for_end()
    return script.requests[-1]["messages"]


def picture_in(part):
    return Picture.read(base64.b64decode(part["image_url"]["url"].partition(",")[2]))


def test_pictures_come_by_button_drop_and_paste(chat, script, expect):
    waiting = chat.page.locator("#attached img")
    choose(chat, GREEN, RED)
    chat.button("Remove image 1").click()
    assert chat.page.evaluate(GIVE, ["drop", encoded(GREEN), []])
    assert not chat.page.evaluate(GIVE, ["paste", encoded(RED), ["text/plain", "text/html"]])
    chat.page.evaluate(COPY, encoded(BLUE))
    chat.message.press("Control+V")
    expect(waiting).to_have_count(3)
    (message,) = answer(chat, script, "Which?")
    red, green, blue, question = message["content"]
    assert [red, green, question] == [image_url(RED), image_url(GREEN), text("Which?")]
    assert picture_in(blue).image.getpixel((0, 0)) == (0, 0, 255)
    expect(waiting).to_have_count(0)
    expect(chat.turn.get_by_role("img")).to_have_count(3)


def test_pictures_outlast_the_tab_and_go_with_their_conversation(chat, script, expect):
    choose(chat, RED)
    (first,) = answer(chat, script, "")
    context = chat.page.context
    chat.page.close()
    chat = type(chat)(context.new_page())
    chat.page.goto(script.url)
    chat.button("Open: Image").click()
    expect(chat.turn.get_by_role("img")).to_have_js_property("naturalWidth", 64)
    choose(chat, BLUE)
    expect(chat.button("Remove image 1")).to_be_visible()
    chat.page.reload()
    sent = answer(chat, script, "And this?")
    assert (sent[0], sent[2]["content"][0]) == (first, image_url(BLUE))

    chat.button("Delete: Image").click()
    wait_until(lambda: chat.page.evaluate(STORED) == 0)
    chat.button("Undo delete").click()
    wait_until(lambda: chat.page.evaluate(STORED) == 2)
    chat.page.reload()
    expect(chat.turn.get_by_role("img")).to_have_attribute("src", address(BLUE))


def test_a_large_photo_is_scaled_down_upright_and_a_damaged_one_is_named(chat, script, expect):
    exif = Image.Exif()
    exif[0x0112] = 6
    choose(chat, saved(Image.new("RGB", (5120, 200)), "JPEG", exif=exif), b"no", kind="image/jpeg")
    expect(chat.page.locator("#notice")).to_contain_text("a is damaged")
    (message,) = answer(chat, script, "What?")
    photo, _ = message["content"]
    assert picture_in(photo).size == (100, 2560)


def test_a_message_is_not_sent_without_a_picture_that_fails_late(chat, script, expect):
    chat.page.evaluate("() => { createImageBitmap = () => new Promise((_, no) => (fail = no)) }")
    choose(chat, RED)
    chat.ask("What?")
    chat.page.evaluate("fail()")
    assert chat.message.input_value() == "What?"
    expect(chat.page.locator("#notice")).to_contain_text("a is damaged")
    expect(chat.turns).to_have_count(0)


def test_a_refused_picture_is_back_in_the_box(chat, expect):
    refusal = {"error": {"message": "It has no vision tower."}}
    chat.page.route("**/completions", lambda route: route.fulfill(status=400, json=refusal))
    choose(chat, RED)
    chat.ask("What?")
    expect(chat.page.locator("#notice")).to_have_text("It has no vision tower.")
    expect(chat.message).to_have_value("What?")
    expect(chat.button("Remove image 1")).to_be_visible()
    expect(chat.turns).to_have_count(0)
