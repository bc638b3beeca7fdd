"""The files that the commands are given, cut from the data folder once for each output folder."""

import json
import random
from collections import defaultdict
from collections.abc import Iterator

from benchmarks.compaction import datasets
from benchmarks.compaction.harness import Options

JUDGED_LINES, PAIRS = 4000, 200_000


def _pairs(lines: list[str], count: int) -> Iterator[str]:
    """A query is a few words of a line. Its passage is that line, one with its longest word, or any other."""
    chance, having = random.Random(0), defaultdict(list)
    for line in lines:
        for word in set(line.split()):
            having[word].append(line)
    for line in lines[:count]:
        words = line.split()
        start = chance.randrange(max(1, len(words) - 3))
        query = words[start : start + chance.randint(3, 6)]
        passage = chance.choice(chance.choice([[line], having[max(query, key=len)], lines]))
        yield json.dumps({"text": " ".join(query), "text_pair": passage})


def write(options: Options) -> None:
    """On a CPU, there is an eighth as much text to judge on, and a fortieth for a language model."""
    last = options.text("unlike.txt")
    if last.exists():
        return
    lines, cpu = datasets.english(options.data), options.device == "cpu"
    kept_back = min(JUDGED_LINES, len(lines) // 4)
    training, most = lines[: -2 * kept_back], JUDGED_LINES // 8 if cpu else None
    untouched, fresh = lines[-2 * kept_back : -kept_back][:most], lines[-kept_back:][:most]
    files = {
        "training.txt": training,
        "fresh.txt": fresh,
        "untouched.txt": untouched,
        "pairs.jsonl": _pairs(training, PAIRS),
        "fresh-pairs.jsonl": _pairs(fresh, len(fresh)),
        last.name: datasets.unlike(options.data)[: JUDGED_LINES // 40 if cpu else None],
    }
    last.parent.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        options.text(name).write_text("\n".join(content))
