"""A content-addressed object store that uses only the standard S3 API. Each object is named by its SHA-256 hash."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from functools import cache

import urllib3
from minio import Minio
from minio.error import MinioException, S3Error

from acclimate.errors import AcclimateError, StoreUnavailableError
from acclimate.utils.filesystem import describe_blob
from cloud_hub.security.certificate_authority import CertificateAuthority
from cloud_hub.settings import HubSettings
from schemas.manifest import Blob

logging.getLogger("urllib3").setLevel(logging.ERROR)  # urllib3 warns on each retry; only the final error is reported.

URL_TTL = timedelta(minutes=10)
# Directories in the bucket.
MODELS = "models"
CHECKPOINTS = "checkpoints"
ROUNDS = "rounds"


def get_frames_directory(group: str) -> str:
    return f"frames/{group}"


@dataclass(frozen=True)
class ObjectStore:
    """Contains only strings, so that it can be pickled for a worker. Presigned URLs are bound to `public_endpoint`."""

    endpoint: str
    public_endpoint: str
    bucket: str
    prefix: str
    region: str
    trusted_cas: str = field(repr=False)
    access_key: str = field(repr=False)
    secret_key: str = field(repr=False)

    def ensure_bucket(self) -> None:
        with self._open_client() as client:
            if not client.bucket_exists(bucket_name=self.bucket):
                client.make_bucket(bucket_name=self.bucket)

    def put_object(self, directory: str, data: bytes) -> Blob:
        blob = describe_blob(data)
        with self._open_client() as client:
            key = self._build_key(directory, blob.sha256)
            client.put_object(bucket_name=self.bucket, object_name=key, data=io.BytesIO(data), length=blob.size)
        return blob

    def find_object(self, directory: str, sha256: str) -> bytes | None:
        """Return the object's content, or None if it is missing or does not match `sha256`."""
        with self._open_client() as client:
            try:
                data = client.get_object(bucket_name=self.bucket, object_name=self._build_key(directory, sha256)).data
            except S3Error as error:
                if error.code == "NoSuchKey":
                    return None
                raise
        return data if describe_blob(data).sha256 == sha256 else None

    def get_object(self, directory: str, sha256: str) -> bytes:
        if (data := self.find_object(directory, sha256)) is None:
            raise AcclimateError(f"{directory}/{sha256} is missing from the object store, or is damaged")
        return data

    def delete_object(self, directory: str, sha256: str) -> None:
        """Delete the object, including all its versions if the bucket is versioned."""
        key = self._build_key(directory, sha256)
        with self._open_client() as client:
            is_versioned = _is_bucket_versioned(self)
            versions = (
                client.list_objects(bucket_name=self.bucket, prefix=key, include_version=True) if is_versioned else ()
            )
            for version_id in [version.version_id for version in versions] or [None]:
                client.remove_object(bucket_name=self.bucket, object_name=key, version_id=version_id)

    def list_hashes(self, directory: str, older_than: timedelta = timedelta()) -> list[str]:
        with self._open_client() as client:
            entries = list(client.list_objects(bucket_name=self.bucket, prefix=self._build_key(directory, "")))
        cutoff_time = datetime.now(timezone.utc) - older_than
        old_entries = (
            entry for entry in entries if entry.last_modified and (not older_than or entry.last_modified < cutoff_time)
        )
        return [str(entry.object_name).rpartition("/")[2] for entry in old_entries]

    def presign_url(self, sha256: str, directory: str = MODELS) -> str:
        return _get_client(self, self.public_endpoint).presigned_get_object(
            bucket_name=self.bucket, object_name=self._build_key(directory, sha256), expires=URL_TTL
        )

    def _build_key(self, directory: str, sha256: str) -> str:
        return f"{self.prefix.rstrip('/')}/{directory}/{sha256}".lstrip("/")

    @contextmanager
    def _open_client(self) -> Iterator[Minio]:
        """Yield the S3 client, and convert its errors to StoreUnavailableError."""
        try:
            yield _get_client(self, self.endpoint)
        except S3Error as error:
            raise StoreUnavailableError(f"the store at {self.endpoint} rejected the request: {error.code}") from None
        except (MinioException, urllib3.exceptions.HTTPError) as error:
            reason = getattr(error, "reason", error)
            raise StoreUnavailableError(f"cannot reach the store at {self.endpoint}: {reason}") from None


def create_object_store(settings: HubSettings, authority: CertificateAuthority) -> ObjectStore:
    store_settings = settings.store
    if not store_settings.access_key or not store_settings.secret_key:
        raise AcclimateError(
            "the object store has no credentials; set hub.store.access_key and hub.store.secret_key, "
            "or use `acclimate up`"
        )
    return ObjectStore(
        endpoint=str(settings.get_internal_endpoint(store_settings)),
        public_endpoint=str(settings.get_public_endpoint(store_settings)),
        bucket=store_settings.bucket,
        prefix=store_settings.prefix,
        region=store_settings.region,
        trusted_cas=authority.pem + settings.read_server_cas(),
        access_key=store_settings.access_key,
        secret_key=store_settings.secret_key.get_secret_value(),
    )


@cache
def _is_bucket_versioned(object_store: ObjectStore) -> bool:
    client = _get_client(object_store, object_store.endpoint)
    return client.get_bucket_versioning(bucket_name=object_store.bucket).status is not None


@cache
def _get_client(object_store: ObjectStore, endpoint: str) -> Minio:
    connection_pool = urllib3.PoolManager(
        maxsize=8,
        ca_cert_data=object_store.trusted_cas,
        timeout=urllib3.Timeout(connect=5, read=60),
        retries=urllib3.Retry(2, backoff_factor=0.2, status_forcelist=[500, 502, 503, 504]),
    )
    return Minio(
        endpoint=endpoint,
        region=object_store.region,
        http_client=connection_pool,
        access_key=object_store.access_key,
        secret_key=object_store.secret_key,
    )
