import warnings

from seq2onnx.errors import Seq2OnnxWarning


def warned(function, *arguments, **keywords):
    """The messages of the warnings that a call gives."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*arguments, **keywords)
    return [str(warning.message) for warning in caught if warning.category is Seq2OnnxWarning]
