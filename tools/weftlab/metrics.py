"""A reader of Prometheus's text format."""

import re

LABEL = r'([a-zA-Z_]\w*)="((?:[^"\\]|\\.)*)"'
SAMPLE = re.compile(rf"(?P<name>[a-zA-Z_:][\w:]*)(?P<labels>\{{(?:{LABEL},?)*\}})? (?P<value>\S+)")


def _unescape(text: str) -> str:
    return re.sub(r"\\(.)", lambda match: "\n" if match[1] == "n" else match[1], text)


class Metrics:
    def __init__(self, text: str) -> None:
        self.text = text
        self.samples: list[tuple[str, dict[str, str], float]] = []
        for line in text.split("\n"):
            if not line or line.startswith("#"):
                continue
            if not (match := SAMPLE.fullmatch(line)):
                raise ValueError(f"not a sample: {line!r}")
            pairs = re.findall(LABEL, match["labels"] or "")
            labels = {key: _unescape(value) for key, value in pairs}
            self.samples.append((match["name"], labels, float(match["value"])))

    def value(self, name: str, /, **labels: str) -> float:
        """The sum of the samples that have this name and these labels."""
        return sum(
            value
            for sample, has, value in self.samples
            if sample == name and labels.items() <= has.items()
        )
