"""Tell from a served model's URL which protocol it speaks."""

import re
from urllib.parse import urlsplit

from spanbench.errors import InputError

TEXT_API, TENSOR_API = "text-api", "tensor-api"
"""These are the formats of served models, which take either texts or tensors."""
EMBEDDINGS = "embeddings"
API_PATHS = {"chat": "/chat/completions", "completions": "/completions", EMBEDDINGS: "/embeddings"}
KEY_VARIABLE = "SPANBENCH_API_KEY"
_TENSOR_PATH = re.compile(r"(?P<model>.*/v2/models/(?P<name>[^/]+)(/versions/[^/]+)?)(/infer)?")
_FORMS = "http://HOST:PORT/v1 for the OpenAI API, or http://HOST:PORT/v2/models/NAME for KServe's"


def is_url(reference: str) -> bool:
    return reference.lower().startswith(("http://", "https://"))


def check_url(url: str) -> None:
    """Refuse a URL that names no API. One that may hold a secret is not repeated in the message."""
    if "@" in url or "?" in url:
        raise InputError(
            "a URL is stored with its run, so it may hold no password or query; "
            f"put a key in the variable {KEY_VARIABLE}"
        )
    try:
        parts = urlsplit(url)
        is_whole = is_url(url) and parts.hostname and parts.port != 0 and parts.path.strip("/")
    except ValueError:
        is_whole = False
    if not is_whole or re.search(r"[\s#]|/v2(/models)?/*$", url):
        raise InputError(f"{url:.200} names no served model; give {_FORMS}")


def url_format(url: str) -> str:
    check_url(url)
    return TENSOR_API if _TENSOR_PATH.fullmatch(url.rstrip("/")) else TEXT_API


def url_name(url: str) -> str:
    """Return the model's name if the URL has it, and otherwise the server's."""
    tensors = _TENSOR_PATH.fullmatch(url.rstrip("/"))
    return tensors["name"] if tensors else urlsplit(url).netloc


def model_url(url: str) -> str:
    """Return the URL of a tensor model's metadata."""
    tensors = _TENSOR_PATH.fullmatch(url.rstrip("/"))
    assert tensors
    return tensors["model"]


def split_api(url: str, asked: str | None) -> tuple[str, str]:
    """Return a text server's base URL, and the API that `--option api` or the URL's end names."""
    base = url.rstrip("/")
    named = next((api for api, path in API_PATHS.items() if base.endswith(path)), None)
    if asked not in (None, *API_PATHS):
        raise InputError(f"--option api takes {', '.join(API_PATHS)}, not '{asked}'")
    if named and asked not in (None, named):
        raise InputError(f"the URL ends in the {named} API, but --option api is {asked}; drop one")
    return base.removesuffix(API_PATHS[named]) if named else base, named or asked or "chat"


def metrics_url(url: str) -> str:
    """Return where the same server would have its Prometheus metrics."""
    parts = urlsplit(url)
    prefix = re.sub(r"/v[0-9][^/]*(/.*)?$", "", parts.path).rstrip("/")
    return f"{parts.scheme}://{parts.netloc}{prefix}/metrics"
