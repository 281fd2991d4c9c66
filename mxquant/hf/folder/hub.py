"""One commit of a repository on the Hub. A file that fails to download is an error, and never counts as absent.

transformers' `cached_file` cannot tell the two apart, so this calls huggingface_hub itself.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import httpx

_FAILURES = (OSError, httpx.HTTPError, ValueError)  # The last stands for a failure under `force_download`.


@contextlib.contextmanager
def _allowing_absence() -> Iterator[None]:
    """Suppress the answer that a file does not exist. A mirror may give a bare 404, without the Hub's error code."""
    try:
        yield
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        answer = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        is_bare = type(answer) is errors.HfHubHTTPError and answer.response.status_code == 404
        if not is_bare and not isinstance(answer, errors.RemoteEntryNotFoundError):
            raise


def _describe(error: BaseException) -> str:
    """The Hub's answer, or what went wrong with the connection. huggingface_hub wraps both in errors of its own."""
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        hint = (
            "; check the name and revision, and log in if it is private or gated" if status in (401, 403, 404) else ""
        )
        return f"the Hub answered {status} {error.response.reason_phrase}{hint}"
    if error.__cause__ is not None and not isinstance(error, httpx.HTTPError):
        return _describe(error.__cause__)
    return f"{type(error).__name__}: {error}"


class Repository:
    """Making one looks up the commit. If the Hub is out of reach and the cache has that revision, the cache is used."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self.name, self._subfolder = name, options.get("subfolder") or ""
        self._token, self._cache_dir = options.get("token"), options.get("cache_dir")
        self._force = bool(options.get("force_download"))
        self._found: dict[str, Path | None] = {}
        self.revision = options.get("revision")
        self.is_offline = bool(options.get("local_files_only")) or hub.is_offline_mode()
        self.outage: str | None = None  # why the cache is used, if the user did not ask for that
        if not self.is_offline and not self._force and isinstance(self._cached("config.json"), str):
            self._check_reachable()
        self.folder: Path | None = None  # in the cache
        if config := self.find("config.json"):  # The cache names each snapshot after its commit.
            self.folder, self.revision = config.parent, config.parents[len(PurePosixPath(self._subfolder).parts)].name

    def _check_reachable(self) -> None:
        """Go offline if the Hub does not answer for config.json."""
        url = hub.hf_hub_url(self.name, self._path("config.json"), revision=self.revision)
        try:
            with _allowing_absence():
                hub.get_hf_file_metadata(url, self._token)
        except _FAILURES as error:
            self.is_offline, self.outage = True, _describe(error)

    def find(self, name: str, is_expected: bool = False) -> Path | None:
        """The path of a file in the cache, downloaded if need be, or None if the repository has no such file.

        Offline, a file that the cache knows nothing of counts as absent. During an outage, `is_expected` forbids that.
        """
        if name not in self._found:
            self._found[name] = self._fetch(name)
        if self._found[name] is None and self.is_offline:
            listed = self._cached_listing()
            is_unknown = listed is None and self._cached(name) is None
            if name in (listed or ()) or (is_unknown and is_expected and self.outage):
                remedy = f"{self.outage}. HF_HUB_OFFLINE=1 uses only the cache" if self.outage else "downloads are off"
                raise OSError(f"cannot download {name} of {self.name}, which is not in the cache: {remedy}")
        return self._found[name]

    @functools.cached_property
    def sizes(self) -> dict[str, int | None]:
        """The size of each file. Offline, it is None for those that are known to exist, but are not in the cache."""
        if not self.is_offline:
            api, subfolder = hub.HfApi(token=self._token), self._subfolder or None
            try:
                with self._downloading("the list of files"):
                    tree = api.list_repo_tree(self.name, subfolder, recursive=True, revision=self.revision)
                    return {**self._by_name(tree)}
            except OSError:
                self._check_reachable()  # It may have gone out of reach since the model was loaded.
                if not self.is_offline:
                    raise
        paths = [path for path in self.folder.rglob("*") if path.is_file()] if self.folder else []
        cached = {path.relative_to(self.folder or "").as_posix(): path.stat().st_size for path in paths}
        return {**dict.fromkeys(self._cached_listing() or ()), **cached}

    @property
    def is_listed(self) -> bool:
        """Whether `sizes` is known to name every file."""
        return not self.is_offline or self._cached_listing() is not None

    def _path(self, name: str) -> str:
        return PurePosixPath(self._subfolder, name).as_posix()

    def _cached(self, name: str) -> Any:
        """The file's path as a string; None if the cache knows nothing of it; or a marker that it does not exist."""
        return hub.try_to_load_from_cache(self.name, self._path(name), self._cache_dir, self.revision)

    def _fetch(self, name: str) -> Path | None:
        cached = None if self._force and not self.is_offline else self._cached(name)
        # Until config.json has fixed the commit, the cache may be out of date.
        if self.is_offline or (cached is not None and name != "config.json"):
            return Path(cached) if isinstance(cached, str) else None
        options: dict[str, Any] = {"revision": self.revision, "token": self._token, "cache_dir": self._cache_dir}
        with self._downloading(name), _allowing_absence():
            return Path(hub.hf_hub_download(self.name, self._path(name), force_download=self._force, **options))
        return None

    def _cached_listing(self) -> dict[str, int] | None:
        """The list of files that `snapshot_download` leaves in the cache."""
        try:
            return self._by_name(hub.get_cached_repo_tree(self.name, revision=self.revision, cache_dir=self._cache_dir))
        except errors.CachedRepoTreeNotFoundError:
            return None

    def _by_name(self, entries: Any) -> dict[str, int]:
        sizes = {PurePosixPath(entry.path): entry.size for entry in entries if isinstance(entry, hub.RepoFile)}
        inside = [path for path in sizes if path.is_relative_to(self._subfolder)]
        return {path.relative_to(self._subfolder).as_posix(): sizes[path] for path in inside}

    @contextlib.contextmanager
    def _downloading(self, what: str) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            is_unknown = isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError)
            prefix = f"{self.name} is not a folder, and mxquant " if is_unknown and not self._found else ""
            raise OSError(f"{prefix}cannot download {what} of {self.name}: {_describe(error)}") from error
