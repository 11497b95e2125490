"""Read a page as a person would: only what is displayed counts."""


def table(page, name):
    """Return the rows that are shown, each as its first line of text by heading."""
    return page.evaluate(
        """(name) => {
            const table = document.getElementById(name);
            const shown = (elements) => Array.from(elements).filter((each) => each.checkVisibility());
            const heading = (cell) => table.tHead.rows[0].cells[cell.cellIndex].textContent;
            const entry = (cell) => [heading(cell), cell.firstChild?.textContent ?? ""];
            const record = (row) => Object.fromEntries(shown(row.cells).map(entry));
            return shown(table.tBodies[0].rows).map(record);
        }""",
        name,
    )


def column(page, name, heading):
    return [row[heading] for row in table(page, name)]


def sort_by(page, name, heading):
    page.locator(f"#{name}").get_by_role("button", name=heading, exact=True).click()


def boxes(page, selector):
    return page.eval_on_selector_all(
        selector,
        "(all) => all.filter((e) => e.checkVisibility()).map((e) => e.getBoundingClientRect().toJSON())",
    )


def overflow(page):
    """Return how far the page, or any table in it, can be scrolled sideways."""
    return page.eval_on_selector_all(
        "html, .scroll", "(all) => Math.max(...all.map((each) => each.scrollWidth - each.clientWidth))"
    )


def commands(page, within):
    return page.locator(f"{within} .command > code").all_text_contents()


def points(page, chart, series):
    """Return each point's height on the screen, by its words."""
    return page.eval_on_selector_all(
        f"#{chart} g.{series} circle",
        "(all) => Object.fromEntries(all.map((e) => [e.textContent, -Math.round(e.cy.baseVal.value)]))",
    )
