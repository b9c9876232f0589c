"""The loop of the commands that cover every tensor of a file."""

from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from kernelserve_api.errors import InvalidRequest, LimitExceeded, OutOfMemory
from kernelserve_api.printing import escaped
from kernelserve_cli.display import counting_bar
from kernelserve_cli.tensor_files.reading import TensorFile
from kernelserve_cli.terminal import Terminal

T = TypeVar("T")


class Sweep(Generic[T]):
    """What became of each tensor, by its label. If the service is lost, it has those up to then."""

    def __init__(self, names: Mapping[str, str], verb: str) -> None:
        """`names` are by label. `verb` says what is done to them, as in "compared"."""
        self._names, self._total, self._verb = names, len(names), verb
        self.results: dict[str, T] = {}
        self.failures: dict[str, str] = {}
        """Why each of the others could not be used."""

    def run(self, work: Callable[[str], T]) -> None:
        """Work on each name in turn. One that cannot be used stops no other.

        `work` loads the tensor and must not keep it, so that memory follows the largest one.
        """
        with counting_bar(Terminal(stderr=True), transient=True) as progress:
            task = progress.add_task("", total=self._total)
            for done, (label, name) in enumerate(self._names.items()):
                progress.update(task, completed=done, description=escaped(label))
                try:
                    self.results[label] = work(name)
                except (InvalidRequest, LimitExceeded, OutOfMemory) as error:
                    self.failures[label] = str(error)

    def print_failures(self) -> None:
        if self._total > 1:
            for label, cause in self.failures.items():
                print(escaped(f"{label}: not {self._verb}: {cause}"))

    def check(self) -> None:
        """Raise if any failed. With only one tensor, its cause is the command's."""
        if failed := len(self.failures):
            tally = f"{failed} of {self._total} tensors could not be {self._verb}"
            raise InvalidRequest(tally if self._total > 1 else "".join(self.failures.values()))


def by_label(tensors: TensorFile) -> dict[str, str]:
    """The file's names. A tensor with no name is labelled with the file's."""
    is_alone = len(tensors.entries) == 1
    return {tensors.path if is_alone and not name else name: name for name in tensors.entries}
