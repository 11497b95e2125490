"""The vendors' backends, written as a user's would be. They need only NumPy, and run on Python 3.9."""
