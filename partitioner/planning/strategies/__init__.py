"""The automatic planner. It maps a graph to a plan, and reads and writes no file.

`automatic` drives the rest: it groups nodes into `units`, gives each a device in `assignment` and
`min_cut`, joins them into `islands`, and cuts those by size in `division`.
`constraint_search` is its last resort.
"""
