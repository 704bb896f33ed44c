"""What the tests of the service map share."""

import functools
import json
import subprocess

from weftlab.browser import Browser

UNDER = """selector => {
    const lines = window.sampled ||= [...document.querySelectorAll(".line")].map(line => {
        const length = line.getTotalLength(), matrix = line.getScreenCTM();
        const at = (_, i) => line.getPointAtLength(length * i / 39).matrixTransform(matrix);
        return [line.parentNode, Array.from({ length: 40 }, at).map(({ x, y }) => [x, y])];
    });
    return [...document.querySelectorAll(selector)].flatMap(shape => {
        const { left, right, top, bottom } = shape.getBoundingClientRect();
        const owner = shape.parentNode.item;
        const inside = ([x, y]) => x > left + 2 && x < right - 2 && y > top && y < bottom;
        return lines.filter(([line, points]) => line.item !== owner && points.some(inside))
            .map(([line]) => [owner.id, line.ariaLabel]);
    });
}"""


def lines_under(browser, selector):
    """The lines that pass under these shapes and are not their own, by the browser's geometry."""
    return browser.run(f"({UNDER})({json.dumps(selector)})")


class LivePage(Browser):
    """Runs a `weft ui` on a host of the lab, and a browser beside it."""

    def __init__(self, lab, host, *argv):
        self.server = lab.spawn(host, *argv, stdout=subprocess.PIPE)
        self.url = self.server.stdout.readline().strip()
        assert self.url.startswith("http://127.0.0.1:")
        super().__init__(functools.partial(lab.spawn, host))

    def __exit__(self, *details):
        super().__exit__(*details)
        self.server.terminate()
        assert (self.server.wait(60), self.errors) == (0, [])
        assert all(url.startswith((self.url, "blob:", "data:")) for url in self.requests)

    def shows(self, selector, text=""):
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        self.until(f"{found}.some(e => e.textContent.includes({json.dumps(text)}))")

    def places(self):
        boxes = self.texts(".box", "getBoundingClientRect().toJSON()")
        return dict(zip(self.texts(".card", "ariaLabel"), boxes, strict=True))


def link(source, destination, verdict="forwarded"):
    return f'.link[aria-label="{source} to {destination}, {verdict}"]'
