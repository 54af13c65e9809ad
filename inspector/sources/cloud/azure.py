"""Azure Blob Storage, with the settings of the `az` command and of Azure's libraries."""

import os
import re
import shutil
from typing import Any

from inspector.errors import UsageError
from inspector.sources.cloud import connection
from inspector.sources.cloud.address import CloudAddress
from inspector.sources.cloud.connection import Connection, Place, is_on, setting

HOW_TO_SIGN_IN = "Run `az login`, or set AZURE_STORAGE_CONNECTION_STRING, AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN."
ANONYMOUS = "AZURE_SKIP_SIGNATURE"
_AZURES_ASSET_TAG = "7783-7084-3265-9085-8269-3286-77"


def connect(address: CloudAddress, place: Place | None) -> Connection:
    from obstore.store import AzureStore

    fields = _connection_string()
    account = address.account or (place and place.account)
    if account and fields.get("accountname", account) != account:
        fields = {}  # Its key and endpoint are another account's.
    place = place or _place(address, fields)
    login, options = _login(fields)
    # In obstore's emulator mode, the endpoint and the choice of credentials would be ignored.
    options |= {"account_name": place.account, "use_emulator": False}
    if place.endpoint:
        options["endpoint"] = place.endpoint
    client: Any = connection.client_options(place)
    store = AzureStore(address.bucket, client_options=client, retry_config=connection.no_retries(), **options)
    return Connection(store, place, login)


def _connection_string() -> dict[str, str]:
    pairs = (part.partition("=") for part in (setting("AZURE_STORAGE_CONNECTION_STRING") or "").split(";"))
    return {name.strip().lower(): value.strip() for name, _, value in pairs if value.strip()}


def _place(address: CloudAddress, fields: dict[str, str]) -> Place:
    endpoint = fields.get("blobendpoint") or setting("AZURE_STORAGE_ENDPOINT", "AZURE_STORAGE_SERVICE_ENDPOINT")
    in_host = re.match(r"https://(\w+)\.blob\.", endpoint or "")
    account = (
        address.account
        or fields.get("accountname")
        or (in_host[1] if in_host else setting("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"))
    )
    if not account or not re.fullmatch("[a-z0-9]{3,24}", account):
        raise UsageError(
            "az:// needs a storage account. Write az://CONTAINER@ACCOUNT/PATH, or set AZURE_STORAGE_ACCOUNT."
        )
    if not endpoint and "endpointsuffix" in fields:
        endpoint = f"https://{account}.blob.{fields['endpointsuffix']}"
    origin = "AZURE_STORAGE_ENDPOINT or the connection string"
    return Place(connection.checked_endpoint(endpoint, origin), account=account)


def _login(fields: dict[str, str]) -> tuple[str | None, dict[str, Any]]:
    if is_on(ANONYMOUS):
        return None, connection.anonymous()
    for login, kind, secret in (
        ("key in the connection string", "access_key", fields.get("accountkey")),
        ("signature in the connection string", "sas_token", fields.get("sharedaccesssignature")),
        ("account key", "access_key", setting("AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY")),
        ("shared access signature", "sas_token", setting("AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY")),
        ("token in AZURE_STORAGE_TOKEN", "token", setting("AZURE_STORAGE_TOKEN")),
    ):
        if secret:
            credential = {kind: connection.checked_secret(secret, "the Azure settings"), "expires_at": None}
            return login, {"credential_provider": credential.copy}
    client, tenant = setting("AZURE_CLIENT_ID"), setting("AZURE_TENANT_ID")
    for kind, option, value in (
        ("client_secret", "client_secret", setting("AZURE_CLIENT_SECRET")),
        ("workload_identity", "federated_token_file", setting("AZURE_FEDERATED_TOKEN_FILE")),
    ):
        if client and tenant and value:
            return "service principal", {
                "credential_type": kind,
                "client_id": client,
                "tenant_id": tenant,
                option: value,
            }
    profile = os.path.join(setting("AZURE_CONFIG_DIR") or os.path.expanduser("~/.azure"), "azureProfile.json")
    if os.path.isfile(profile) and shutil.which("az"):
        return "login saved by az", {"credential_type": "azure_cli", "use_azure_cli": True}
    if connection.may_ask_metadata() and _is_azures_machine():
        return "managed identity of this machine", {"credential_type": "managed_identity"}
    return None, connection.anonymous()


def _is_azures_machine() -> bool:
    return bool(setting("IDENTITY_ENDPOINT")) or connection.firmware("chassis_asset_tag") == _AZURES_ASSET_TAG
