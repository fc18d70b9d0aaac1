"""Headless Chromium, driven through its DevTools pipe, so that it opens no port."""

import json
import os
import subprocess
from contextlib import contextmanager

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    " --disable-component-update --disable-sync --remote-debugging-pipe"
)


@contextmanager
def chromium(profile):
    """One tab. The browser ends with the block, or after five minutes if it hangs."""
    flags = [*FLAGS.split(), f"--user-data-dir={profile}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    # Chromium reads descriptor 3 and writes descriptor 4.
    script = 'exec timeout 300 chromium "$@" about:blank 3<&0 4>&1 </dev/null >/dev/null 2>&1'
    with subprocess.Popen(["sh", "-c", script, "sh", *flags], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()


def _visible(selector):
    return f"[...document.querySelectorAll({json.dumps(selector)})].filter(each => each.checkVisibility())"


class Tab:
    def __init__(self, process):
        self.process, self.unread, self.sent, self.events, self.session = process, b"", 0, [], {}
        target = self.send("Target.createTarget", url="about:blank")
        self.session = self.send("Target.attachToTarget", flatten=True, **target)
        self.send("Page.enable")
        self.send("Runtime.enable")

    def send(self, method, **params):
        self.sent += 1
        message = {"id": self.sent, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        self.process.stdin.flush()
        while (reply := self._receive()).get("id") != self.sent:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def _receive(self):
        while b"\0" not in self.unread:
            chunk = self.process.stdout.read1()
            assert chunk, "Chromium has ended."
            self.unread += chunk
        text, _, self.unread = self.unread.partition(b"\0")
        message = json.loads(text)
        assert message.get("method") != "Runtime.exceptionThrown", message
        self.events.append(message.get("method"))
        return message

    def _load(self, method, **params):
        self.events.clear()
        self.send(method, **params)
        while "Page.loadEventFired" not in self.events:
            self._receive()

    def open(self, address, width=1280, height=800):
        """Load the page afresh, as a visitor who follows a link does."""
        if "#" in address:  # a change of that part alone loads nothing
            self._load("Page.navigate", url="about:blank")
        self.send(
            "Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=width < 600
        )
        self._load("Page.navigate", url=address)

    def reload(self):
        self._load("Page.reload")

    def value(self, expression):
        reply = self.send("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, expression="each.innerText"):
        """The expression's value for each visible element that matches."""
        return self.value(f"{_visible(selector)}.map(each => {expression})")

    def boxes(self, selector):
        return self.each(selector, "each.getBoundingClientRect().toJSON()")

    def hover(self, selector, index=0):
        self.value(f"{_visible(selector)}[{index}].scrollIntoView({{block: 'nearest'}})")
        box = self.boxes(selector)[index]
        at = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        self.send("Input.dispatchMouseEvent", type="mouseMoved", **at)
        return at

    def click(self, selector, index=0):
        at = self.hover(selector, index)
        for kind in ("mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **at)

    def press(self, key):
        code, text = {"Tab": (9, ""), "Enter": (13, "\r")}[key]
        for kind in ("keyDown", "keyUp"):
            self.send("Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=code, text=text)

    def choose(self, selector, text):
        self.value(f"""{{
            const list = document.querySelector({json.dumps(selector)});
            list.value = [...list.options].find(option => option.text === {json.dumps(text)}).value;
            list.dispatchEvent(new Event("change"));
        }}""")
