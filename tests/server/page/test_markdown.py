"""The page formats a reply, and loses none of its content."""

import textwrap

from browsing import add_to_requests, answer_with, ask, button, needs_browser
from playwright.sync_api import expect

MARKUP = "<img src=x onerror=\"document.title='hacked'\"><b>bold</b>"
MARKDOWN = f"""# Title
**bold** and *slanted*, 2 * 3 * 4, snake_case_name, [a](javascript:alert(1)) ![b](https://example.com/a.png)

1. outer
   - inner

```python
a = '*b*' {"c" * 60}
```
| A | B |
|---|---|
| 1 | 2 |

> quoted"""

VERBATIM = [
    "x**2 + y**2, (a+b)*(c+d)*(e), 2*3*4, 2 *(a+b)* 3, a**-1 and b**(n+1), x^* and y^*",
    "a_1 + b_{i} * c_{j}, __init__.py, _private_, a~~b~~c",
    "f(*args, **kwargs), COUNT(*) and SUM(*), /* note */, '*' or '*', a[i](x)",
    "*args and .* match",
    "**kwargs and A* search",
    r"C:\Users\_tmp\*.txt, \\server\share\[1]\#a\.git, ~/a and ~/b",
    "**/*.py and **/*.js, src/*/a/*/b, docs/**/a/**, *.* and *.log*",
    r"\(a *b* c\), \[\{x\}\], $a *b* c$, $$\|x\| \\ y$$",
    "$$\nx\n- y\n> z\n$$",
    "one \\\ntwo",
    "&lt; &amp; &#42; ?a=1&copy;",
    "[1]: https://example.com/a",
    "def f():\n    return 1",
    "123\n+ 456\n=====\n579",
    ">>> 1\n>= 5",
    "42.",
    "#",
    "长*宽*高",
    "<script>alert(1)</script> <!-- note --> <javascript:alert(1)> [a](data:text/html,b) ![c](//example.com/d)",
]
FORMATTED = {
    "**a**, *b*. ***c*** (**d:**) ~~e~~": "<p><strong>a</strong>, <em>b</em>. <em><strong>c</strong></em> "
    "(<strong>d:</strong>) <s>e</s></p>",
    "**x**2 + 1** costs $5 or **$6**": "<p><strong>x**2 + 1</strong> costs $5 or <strong>$6</strong></p>",
    "这是**重点**内容": "<p>这是<strong>重点</strong>内容</p>",
    "``a`b`` and `C:\\`": "<p><code>a`b</code> and <code>C:\\</code></p>",
}
ROWS = {
    "| `a|b` | c |": ["a|b", "c"],
    r"| a \| b | `c \| d` |": ["a | b", "c | d"],
    r"| $|x|$ | $\|y\|$ |": ["$|x|$", r"$\|y\|$"],
    "| P(A|B) | |x| |": ["P(A|B)", "|x|"],
    "| a || b | or |": ["a || b", "or"],
    "|1|2|3|": ["1", "2|3"],
    "| $5 | $6 |": ["$5", "$6"],
    "| | b |": ["", "b"],
}
RENDER = """async ([replies, streamed]) => {
    const { renderMarkdown } = await import("./markdown.js");
    return replies.map((runs) => {
        const shown = document.createElement("div");
        for (let count = streamed ? 1 : runs.length; count <= runs.length; count++) {
            renderMarkdown(shown, runs.slice(0, count));
        }
        const texts = (selector) => [...shown.querySelectorAll(selector)].map((each) => each.textContent);
        return { html: shown.innerHTML, text: shown.textContent, cells: texts("td"), drafts: texts(".draft") };
    });
}"""

pytestmark = needs_browser


def render(page, texts, streamed=False):
    return page.evaluate(RENDER, [[[[each, False] for each in text] for text in texts], streamed])


def test_formulas_paths_and_markup_keep_every_character(server, page):
    page.goto(server.url)
    assert [each["text"] for each in render(page, VERBATIM)] == VERBATIM
    assert [each["html"] for each in render(page, FORMATTED)] == list(FORMATTED.values())
    tables = render(page, [f"> | A | B |\n> |---|--:|\n> {row}" for row in ROWS])
    assert [each["cells"] for each in tables] == list(ROWS.values())
    for deep in render(page, ["> " * 300 + "end", "- " * 300 + "end", "*a " * 3000 + "end" + " b*" * 3000]):
        assert "end" in deep["text"]


def test_a_streamed_reply_ends_as_a_whole_one_does(server, page):
    page.goto(server.url)
    texts = [MARKDOWN, "\n\n".join([*VERBATIM, *FORMATTED]), "a\r\n\r\n- b\r\n\r\n- c\n\n    d\n\n1.\n2. e"]
    assert render(page, texts, streamed=True) == render(page, texts)


def test_only_the_drafted_characters_are_coloured(server, page):
    page.goto(server.url)
    pieces = ["a **a ", "a", "** [a](http://a.example/b) ", "b", "\n\n```python\n", "python", "\npython\n```"]
    [shown] = page.evaluate(RENDER, [[[[text, index % 2 == 1] for index, text in enumerate(pieces)]], False])
    assert shown["drafts"] == ["a", "b", "python"]
    assert '<strong>a <span class="draft">a</span></strong>' in shown["html"]
    assert '<code><span class="draft">python</span>\npython</code>' in shown["html"]


def test_each_code_block_is_copied_with_its_indentation(server, page):
    codes = ["if a:\n\tb = x**2 * y**2", "for _ in `c`:\n    print('<b>')"]
    answer_with(page, f"```python\n{codes[0]}\n```\n\nOr:\n\n{textwrap.indent(codes[1], '    ')}\n\n7) a\n9) b\n\n- c")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(server.url)
    ask(page, "Hello")
    expect(button(page, "Retry")).to_be_visible()
    for index, code in enumerate(codes):
        button(page, "Copy the code").nth(index).click()
        assert page.evaluate("navigator.clipboard.readText()") == code
    markers = page.locator("main li").evaluate_all("all => all.map(item => getComputedStyle(item).listStyleType)")
    assert markers == ['"7) "', '"9) "', '"- "']


def test_markup_stays_text(server, page):
    add_to_requests(page, guided_choice=[MARKUP])
    page.goto(server.url)
    ask(page, MARKUP, tokens=100)
    expect(page.locator(".content, .question")).to_have_text([MARKUP, MARKUP])
    assert (page.locator("main img, main b").count(), page.title()) == (0, "foredraft")


def test_markdown_is_rendered_with_its_drafts_and_copied_as_it_was_written(server, page):
    add_to_requests(page, guided_choice=[MARKDOWN])
    page.set_viewport_size({"width": 360, "height": 640})
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(server.url)
    ask(page, "Hello", tokens=400)
    expect(page.locator(".figures")).to_contain_text("exact")
    shown = {"h3": "Title", "strong": "bold", "em": "slanted", "ol ul li": "inner", "pre": "a = '*b*' " + "c" * 60}
    for selector, text in (shown | {"th:first-child": "A", "td:last-child": "2", "blockquote": "quoted"}).items():
        expect(page.locator(f".content {selector}")).to_have_text(text)
    assert page.locator(".content a").evaluate_all("all => all.map(a => a.href)") == ["https://example.com/a.png"]
    assert all(
        text in page.locator(".content").text_content() for text in ("2 * 3 * 4", "snake_case_name", "(javascript:")
    )
    assert page.locator(".content pre .draft").count() > 0 == page.locator("main img").count()
    assert (
        page.evaluate("[document.documentElement, document.querySelector('main')].map(e => e.scrollWidth)") == [360] * 2
    )
    page.get_by_role("button", name="Copy", exact=True).click()
    expect(page.get_by_role("alert")).to_have_text("Copied.")
    assert page.evaluate("navigator.clipboard.readText()") == MARKDOWN
