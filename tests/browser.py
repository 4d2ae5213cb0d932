"""Headless Chromium, for timeline pages on the local disk. As a program, it saves a page's picture."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

from selenium import webdriver
from selenium.webdriver.common.action_chains import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--remote-debugging-pipe",
]


def installed(name):
    """Given both paths, Selenium downloads nothing."""
    path = shutil.which(name)
    assert path, f"{name} is not on PATH: install Debian's chromium and chromium-driver"
    return path


@contextlib.contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = installed("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in [*FLAGS, "--no-sandbox"] if os.geteuid() == 0 else FLAGS:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(installed("chromedriver"))) as driver:
        yield Browser(driver)


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open(self, path, theme="light", size=(1400, 900)):
        metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        media = {"features": [{"name": "prefers-color-scheme", "value": theme}]}
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        self.driver.get(Path(path).absolute().as_uri())
        WebDriverWait(self.driver, 60, 0.02).until(lambda _: self.is_ready())
        self.wait_until_drawn()
        return self

    def is_ready(self):
        assert self.complaints() == []
        return self.count("body[data-ready]")

    def wait_until_drawn(self):
        """Scrolling and resizing redraw the page in the next frame."""
        self.driver.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")

    def complaints(self):
        """Script errors, and whatever the page's policy refused."""
        return [entry["message"] for entry in self.driver.get_log("browser")]

    def each(self, selector, expression):
        script = f"return [...document.querySelectorAll(arguments[0])].map((it) => {expression})"
        return self.driver.execute_script(script, selector)

    def texts(self, selector):
        return self.each(selector, "it.textContent")

    def text(self, selector):
        (text,) = self.texts(selector)
        return text

    def count(self, selector):
        return len(self.each(selector, "0"))

    def click(self, selector, text=""):
        index = next(index for index, whole in enumerate(self.texts(selector)) if text in whole)
        self.driver.find_elements(By.CSS_SELECTOR, selector)[index].click()
        self.wait_until_drawn()

    def choose(self, selector, text):
        Select(self.driver.find_element(By.CSS_SELECTOR, selector)).select_by_visible_text(text)
        self.wait_until_drawn()

    def press(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()
        self.wait_until_drawn()


if __name__ == "__main__":
    page, picture = sys.argv[1:]
    with chromium() as browser:
        Path(picture).write_bytes(browser.open(page, size=(1240, 720)).driver.get_screenshot_as_png())
