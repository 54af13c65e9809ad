"""S3 and what speaks its protocol. botocore reads the settings, so they mean what they mean to the `aws` command."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from inspector.core import optional
from inspector.errors import CredentialsError, UsageError
from inspector.sources.cloud import connection
from inspector.sources.cloud.address import CloudAddress
from inspector.sources.cloud.connection import Connection, Place, is_on, setting
from inspector.sources.cloud.unlogged import unlogged

HOW_TO_SIGN_IN = "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or run `aws sso login`."
ANONYMOUS = "AWS_SKIP_SIGNATURE"
_ORIGINS = {
    "env": "AWS keys in the environment",
    "shared-credentials-file": "keys of the AWS profile",
    "iam-role": "role of this machine",
}
# botocore renews credentials ten minutes before their end, and obstore asks again five minutes before this.
_GOOD_FOR = timedelta(minutes=9)


@unlogged()
def connect(address: CloudAddress, place: Place | None) -> Connection:
    from obstore.store import S3Store

    session = optional.require("botocore.session", "cloud", "Reading s3://").Session()
    from botocore.exceptions import BotoCoreError, ClientError, ProfileNotFound

    try:
        place = place or _place(session, address.bucket)
        credentials = credentials_of(session)
        if credentials:
            _current(credentials)
        authority = session.get_config_variable("ca_bundle")
    except ProfileNotFound:
        raise CredentialsError(f"There is no AWS profile {session.profile!r}. Check AWS_PROFILE and ~/.aws.") from None
    except (BotoCoreError, ClientError, OSError, ValueError) as error:
        # Its message may quote what a credential process printed.
        raise CredentialsError(
            f"The AWS credentials cannot be loaded ({type(error).__name__}). {HOW_TO_SIGN_IN}"
        ) from None
    options: dict[str, Any] = {"region": place.region}
    if credentials:
        options |= {"skip_signature": False, "credential_provider": lambda: _current(credentials)}
    else:
        options |= connection.anonymous()
    if place.endpoint:
        # In this style obstore takes the endpoint as it is, with the bucket in it.
        options |= {"aws_endpoint_url_s3": place.endpoint, "virtual_hosted_style_request": True}
    client: Any = connection.client_options(place) | _trusting(authority)
    store = S3Store(address.bucket, client_options=client, retry_config=connection.no_retries(), **options)
    return Connection(store, place, _ORIGINS.get(credentials.method, "AWS credentials") if credentials else None)


def _place(session: Any, bucket: str) -> Place:
    """Its endpoint is that of the bucket itself."""
    from botocore.configprovider import ConfiguredEndpointProvider

    profile = session.get_scoped_config()
    configured = ConfiguredEndpointProvider(session.full_config, profile, "s3").provide() or setting("AWS_ENDPOINT")
    endpoint = connection.checked_endpoint(configured, "AWS_ENDPOINT_URL or the AWS profile")
    if endpoint:
        s3 = profile.get("s3")
        is_virtual = isinstance(s3, dict) and s3.get("addressing_style") == "virtual"
        endpoint = endpoint.replace("://", f"://{bucket}.", 1) if is_virtual else f"{endpoint}/{bucket}"
    region = setting("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
    if not is_region(region):
        raise UsageError("The AWS region is malformed. Set AWS_REGION to a name such as eu-west-1.")
    return Place(endpoint, region)


def is_region(text: str) -> bool:
    return text.isascii() and text.replace("-", "").replace("_", "").isalnum()


def credentials_of(session: Any) -> Any:
    # In the mode "auto", making any client asks the metadata service for its region.
    session.set_config_variable("defaults_mode", "legacy")
    if is_on(ANONYMOUS, "AWS_NO_SIGN_REQUEST"):
        return None
    if not connection.may_ask_metadata():
        for method in ("iam-role", "container-role"):
            session.get_component("credential_provider").remove(method)
        # A role can name the instance as the source of its credentials, past the chain above.
        if _starts_from_instance(session.full_config["profiles"], session.profile or "default"):
            raise CredentialsError(
                "The AWS profile takes its credentials from the instance, which INSPECTOR_NO_INSTANCE_METADATA "
                "forbids. Unset it, or choose another profile."
            )
    return session.get_credentials()


def _starts_from_instance(profiles: dict[str, Any], name: str) -> bool:
    for _ in profiles:
        name = profiles.get(name, {}).get("source_profile", name)
    return str(profiles.get(name, {}).get("credential_source", "environment")).lower() != "environment"


@unlogged()
def _current(credentials: Any) -> dict[str, Any]:
    keys = credentials.get_frozen_credentials()
    key, secret, token = (connection.checked_secret((part or "").strip(), "the AWS settings") for part in keys[:3])
    expiry = datetime.now(UTC) + _GOOD_FOR
    return {"access_key_id": key, "secret_access_key": secret, "token": token or None, "expires_at": expiry}


def _trusting(bundle: str | None) -> dict[str, bytes]:
    try:
        return {"root_certificate": Path(bundle).expanduser().read_bytes()} if bundle else {}
    except OSError:
        raise UsageError(f"No certificates can be read from AWS_CA_BUNDLE ({bundle}). Correct or unset it.") from None


def home_region(bucket: str, place: Place) -> str | None:
    """S3 tells anyone a bucket's region, in a header that obstore does not pass on."""
    from inspector.sources.http.client import Client

    client = Client()
    try:
        reply = client.get(f"{place.endpoint or f'https://s3.{place.region}.amazonaws.com/{bucket}'}?max-keys=0")
        reply.discard()
    finally:
        client.close()
    region = reply.headers.get("x-amz-bucket-region", "")
    return region if is_region(region) else None
