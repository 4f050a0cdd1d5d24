"""Ranks that start and stop together, for `kind: torchrun`."""

from surefoot.supervision.membership import Membership as Gang

__all__ = ["Gang"]
