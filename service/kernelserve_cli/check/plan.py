"""What a check was asked to do, and the commands that do a part of it again."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelserve_api.errors import InvalidRequest, brief
from kernelserve_api.printing import escaped
from kernelserve_cli.check.standards import Baseline
from kernelserve_cli.fleet import Member

_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1, "": 1}
_UNIT_WORDS = r"days?|hours?|hrs?|min(ute)?s?|sec(ond)?s?"
_NUMBER = r"(\d{1,9}(?:\.\d*)?|\.\d+)"


@dataclass(frozen=True, slots=True)
class Plan:
    patterns: Sequence[str]
    quick: bool
    full_size: bool
    jobs: int | None
    speed: bool
    slow_below: float
    baseline: Baseline | None
    burn_in_s: float | None
    cache_dir: Path | None

    def command(
        self,
        members: Sequence[Member],
        patterns: Sequence[str],
        *,
        speed: bool = False,
        burn_in: bool = False,
    ) -> str:
        """It holds no token and no password."""
        words = ["kernelserve", "check", *patterns]
        words += ["--quick"] * self.quick + ["--full-size"] * self.full_size
        if speed:
            words += ["--speed", "--slow-below", f"{self.slow_below * 100:g}%"]
            words += ["--baseline", str(self.baseline.path.absolute())] if self.baseline else []
        if burn_in:
            words += ["--burn-in", f"{self.burn_in_s:.12g}s"]
        if members[0].address is None:
            words += ["--device", ",".join(each.device for each in members)]
            words += ["--cache-dir", str(self.cache_dir.absolute())] if self.cache_dir else []
        else:
            words += ["--url", members[0].address]
            if len(members) == 1 and members[0].is_behind_balancer:
                words += ["--replica", members[0].replica]
        return escaped(shlex.join(words))


def duration(text: str) -> float:
    """The seconds of `--burn-in`."""
    spelled = re.sub(_UNIT_WORDS, lambda word: word[0][0], text.strip().lower())
    if re.fullmatch(rf"({_NUMBER}\s*[dhms]\s*){{1,4}}|{_NUMBER}", spelled):
        parts = re.findall(rf"{_NUMBER}\s*([dhms]?)", spelled)
        if seconds := sum(float(number) * _SECONDS[unit] for number, unit in parts):
            return seconds
    raise InvalidRequest(f"--burn-in takes a time such as 30s, 10m or 1h30m, not {brief(text)}")


def share(text: str) -> float:
    """The fraction of `--slow-below`. A bare number above 1 is a percentage."""
    if found := re.fullmatch(rf"{_NUMBER}\s*(%?)", text.strip()):
        number = float(found[1])
        if (fraction := number / 100 if found[2] or number > 1 else number) <= 1:
            return fraction
    raise InvalidRequest(
        f"--slow-below takes a share of up to 100%, such as 85%, not {brief(text)}"
    )
