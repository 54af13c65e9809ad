"""Google Cloud Storage, with Application Default Credentials."""

import os
from pathlib import Path
from typing import Any

from inspector.sources.cloud import connection
from inspector.sources.cloud.address import CloudAddress
from inspector.sources.cloud.connection import Connection, Place, is_on, setting

HOW_TO_SIGN_IN = (
    "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS to a service account's key."
)
ANONYMOUS = "GOOGLE_SKIP_SIGNATURE"
_KEYS = {
    "GOOGLE_SERVICE_ACCOUNT_KEY": "service_account_key",
    "GOOGLE_SERVICE_ACCOUNT": "service_account",
    "GOOGLE_APPLICATION_CREDENTIALS": "application_credentials",
}


def connect(address: CloudAddress, place: Place | None) -> Connection:
    from obstore.store import GCSStore

    place = place or _place()
    login, options = _login()
    if place.endpoint:
        options["base_url"] = place.endpoint
    client: Any = connection.client_options(place)
    store = GCSStore(address.bucket, client_options=client, retry_config=connection.no_retries(), **options)
    return Connection(store, place, login)


def _place() -> Place:
    endpoint = setting("GOOGLE_BASE_URL")
    if not endpoint and (emulator := setting("STORAGE_EMULATOR_HOST")):
        endpoint = emulator if "://" in emulator else f"http://{emulator}"
    return Place(connection.checked_endpoint(endpoint, "GOOGLE_BASE_URL or STORAGE_EMULATOR_HOST"))


def _login() -> tuple[str | None, dict[str, Any]]:
    # Google's own clients send an emulator no credentials either.
    if is_on(ANONYMOUS) or (setting("STORAGE_EMULATOR_HOST") and not setting("GOOGLE_BASE_URL")):
        return None, connection.anonymous()
    if token := setting("GOOGLE_BEARER_TOKEN"):
        credential = {"token": connection.checked_secret(token, "GOOGLE_BEARER_TOKEN"), "expires_at": None}
        return "token in GOOGLE_BEARER_TOKEN", {"credential_provider": lambda: credential}
    for name, option in _KEYS.items():
        if value := setting(name):
            return f"credentials in {name}", {option: value}
    if os.path.isfile(saved := _gcloud_folder() / "application_default_credentials.json"):
        return "login saved by gcloud", {"application_credentials": str(saved)}
    if connection.may_ask_metadata() and not is_on("NO_GCE_CHECK") and _is_googles_machine():
        return "service account of this machine", {}
    return None, connection.anonymous()


def _gcloud_folder() -> Path:
    usual = setting("APPDATA") if os.name == "nt" else None
    return Path(setting("CLOUDSDK_CONFIG") or os.path.join(usual or os.path.expanduser("~/.config"), "gcloud"))


def _is_googles_machine() -> bool:
    is_announced = setting("GCE_METADATA_HOST", "K_SERVICE", "CLOUD_RUN_JOB")
    return bool(is_announced) or connection.firmware("product_name").startswith("Google")
