"""How thorough this run of the tests is: "quick" by default, "full" in CI, or "deep"."""

import os

PROFILE = os.environ.get("HYPOTHESIS_PROFILE", "quick")
IS_DEEP = PROFILE == "deep"
