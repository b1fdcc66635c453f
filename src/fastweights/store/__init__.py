"""An agent's memory in one SQLite file: it writes on surprise, and forgets on purpose."""

from fastweights.store.store import AgentMemory
from fastweights.store.tenant import Tenant
from fastweights.store.tiers import Tier
from fastweights.store.values import Event, Hit, Item, Remembered

__all__ = ["AgentMemory", "Event", "Hit", "Item", "Remembered", "Tenant", "Tier"]
