"""Objects in other processes, here or on another machine. It needs only NumPy, and runs on Python 3.9."""
