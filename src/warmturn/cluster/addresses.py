"""Where a worker is."""

from urllib.parse import urlsplit, urlunsplit

from warmturn.errors import ConfigError

DNS_SCHEME = "dns+"  # Before a URL whose host name stands for every address that it has.


def worker_url(given: str) -> str:
    """A worker's root, from an address with or without `http://` and `/v1`."""
    text = given.strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        web = parts.scheme.removeprefix(DNS_SCHEME) in ("http", "https")
        valid = web and parts.hostname and parts.port != 0 and not parts.query + parts.fragment
    except ValueError:
        valid = False
    if not valid or len(text) > 500 or not text.isprintable() or " " in text:
        raise ConfigError(f"{given!r:.200} is not a worker's address, like http://127.0.0.1:8001.")
    if "@" in parts.netloc:
        raise ConfigError("A worker's address holds a user name. Pass a key with --worker-api-key.")
    path = parts.path.rstrip("/").removesuffix("/v1")
    return urlunsplit((parts.scheme, parts.netloc.lower(), path, "", ""))
