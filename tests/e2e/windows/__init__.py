"""The parts of `many_windows.py`, which measures many windows, and of `test_idle_windows.py`."""
