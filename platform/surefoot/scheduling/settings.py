"""How the controller behaves. Each setting is read from SUREFOOT_<NAME>; times are in seconds."""

from pydantic import Field, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from surefoot.scheduling.model import NodeGroup, Policy


class ControllerSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SUREFOOT_", env_ignore_empty=True, frozen=True)

    # What Ray's autoscaler may add, as JSON. Ray does not tell its drivers.
    node_groups: tuple[NodeGroup, ...] = ()
    settle_time: float = Field(default=Policy.settle, ge=0)
    node_patience: float = Field(default=Policy.node_patience, ge=0)
    # A controller that has not renewed its lease for this long is replaced by one that stands by.
    lease_time: float = Field(default=15, ge=1)
    # A supervisor that does not answer for this long is killed, and its job resumed.
    supervisor_timeout: float = Field(default=60, ge=1)
    # How long a stopping server waits for jobs on embedded Ray to write their checkpoints.
    stop_timeout: float = Field(default=120, ge=0)

    @field_validator("node_groups")
    @classmethod
    def _make_sense(cls, groups: tuple[NodeGroup, ...]) -> tuple[NodeGroup, ...]:
        if len({group.name for group in groups}) < len(groups):
            raise ValueError("two groups have the same name")
        if any(min(group.max_nodes, group.cpus, group.gpus) < 0 for group in groups):
            raise ValueError("max_nodes, cpus and gpus cannot be negative")
        return groups

    @property
    def policy(self) -> Policy:
        return Policy(settle=self.settle_time, node_patience=self.node_patience)
