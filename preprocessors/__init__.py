"""Names for `config.preprocessor`. Each sees one observation at a time, so it costs speed.

A `VectorWrapper`, as in envs/frame_stack.py, does the same job for all envs at once.
"""

from preprocessors.custom_preprocessor import MyPreprocessorClass

CUSTOM_PREPROCESSORS = {"MyPreprocessor": MyPreprocessorClass}
