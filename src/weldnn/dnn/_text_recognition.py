"""Reading a line of text from a CTC network's scores, which are (steps, 1, blank and characters)."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from weldnn.dnn._arguments import as_array, as_number
from weldnn.dnn._blobs import as_picture
from weldnn.dnn._errors import public
from weldnn.dnn._models import Model
from weldnn.errors import InputError, ModelError
from weldnn.graph.types import Array

_GREEDY, _BEAM_SEARCH = "CTC-greedy", "CTC-prefix-beam-search"


class TextRecognitionModel(Model):
    _decoding, _beams, _pruned = "", 10, 0
    _vocabulary: tuple[str, ...] = ()

    def setDecodeType(self, decodeType: str) -> Self:
        self._decoding = decodeType
        return self

    def getDecodeType(self) -> str:
        return self._decoding

    @public
    def setDecodeOptsCTCPrefixBeamSearch(self, beamSize: int, vocPruneSize: int = 0) -> Self:
        if as_number(beamSize, "beamSize") < 1:
            raise InputError(f"beamSize must be at least 1, not {beamSize!r}")
        self._beams, self._pruned = int(beamSize), int(as_number(vocPruneSize, "vocPruneSize"))
        return self

    def setVocabulary(self, vocabulary: Sequence[str]) -> Self:
        self._vocabulary = tuple(vocabulary)
        return self

    def getVocabulary(self) -> tuple[str, ...]:
        return self._vocabulary

    @public
    def recognize(self, frame: Any, roiRects: Any = None) -> Any:
        """The frame's text, or a tuple with that of each (x, y, width, height) box."""
        if roiRects is None:
            return self._read(frame)
        picture, boxes = as_picture(frame), as_array(roiRects, "roiRects").astype(int)
        if boxes.size % 4:
            raise InputError(f"roiRects must hold boxes of 4 numbers, not shape {boxes.shape}")
        texts = []
        for x, y, width, height in boxes.reshape(-1, 4).tolist():
            if min(x, y) < 0 or (part := picture[y : y + height, x : x + width]).shape[:2] != (height, width):
                raise InputError(f"the box {(x, y, width, height)} is not inside the frame")
            texts.append(self._read(part))
        return tuple(texts or [self._read(picture)])

    def _read(self, frame: Any) -> str:
        if self._decoding not in (_GREEDY, _BEAM_SEARCH):
            raise InputError(f"call setDecodeType with {_GREEDY!r} or {_BEAM_SEARCH!r}, not {self._decoding!r}")
        if not self._vocabulary:
            raise InputError("the model has no vocabulary: call setVocabulary")
        scores, known = self._only_output(frame), 1 + len(self._vocabulary)
        if scores.ndim != 3 or scores.shape[1] != 1 or scores.shape[2] < known:
            raise ModelError(f"a vocabulary of {known - 1} needs scores of (steps, 1, {known}), not {scores.shape}")
        steps = scores[:, 0, :known]
        if self._decoding == _GREEDY:
            tokens: Sequence[int] = [token for token, _ in itertools.groupby(steps.argmax(1).tolist()) if token]
        else:
            tokens = _likeliest(steps, self._beams, self._pruned)
        return "".join(self._vocabulary[token - 1] for token in tokens)


def _likeliest(steps: Array, width: int, pruned: int) -> tuple[int, ...]:
    """Prefix beam search. Each text has two log probabilities: of paths that end in a blank, and of the others."""
    beams: dict[tuple[int, ...], Array] = {(): np.array([0, -np.inf])}
    for scores in steps.astype(float):
        order = np.argsort(-scores, kind="stable")
        scores[order[pruned if pruned > 0 else len(order) :]] = -np.inf
        # Only the best few characters can make a text that survives, unless it is in the beam already.
        best = order[: width + 2].tolist()
        following: dict[tuple[int, ...], Array] = defaultdict(lambda: np.full(2, -np.inf))
        for text, (blank, other) in beams.items():
            either = np.logaddexp(blank, other)
            same = either + scores[0], other + scores[text[-1]] if text else -np.inf
            following[text] = np.logaddexp(following[text], same)
            for token in {*best, *(longer[-1] for longer in beams if longer and longer[:-1] == text)} - {0}:
                score = (blank if text[-1:] == (token,) else either) + scores[token]
                following[*text, token] = np.logaddexp(following[*text, token], (-np.inf, score))
        beams = dict(heapq.nlargest(width, following.items(), key=lambda beam: np.logaddexp(*beam[1])))
    return next(iter(beams))
