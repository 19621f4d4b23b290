"""suite.json, which a suite keeps beside the results folders of its runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from foredraft.data.files import write_bytes
from foredraft.data.journal import to_json
from foredraft.errors import ForedraftError


@dataclass
class Record:
    terms: dict[str, Any]
    """What is measured: the model, the prompt file, the runs and the peers. A suite resumes only under equal terms."""
    commit: str
    bandwidths: list[float]
    """The memory's read bandwidth in bytes a second, before and after each run."""
    finished: str | None = None
    """The date on which the last run ended."""

    def write(self, folder: Path) -> None:
        write_bytes(folder / "suite.json", to_json(self, indent=1).encode())


def read_record(folder: Path) -> Record | None:
    try:
        return (
            TypeAdapter(Record).validate_json(path.read_bytes()) if (path := folder / "suite.json").exists() else None
        )
    except ValidationError:
        raise ForedraftError(f"{path} is damaged; give --fresh to measure the suite again") from None
