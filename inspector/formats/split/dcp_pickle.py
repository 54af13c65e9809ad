"""Reads the pickle of a `.metadata` quickly.

It has two records for each piece, of some 90 instructions together, and a run on 64 ranks has tens of thousands of
pieces. Here a record is matched whole, and leaves the machine as its instructions would have. Whatever does not match
goes through the machine step by step.
"""

import io
import re
from contextlib import suppress
from typing import Any

from inspector.core.job import Job
from inspector.formats.pytorch import unpickle
from inspector.formats.pytorch.unpickle import Call, Machine, Pickle

_GET = rb"(?:h.|j....)"
_INT = rb"(?:K.|M..|J....|\x8a\x05.{5}|\x8a\x06.{6})"
_TEXT = rb"(?:%b|\x8c.[^\x94]{0,255}\x94)" % _GET
_SIZE = rb"%b(?:\)|%b\x85\x94|%b{2}\x86\x94|%b{3}\x87\x94|\(%b{4,32}t\x94)\x85\x94R\x94" % (_GET, *[_INT] * 4)
_NEW = rb"%b\)\x81\x94\}\x94\(" % _GET
_CHUNK = re.compile(_NEW + _GET + _SIZE + _GET + _SIZE + b"ub", re.DOTALL)
_INDEX = b"(%b%b)(%b)(%b(?:%b|N)%b%b)ub" % (_NEW, _GET, _TEXT, _GET, _INT, _GET, _SIZE)
_STORAGE = b"(%b%b%b%b)(%b)(%b%b)ub" % (_NEW, _GET, _GET, _GET, _INT, _GET, _INT)
_PLACE = re.compile(_INDEX + _STORAGE, re.DOTALL)


def load(data: bytes, file: str, job: Job) -> Pickle:
    stream = io.BytesIO(data)
    return unpickle.load(stream, file, job, _Records(data, stream, job).skip)


class _Records:
    def __init__(self, data: bytes, stream: io.BytesIO, job: Job) -> None:
        self._data, self._stream, self._job = data, stream, job
        self._effects: dict[bytes, tuple[list[Any], list[Any]]] = {}

    def skip(self, machine: Machine) -> None:
        """Takes all the records that follow."""
        data, position, memo = self._data, self._stream.tell(), machine.memo
        self._job.check()
        # A record that refers to a part of itself, which is not in the memo yet, is left to the machine.
        with suppress(KeyError):
            while match := _PLACE.match(data, position) or _CHUNK.match(data, position):
                stack, added = (
                    self._place(machine, *match.groups()) if match.lastindex else self._effect(machine, match[0])
                )
                machine.stack += stack
                memo.update(enumerate(added, len(memo)))
                position = match.end()
        self._stream.seek(position)

    def _effect(self, machine: Machine, code: bytes) -> tuple[list[Any], list[Any]]:
        """What these instructions leave on the stack and add to the memo. Most come thousands of times."""
        if not (effect := self._effects.get(code)):
            effect = machine.tried(code)
            # Some of these become keys, and hashing a nest of tuples can take forever.
            if tuple in map(type, effect[0]):
                raise KeyError
            self._effects[code] = effect
        return effect

    def _place(
        self, machine: Machine, index: bytes, name: bytes, origin: bytes, storage: bytes, offset: bytes, length: bytes
    ) -> tuple[list[Any], list[Any]]:
        """A key of `storage_data` and its value."""
        if name[0] == 0x8C and name[1] != len(name) - 3:
            raise KeyError
        known, effect = self._effects.get, self._effect
        (blank, _, name_key), _ = known(index) or effect(machine, index)
        (text,), text_memo = known(name) or effect(machine, name)
        (number_key, number, origin_key, size), size_memo = known(origin) or effect(machine, origin)
        key = Call(blank.function, (), {name_key: text, number_key: number, origin_key: size})
        (blank, _, path_key, path, offset_key), _ = known(storage) or effect(machine, storage)
        (length_key, nbytes), _ = known(length) or effect(machine, length)
        start = int.from_bytes(offset[2 if offset[0] == 0x8A else 1 :], "little", signed=len(offset) > 3)
        value = Call(blank.function, (), {path_key: path, offset_key: start, length_key: nbytes})
        return [key, value], [key, key.state, *text_memo, *size_memo, value, value.state]
