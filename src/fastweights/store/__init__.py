"""An agent's memory in one SQLite file: it writes on surprise, and forgets on purpose."""

from fastweights.store._store import AgentMemory
from fastweights.store._tenant import Tenant
from fastweights.store._tiers import Tier
from fastweights.store._values import Event, Hit, Item, Remembered

__all__ = ["AgentMemory", "Event", "Hit", "Item", "Remembered", "Tenant", "Tier"]
