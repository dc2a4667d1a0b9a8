"""Uploads a folder as one commit to a new repo. Nothing here overwrites or deletes."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from huggingface_hub import CommitOperationAdd, HfApi, errors

from fairprune_hub.errors import FairpruneError, first_line
from fairprune_hub.hub import hub_errors
from fairprune_hub.options import Access

RepoType = Literal["model", "space"]
WRITING_ROLES = ("admin", "write", "contributor")


def check_target(repo_id: str, access: Access, public: bool, repo_type: RepoType = "model") -> bool:
    """Checks the name, the token and the rights. True if the repo exists already, and is empty."""
    if not re.fullmatch(r"[\w][\w.-]*/[\w][\w.-]{0,95}", repo_id, re.ASCII):
        raise FairpruneError(f"{repo_id!r} is not a repo name. Write it as USER/REPO.")
    api = HfApi(token=access.token)
    with hub_errors(repo_id, "push to"):
        _check_rights(api, repo_id.partition("/")[0])
        try:
            info = api.space_info(repo_id) if repo_type == "space" else api.model_info(repo_id)
        except errors.GatedRepoError:
            raise _taken(repo_id) from None
        except errors.RepositoryNotFoundError:
            return False
        # A new Space is born with a README.md of the Hub's.
        born_with = {".gitattributes", *(["README.md"] if repo_type == "space" else [])}
        if {sibling.rfilename for sibling in info.siblings or []} - born_with:
            raise _taken(repo_id)
        if not public and not info.private:
            raise FairpruneError(
                f"{repo_id} exists and is public, so the upload would not be private. "
                "Pass --public, or choose a new name."
            )
        api.auth_check(repo_id, repo_type=repo_type, write=True)
    return True


def upload(
    repo_id: str,
    files: Mapping[str, Path | bytes],
    message: str,
    access: Access,
    public: bool,
    repo_type: RepoType = "model",
) -> str:
    """Returns the repo's address."""
    api = HfApi(token=access.token)
    exists = check_target(repo_id, access, public, repo_type)
    with hub_errors(repo_id, "push to"):
        if not exists:
            sdk = "gradio" if repo_type == "space" else None
            api.create_repo(repo_id, repo_type=repo_type, private=not public, space_sdk=sdk)
        try:
            # With the parent named, the Hub refuses the commit if someone else has pushed meanwhile.
            parent = api.repo_info(repo_id, repo_type=repo_type).sha
            operations = [CommitOperationAdd(name, content) for name, content in files.items()]
            api.create_commit(
                repo_id, operations, commit_message=message, repo_type=repo_type, parent_commit=parent
            )
        except (RuntimeError, ValueError) as error:  # A dropped upload, or metadata that the Hub rejects.
            raise FairpruneError(
                f"The upload to {repo_id} failed ({first_line(error).split('?')[0]}). "
                "The repo is still empty: repeat the push."
            ) from error
    return f"{api.endpoint}/{'spaces/' if repo_type == 'space' else ''}{repo_id}"


def _taken(repo_id: str) -> FairpruneError:
    return FairpruneError(f"{repo_id} already exists and holds files. Choose a new name; nothing is overwritten.")


def _check_rights(api: HfApi, owner: str) -> None:
    sign_in = "Sign in with `hf auth login`, using a token that can write."
    if api.token is False:
        raise FairpruneError("Pushing needs an account. Sign in first.")
    try:
        account = api.whoami()
    except errors.LocalTokenNotFoundError as error:
        raise FairpruneError(f"Pushing needs a Hugging Face token. {sign_in}") from error
    except errors.HfHubHTTPError as error:
        if error.response.status_code != 401:
            raise
        raise FairpruneError(f"The Hub rejected your token. {sign_in}") from error
    token = account.get("auth", {}).get("accessToken", {})
    granted = [
        permission
        for scope in token.get("fineGrained", {}).get("scoped", [])
        for permission in scope.get("permissions", [])
    ]
    if token.get("role") == "read" or ("fineGrained" in token and not any("write" in p for p in granted)):
        raise FairpruneError(f"Your token can only read. {sign_in}")
    owners = [account["name"]]
    owners += [org["name"] for org in account.get("orgs", []) if org.get("roleInOrg", "write") in WRITING_ROLES]
    if owner.lower() not in map(str.lower, owners):
        raise FairpruneError(f"You cannot create repos under {owner}. Push under {' or '.join(owners)}.")
