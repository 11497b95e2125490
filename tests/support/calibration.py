"""Samples in the form in which onnxruntime's quantiser reads them."""

from onnxruntime.quantization import CalibrationDataReader


class Feeds(CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)
