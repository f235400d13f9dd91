"""What a file from someone else might hold. It only ever leaves a marker file."""

from pathlib import Path


class Touch:
    """Unpickling it without restrictions creates `file`."""

    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


def write_module(file, marker):
    """An env's module, whose import creates `marker`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"# register, gymnasium, parallel_env\nopen({str(marker)!r}, 'w').close()\n")
