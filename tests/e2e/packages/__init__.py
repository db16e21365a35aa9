"""Tests of `npx` and `uvx` servers, in the sandbox too, and of the proxy's own wheel and archive."""
