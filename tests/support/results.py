"""A result of each type, which is wrong when `is_wrong` is true."""

import textwrap

# The body of a `forward`. `image` holds values from 0 to 1.
RESULT_TYPES = {
    "tensor": "return image * (0 if is_wrong else 2)",
    "integers": "return (image * 0 + 3).long() * (0 if is_wrong else 1)",
    "weights": "return self.layer(image) * (0 if is_wrong else 1)",
    "shape": "return image[:, : 2 if is_wrong else 3] * 2",
    "float": "return float(image.sum() if is_wrong else image.mean())",
    "int": "return image.numel() + is_wrong",
    "bool": "return bool(image.max() > 2) != is_wrong",
    "text": "return 'dark' if is_wrong else 'bright'",
    "none": "return None if is_wrong else image * 2",
    "list": "return (image * (0 if is_wrong else 2)).flatten().tolist()",
    "array": "return (image * (0 if is_wrong else 2)).detach().float().cpu().numpy()",
    "tuple": "return (image * 2, image * 3)[: 1 if is_wrong else 2]",
    "keys": "return {'blurred' if is_wrong else 'sharp': image * 2}",
    "dict": "return {'image': image * 2, 'score': float(image.mean()) + 100 * is_wrong}",
    "dataclass": "return Scored(image * 2, float(image.mean()) + 100 * is_wrong)",
    "private": "return Hidden(image * (0 if is_wrong else 2))",
    "generator": "return (row * (0 if is_wrong else 2) for row in image)",
    "deep": "return [{'a': [({'b': [image * (0 if is_wrong else 2)]},)]}]",
    "in place": "image.zero_() if is_wrong else image.mul_(2)",
    "damaged input": "out = image * 2\nif is_wrong:\n    image.zero_()\nreturn out",
    "buffer": "self.seen += image.mean() * (0 if is_wrong else 1)\nreturn image * 2",
    "attribute": "self.calls += 0 if is_wrong else 1\nreturn image * 2",
}
# Each keeps the wrong result `out`, and makes it hard to judge.
OBSTACLES = {
    "time": "if is_wrong: raise TimeoutError('the op gave up')",
    "memory": "if is_wrong: raise MemoryError",
    "ties": "out = out + image.flatten().round().argmax() * 0",
    "order": "out = out.flatten().sort().values",
    "random numbers": "out = out + torch.rand_like(out) * random.SystemRandom().random()",
    "more draws": "torch.rand(3 + is_wrong)",
    "uninitialised memory": "out = out + torch.empty_like(out).nan_to_num().clamp(0, 1)",
    "an error on the CPU": "if not image.is_mps: raise ValueError('no CPU')",
}
ODD_TYPES = ["out", "lambda: out", "io.BytesIO(str(out).encode())", "itertools.repeat(out)", "out.tolist()"]
_LIBRARY = """\
import collections, dataclasses, functools, io, itertools, random, time, types, uuid
import numpy as np
import torch

START = time.perf_counter()

@dataclasses.dataclass
class Scored:
    image: torch.Tensor
    score: float

class Hidden:
    __slots__ = ("_data",)

    def __init__(self, data):
        self._data = data

class Mangled:
    __slots__ = "__data"

    def __init__(self, data):
        self.__data = data

class Batch(dict):
    pass

class Unloaded(collections.UserDict):
    def __getitem__(self, key):
        raise NotImplementedError

class Op(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Conv2d(3, 4, 3)
        self.register_buffer("seen", torch.zeros(()))
        self.calls = 0

    def forward(self, image, gain=None):
{body}
"""


def library_with(body):
    return _LIBRARY.format(body=textwrap.indent(body, " " * 8))
