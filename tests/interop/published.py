"""Downloads published models, for the scripts that run in the torch environment."""

from http import HTTPStatus

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError


def download(name):
    """Returns its folder, or None if the hub says that it does not serve it, as a mirror may."""
    patterns = ["*.json", "*.txt", "*.safetensors"]
    try:
        return snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*")
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
        absent = HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND
        if isinstance(answer, HfHubHTTPError) and answer.response.status_code in absent:
            return None
        raise
