"""What the user asked to be built, and the system packages that it needs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

PACKAGE = Path(__file__).resolve().parents[2]
ROOT = PACKAGE.parents[1]


@dataclass(frozen=True)
class Settings:
    server: bool
    build_dir: Path | None

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        for name, value in given.items():
            if name not in ("server", "build-dir"):
                raise SystemExit(f"attnd has no setting {name}: there are server and build-dir")
            if not isinstance(value, str):
                raise SystemExit(f"The setting {name} is given more than once")
        server = given.get("server", "true")
        if server not in ("true", "false"):
            raise SystemExit(f"The setting server must be true or false, but is {server!r}")
        build_dir = Path(given["build-dir"]) if "build-dir" in given else None
        # pip runs the backend in another folder than the user's.
        if build_dir and not (build_dir.is_absolute() and (build_dir / "CMakeCache.txt").exists()):
            raise SystemExit(f"build-dir must be the absolute path of a build, but is {build_dir}")
        return cls(server == "true", build_dir)

    def debian_packages(self, *kinds: str) -> list[str]:
        parts = ("client", "server") if self.server else ("client",)
        packages = []
        for line in (ROOT / "scripts/lib/packages.txt").read_text().splitlines():
            match line.split():
                case [kind, part, *names] if kind in kinds and part in parts:
                    packages += names
        return packages
