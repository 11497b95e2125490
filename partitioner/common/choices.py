"""The values that options can take, apart from the code that acts on them, which is slow to import."""

BALANCES = ("weights", "compute")
OPTIMIZATION_LEVELS = ("off", "basic", "extended", "all")
TIMES = ("after", "before", "both")
TOOLS = ("onnxscript", "onnxslim", "onnxsim")
DEFAULT_TIMEOUT = 600
