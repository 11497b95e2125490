import os
import shutil

import pytest

from tests.support.real_models import Unavailable, real_model


def unavailable(reason):
    """A contributor may be offline or lack a browser. CI may not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_model(name):
    try:
        return real_model(name)
    except Unavailable as error:
        reason = str(error)
    return unavailable(reason)


def need_chromium():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    return next(found, None) or unavailable("Chromium is not installed")
