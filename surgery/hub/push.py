"""The push stage: one commit to the Hub, with the user's own login. No torch."""

import json
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TypeVar

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    errors,
    get_token,
)
from huggingface_hub.utils import validate_repo_id

from surgery.checkpoint.files import RECORD
from surgery.common.progress import say
from surgery.errors import SurgeryError, first_line
from surgery.hub.upload_files import UploadFiles, pack, shadowing
from surgery.results.evaluation import SHIP
from surgery.results.export import Push
from surgery.settings.publishing import PushSettings

TOO_MANY_REQUESTS = 429
PAUSES = 1, 4, 15, 60  # seconds before each retry

Answer = TypeVar("Answer")


def push_folder(folder: Path, settings: PushSettings, dry_run: bool) -> Push:
    upload = pack(folder.expanduser().resolve())
    for warning in (warnings := list(_verdict_warnings(folder, upload))):
        say(f"Warning: {warning}")
    if dry_run and settings.repo_id and not get_token():
        say("You are not logged in, so the repo was not looked at. A push needs `hf auth login`.")
        repo_id, exists = settings.repo_id, False
    else:
        repo_id, exists = check_repo(settings)
    api, revision, url = HfApi(), settings.revision, None
    with _hub_errors(repo_id):
        if not dry_run:
            _with_retries(lambda: api.create_repo(repo_id, private=settings.private or None, exist_ok=True))
            check_repo(settings)  # someone may have made it public meanwhile
            if revision != "main":
                _with_retries(lambda: api.create_branch(repo_id, branch=revision, exist_ok=True))
        deleted = shadowing(_remote_files(repo_id, revision), upload) if exists or not dry_run else []
        if not dry_run:
            url = _commit(repo_id, revision, upload, deleted)
    sizes = {name: len(c) if isinstance(c, bytes) else c.stat().st_size for name, c in upload.items()}
    return Push(str(folder), repo_id, revision, sizes, deleted, url, warnings)


def _verdict_warnings(folder: Path, upload: UploadFiles) -> Iterator[str]:
    record = upload[RECORD]
    assert isinstance(record, bytes)
    verdicts = [each["verdict"] for each in json.loads(record).get("evaluations", []) if each.get("verdict")]
    if not verdicts:
        yield (
            f"These weights have no verdict. For one, run `surgery eval {shlex.quote(str(folder))} "
            "--baseline SOURCE`."
        )
    for verdict in verdicts:
        if verdict["decision"] != SHIP:
            yield f"A verdict on these weights is: {verdict['decision']}. {verdict['reasons'][0]}"


@cache
def _user(endpoint: str, token: str) -> str:
    """Asked once, since the Hub limits this call strictly."""
    return str(_with_retries(HfApi(endpoint, token).whoami)["name"])


def check_repo(settings: PushSettings) -> tuple[str, bool]:
    """The repo's whole id, and whether it exists. It only reads."""
    if (repo_id := settings.repo_id) is None:
        raise SurgeryError("This recipe ends with a push. Name the repo with --repo-id.")
    with _hub_errors(repo_id):
        validate_repo_id(repo_id)
        if not get_token():
            raise SurgeryError("Pushing needs a token that can write. Run `hf auth login`, or set HF_TOKEN.")
        user = _user(HfApi().endpoint, get_token())  # a bad token would otherwise look like a missing repo
        whole = repo_id if "/" in repo_id else f"{user}/{repo_id}"
        try:
            private = _with_retries(lambda: HfApi().repo_info(whole)).private
        except errors.RepositoryNotFoundError:
            return whole, False
    if settings.private and not private:
        raise SurgeryError(
            f"{whole} is already public, so nothing was sent. Make it private on the Hub, or name another."
        )
    return whole, True


def _remote_files(repo_id: str, revision: str) -> list[str]:
    try:
        return _with_retries(lambda: HfApi().list_repo_files(repo_id, revision=revision))
    except errors.RevisionNotFoundError:  # in a dry run. The branch would start from main
        return _with_retries(lambda: HfApi().list_repo_files(repo_id))


def _commit(repo_id: str, revision: str, upload: UploadFiles, deleted: list[str]) -> str:
    say(f"Sending {len(upload)} files to {repo_id}...")
    additions = [CommitOperationAdd(name, content) for name, content in upload.items()]

    def attempt() -> str:
        # An attempt that seemed to fail may have landed, and deleting a file twice is an error.
        left = set(deleted).intersection(HfApi().list_repo_files(repo_id, revision=revision))
        operations: list[CommitOperation] = [*additions, *map(CommitOperationDelete, sorted(left))]
        message = "Upload a model with a smaller KV cache"
        return (
            HfApi().create_commit(repo_id, operations, commit_message=message, revision=revision).commit_url
        )

    return _with_retries(attempt)


def _with_retries(request: Callable[[], Answer]) -> Answer:
    for pause in PAUSES:
        try:
            return request()
        except errors.HfHubHTTPError as error:
            if error.response.status_code < 500 and error.response.status_code != TOO_MANY_REQUESTS:
                raise
            say(f"The Hub answered {error.response.status_code}. Trying again in {pause} s...")
            time.sleep(pause)
    return request()


@contextmanager
def _hub_errors(repo_id: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise SurgeryError(f"{repo_id!r} is not a repo's id. Give it as OWNER/NAME.") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        advice = {
            401: "It does not accept your token. Run `hf auth login`, or set HF_TOKEN.",
            403: "Your token may not write there. Check the owner, and log in with a token that can write.",
        }.get(status, f"{error.server_message or first_line(error)} The same command can be run again.")
        raise SurgeryError(f"The Hub answered {status} for {repo_id}. {advice}") from error
    # The client wraps a failed upload of a large file in a RuntimeError.
    except (errors.HTTPError, OSError, RuntimeError, ValueError) as error:
        raise SurgeryError(
            f"Could not push to {repo_id} ({first_line(error.__cause__ or error)}). "
            "Check the network, and run the same command again."
        ) from error
