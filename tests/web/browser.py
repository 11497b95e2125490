"""Serve examples/web on 127.0.0.1, and drive it in headless Chromium."""

import contextlib
import json
import shutil
import subprocess
import tempfile
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from tests.support.availability import need_chromium, unavailable
from tests.support.real_models import CACHE

EXAMPLE = Path(__file__).parents[2] / "examples" / "web"
FLAGS = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


def node_modules():
    """Install what the example's package.json pins, into a git-ignored cache."""
    version = json.loads((EXAMPLE / "package.json").read_text())["dependencies"]["onnxruntime-web"]
    folder = CACHE.parent / f"onnxruntime-web-{version}"
    if folder.exists():
        return folder
    npm = shutil.which("npm") or unavailable("npm is not installed")
    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        shutil.copy(EXAMPLE / "package.json", scratch)
        flags = "--ignore-scripts --no-audit --no-fund --no-update-notifier --fetch-retries=1".split()
        done = subprocess.run([npm, "install", *flags], cwd=scratch, capture_output=True, text=True)
        if done.returncode:
            unavailable(f"onnxruntime-web could not be installed (offline?): {done.stderr[-500:]}")
        try:
            Path(scratch, "node_modules").rename(folder)
        except OSError:
            assert folder.exists(), "another worker was quicker"
    return folder


@contextlib.contextmanager
def serving(files):
    """Serve the example at /, and the folder `files` at /files/. `server.asked` lists the paths requested."""
    places = {"/files": files, "/node_modules": node_modules(), "": EXAMPLE}

    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            server.asked.append(path)
            prefix = next(prefix for prefix in places if path.startswith(f"{prefix}/"))
            self.directory = str(places[prefix])
            return super().translate_path(path.removeprefix(prefix))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.asked = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def chromium(*flags):
    program = need_chromium()
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=[*FLAGS, *flags])


# Tensors travel as {type, dims, data}.
HELPERS = """async ({ build, proxy }) => {
  const ort = await import(`/node_modules/onnxruntime-web/dist/ort.${build}.bundle.min.mjs`);
  const { Chain } = await import("/chain.js");
  ort.env.wasm.proxy = proxy;
  const each = (object, change) =>
    Object.fromEntries(Object.entries(object).map(([name, value]) => [name, change(value)]));
  const tensor = ({ type, dims, data }) =>
    new ort.Tensor(type, type === "float16" ? Float16Array.from(data) : data, dims);
  const plain = ({ type, dims, data }) =>
    ({ type, dims, data: Array.from(data, (item) => (typeof item === "bigint" ? Number(item) : item)) });
  const tensorsOf = (feeds) => each(feeds, tensor);
  Object.assign(window, { ort, Chain, tensorsOf, sent: (tensors) => each(tensors, plain) });
}"""


class Tab:
    """A page in which `ort` and `Chain` are loaded."""

    def __init__(self, browser, server, build="wasm", proxy=False):
        self.page = browser.new_page()
        self.page.goto(server.url)
        self.page.evaluate(HELPERS, {"build": build, "proxy": proxy})

    def script(self, body, url, feeds=None, **values):
        """Run the body of an async function, which sees `url`, `feeds` as tensors, and the other values."""
        packed = {
            name: {
                "type": "string" if array.dtype.kind in "OU" else array.dtype.name,
                "dims": list(array.shape),
                "data": array.ravel().tolist(),
            }
            for name, array in (feeds or {}).items()
        }
        names = ", ".join(["url", "packed", *values])
        function = f"async ({{ {names} }}) => {{ const feeds = tensorsOf(packed); {body} }}"
        return self.page.evaluate(function, {"url": url, "packed": packed, **values})

    def run(self, url, feeds, fetches=None, **options):
        body = """
            const chain = await Chain.create(ort, url, options);
            try { return sent(await chain.run(feeds, fetches ?? undefined)); }
            finally { await chain.release(); }"""
        return arrays(self.script(body, url, feeds, fetches=fetches, options=options))


def arrays(sent):
    return {
        name: np.array(item["data"], item["type"].replace("string", "object")).reshape(item["dims"])
        for name, item in sent.items()
    }
