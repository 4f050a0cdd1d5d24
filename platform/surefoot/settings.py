"""How a server is set up. Each setting is also read from SUREFOOT_<NAME>."""

from pathlib import Path

from pydantic import ByteSize, Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from surefoot.home import DEFAULT_HOME, TOKEN_FILE, lasting_secret

MIB = 1024 * 1024
DEFAULT_LOG_BYTES = 64 * MIB


class ServerSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="SUREFOOT_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    home: Path = DEFAULT_HOME
    host: str = "127.0.0.1"
    port: int = Field(default=8470, ge=0, le=65535)
    # What embedded Ray offers; unset, all that the machine has.
    cpus: int | None = Field(default=None, ge=0)
    gpus: int | None = Field(default=None, ge=0)
    ray_address: str | None = None
    database: str | None = Field(default=None, repr=False)  # read it as `database_url`
    storage: str | None = None  # read it as `storage_url`
    # An admin token that is accepted beside the one in the home folder.
    token: SecretStr | None = None
    # Encrypts jobs' secrets; unset, a key in the home folder does.
    secret_key: SecretStr | None = Field(default=None, min_length=32)

    # Per worker, where a spec gives none. With `default_gpu` unset: 1 if the cluster has GPUs.
    default_cpu: float = Field(default=1, ge=0.01, le=4096)
    default_gpu: int | None = Field(default=None, ge=0, le=64)
    cache_dir: str = "~/.cache/surefoot"  # behind `run.cache`; "~" is expanded on each node

    max_upload_bytes: ByteSize = ByteSize(100 * MIB)
    max_unpacked_bytes: ByteSize = ByteSize(500 * MIB)
    max_files: int = Field(default=20_000, ge=1)
    max_log_bytes: ByteSize = ByteSize(DEFAULT_LOG_BYTES)  # kept per job
    # `/readyz` fails once the controller's last snapshot is older than this many seconds.
    max_snapshot_age: float = Field(default=30, gt=0)

    @field_validator("home")
    @classmethod
    def _absolute(cls, home: Path) -> Path:
        return home.expanduser().absolute()

    @property
    def database_url(self) -> str:
        return self.database or f"sqlite:///{self.home / 'surefoot.db'}"

    @property
    def storage_url(self) -> str:
        if self.storage and "://" in self.storage:
            return self.storage
        return str(Path(self.storage or self.home / "storage").expanduser().absolute())

    def home_token(self) -> str:
        """The admin token in the home folder, which is written on first use."""
        return lasting_secret(self.home / TOKEN_FILE)

    def encryption_key(self) -> str:
        if self.secret_key:
            return self.secret_key.get_secret_value()
        return lasting_secret(self.home / "secret.key")
