"""Let each device's own compiler say what it runs, and hold every plan to that."""
