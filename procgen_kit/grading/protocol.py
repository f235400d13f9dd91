"""What a confined submission and the grader say to each other, over an inherited socket.

The submission sends lines of JSON, which the grader validates and never unpickles. The grader,
which is trusted, answers with pickles.
"""

import json
import pickle
import socket
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from procgen_kit.errors import InputError

_LONGEST_LINE = 1 << 20
_Argument = Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=10_000)]
_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Row = Annotated[int, Field(ge=0, lt=2**31)]


class Failure(BaseModel):
    kind: Literal["failure"] = "failure"
    text: str


class Plan(BaseModel):
    """The outcome of start-up."""

    kind: Literal["plan"] = "plan"
    settings: dict[str, Annotated[list[_Argument], Field(max_length=100)]]
    """For each game that can begin, the `--set` arguments that train it by the rules."""
    refusals: dict[str, str]


class Trained(BaseModel):
    """The checkpoint that is about to play."""

    kind: Literal["trained"] = "trained"
    run: Annotated[str, Field(pattern=r"^\w[\w=,.-]*$", max_length=255)]
    seed: _Count
    steps: _Count
    policy_sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Make(BaseModel):
    kind: Literal["make"] = "make"
    task: str
    settings: dict[str, bool | int | float | str]


class Reset(BaseModel):
    kind: Literal["reset"] = "reset"
    pool: int
    rows: list[_Row]


class Step(BaseModel):
    kind: Literal["step"] = "step"
    pool: int
    rows: list[_Row]
    actions: list[int]


class Close(BaseModel):
    kind: Literal["close"] = "close"
    pool: int


Message = Failure | Plan | Trained | Make | Reset | Step | Close
_MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])


class GraderEnd:
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._lines = connection, connection.makefile("rb")

    def receive(self) -> Message:
        """Raises EOFError once the submission has ended, and InputError if it reports a failure."""
        line = self._lines.readline(_LONGEST_LINE)
        if not line:
            raise EOFError
        try:
            message = _MESSAGE.validate_json(line)
        except ValidationError:
            raise InputError("it sent the grader a message that is not valid.") from None
        if isinstance(message, Failure):
            raise InputError(message.text)
        return message

    def allow_silence(self, seconds: float) -> None:
        """From now on, a longer wait for the submission raises TimeoutError."""
        self._connection.settimeout(seconds)

    def answer(self, value: object) -> None:
        self._connection.sendall(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))


class RemoteReferee:
    """The submission's end, with the methods of the `Referee` that answers."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._answers = connection, connection.makefile("rb")

    def send(self, message: Message) -> None:
        self._connection.sendall(json.dumps(message.model_dump()).encode() + b"\n")

    def make(self, task: str, settings: Mapping[str, Any]) -> Any:
        plain = {key: np.asarray(value).item() for key, value in settings.items()}
        return self._ask(Make(task=task, settings=plain))

    def reset(self, pool: int, rows: Sequence[int]) -> Any:
        return self._ask(Reset(pool=pool, rows=list(rows)))

    def step(self, pool: int, rows: Sequence[int], actions: Sequence[int]) -> Any:
        return self._ask(Step(pool=pool, rows=list(rows), actions=list(actions)))

    def close(self, pool: int) -> None:
        self._ask(Close(pool=pool))

    def _ask(self, message: Message) -> Any:
        self.send(message)
        return pickle.load(self._answers)
