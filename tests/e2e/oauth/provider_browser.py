"""A `$BROWSER` that signs in as Ada on the pages of `oidc-provider`, and consents: `provider_browser.py FILE URL`.

If it doesn't get back to the redirect address, it writes the reason to the file.
"""

import re
import sys
import traceback
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path


def sign_in(url: str) -> None:
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
    [redirect] = urllib.parse.parse_qs(urllib.parse.urlsplit(url).query)["redirect_uri"]
    page = browser.open(url, timeout=60)
    while not page.url.startswith(redirect):
        html = page.read().decode()
        form = re.search(r'<form [^>]*action="([^"]+)".*?name="prompt" value="(\w+)"', html, re.DOTALL)
        assert form, html
        fields = urllib.parse.urlencode({"prompt": form[2], "login": "ada", "password": "any"})
        page = browser.open(urllib.parse.urljoin(page.url, form[1]), fields.encode(), timeout=60)


if __name__ == "__main__":
    try:
        sign_in(sys.argv[2])
    except Exception as error:
        page = error.read().decode() if isinstance(error, urllib.error.HTTPError) else ""
        Path(sys.argv[1]).write_text(f"{sys.argv[2]}\n{traceback.format_exc()}{page}")
