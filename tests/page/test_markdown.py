"""The page's Markdown, drawn in the browser: whole, half-written and hostile."""

import re

import pytest

pytestmark = pytest.mark.browser

# Draws each text over the one before, as a stream does, and returns the HTML after each.
DRAW = """async ([texts, growing, coloured]) => {
  const load = (name) => import(`./page/${name}.js`);
  const [{ patch }, { markdown }, { Passage }] =
    await Promise.all(["dom", "markdown", "passage"].map(load));
  const box = document.createElement("div");
  return texts.map((text) => {
    const marks = coloured ? text.replace(/[^]/g, (c) => (/[a-z]/.test(c) ? "D" : "M")) : "";
    patch(box, markdown(new Passage(text, marks, growing)));
    return box.innerHTML;
  });
}"""


def link(href, text=None):
    safely = 'target="_blank" rel="noopener noreferrer"'
    return f'<a href="{href}" title="{href}" {safely}>{text or href}</a>'


def code(text, language=""):
    button = '<button type="button" data-action="copy-code">Copy code</button>'
    caption = f"<figcaption><span>{language}</span>{button}</figcaption>"
    return f'<figure>{caption}<pre tabindex="0" dir="ltr"><code>{text}</code></pre></figure>'


def table(head, body=""):
    inside = f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody>"
    return f'<div class="table" tabindex="0"><table>{inside}</table></div>'


URL = "http://127.0.0.1/a"
WHOLE = {
    "one\ntwo\r\n\r\nthree": "<p>one\ntwo</p><p>three</p>",
    "# A\ntext\n## *B*\nC\n===": "<h3>A</h3><p>text</p><h4><em>B</em></h4><h3>C</h3>",
    "a\n\n* * *\nb": "<p>a</p><hr><p>b</p>",
    "**a *b* c** ~~d~~": "<p><strong>a <em>b</em> c</strong> <del>d</del></p>",
    "***a*** _b_ **c**d": "<p><em><strong>a</strong></em> <em>b</em> <strong>c</strong>d</p>",
    "**a *b***": "<p><strong>a <em>b</em></strong></p>",
    "这是**粗体**文字": "<p>这是<strong>粗体</strong>文字</p>",
    r"\*a\* `*b*` `` ` ``": "<p>*a* <code>*b*</code> <code>`</code></p>",
    f"[**a**]({URL}_(b))": f"<p>{link(URL + '_(b)', '<strong>a</strong>')}</p>",
    f"({URL}_b_é). <{URL}>, {URL}.": f"<p>({link(URL + '_b_é')}). {link(URL)}, {link(URL)}.</p>",
    f"![picture]({URL})": f"<p>{link(URL, 'picture')}</p>",
    "> a\n> > b\n\nc": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><p>c</p>",
    "a:\n- b\n  - c\n\n- d": (
        "<p>a:</p><ul><li><p>b</p><ul><li><p>c</p></li></ul></li><li><p>d</p></li></ul>"
    ),
    "3. a\n  - b\n3. c": (
        '<ol><li value="3"><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>'
    ),
    "```py\n# *a*\n\n\tb\n```\nc": code("# *a*\n\n\tb", "py") + "<p>c</p>",
    "````\n```\na\n```\n````": code("```\na\n```"),
    "~~~\nnever closed": code("never closed"),
    "- a\n  ```\n  b\n\n    c\n  ```": "<ul><li><p>a</p>" + code("b\n\n  c") + "</li></ul>",
    "t\na | b\n:-:|--:\n| `c` | d\\|e |": "<p>t</p>"
    + table(
        '<th class="centre">a</th><th class="right">b</th>',
        '<tr><td class="centre"><code>c</code></td><td class="right">d|e</td></tr>',
    ),
}
JUST_TEXT = [
    "snake_case_name, 2*3*4, 2 * 3 * 4, x**2 + y**2, f(*args, **kwargs)",
    "**never closed, `nor this, [nor](this",
    "#hashtag -1 1.5 a | b x[i](y)",
    "[a](javascript:alert(1)) [b](JaVaScRiPt:alert(1)) [c](data:text/html,x) [d](/metrics)",
]
HALF_WRITTEN = {
    "a **b": "<p>a <strong>b</strong></p>",
    "a **b*": "<p>a <strong>b</strong></p>",
    "a **": "<p>a </p>",
    "a `b *c": "<p>a <code>b *c</code></p>",
    "a [b](http://12": "<p>a b</p>",
    "a **b\n\nc": "<p>a **b</p><p>c</p>",
    "a\n##": "<p>a</p>",
    "```py\nb\n``": code("b", "py"),
    "| a | b": table("<th>a</th><th>b</th>"),
    "| a | b |\n|--": table("<th>a</th><th>b</th>"),
}
DOCUMENT = "\n\n".join(text for text in WHOLE if "never closed" not in text)


@pytest.fixture(scope="module")
def draw(visit, running_script):
    with visit(running_script.url) as chat:

        def drawing(texts, growing=False, coloured=False):
            return chat.page.evaluate(DRAW, [list(texts), growing, coloured])

        yield drawing


def test_whole_text(draw):
    assert dict(zip(WHOLE, draw(WHOLE), strict=True)) == WHOLE


def test_what_only_looks_like_markdown_stays_as_it_is(draw):
    assert draw(JUST_TEXT) == [f"<p>{text}</p>" for text in JUST_TEXT]


def test_half_written_text_shows_no_markers(draw):
    assert dict(zip(HALF_WRITTEN, draw(HALF_WRITTEN, growing=True), strict=True)) == HALF_WRITTEN


def test_a_stream_ends_as_the_whole_text_would(draw):
    text = DOCUMENT + "\n\nThe end."
    prefixes = [text[:end] for end in range(len(text) + 1)]
    assert draw(prefixes, growing=True)[-1] == draw([text])[0]


def test_each_character_keeps_its_guesser(draw):
    """Here small letters are the draft's, and all else is the model's."""
    (coloured,) = draw([DOCUMENT], coloured=True)
    token = re.compile(r'<span class="token (\w+)" title="\1">(.)</span>', re.S)
    assert token.sub(r"\2", coloured) == draw([DOCUMENT])[0]
    found = token.findall(coloured)
    assert len(found) > 100
    assert all((guesser == "draft") == ("a" <= text <= "z") for guesser, text in found)


def test_a_model_stuck_in_a_loop_does_not_break_the_page(draw):
    loops = ["> ", "- ", "1. ", "*a ", "**a* ", "[", "[a](", "`a`` ", "|", "|-\n", " ", "\n", "_"]
    for growing in (False, True):
        drawn = draw([loop * 3000 + " end" for loop in loops], growing)
        assert all("end" in html for html in drawn)
