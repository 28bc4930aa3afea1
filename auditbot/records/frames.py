"""A place in the audited library."""

from auditbot.records.base import Record


class Frame(Record):
    function: str  # "kornia.image.draw:draw_line"
    file: str  # "kornia/image/draw.py"
    line: int
    source: str

    @property
    def location(self) -> str:
        return f"{self.file}:{self.function.partition(':')[2]}"
