"""`python -m lookback`, which is the same as the `lookback` command."""

from lookback.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
