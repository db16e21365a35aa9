"""The parts of `many_windows.py`, which measures many windows with real servers."""
