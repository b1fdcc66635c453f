"""An agent's memory of texts, in one SQLite file: it writes on surprise, and forgets on purpose.

Nothing here needs torch, except an embedder that has no ONNX file. docs/architecture.md maps the modules.
"""

from fastweights.store.agent_memory import AgentMemory
from fastweights.store.items import Event, Hit, Item, Remembered, Synced
from fastweights.store.search.relevance import USUAL_THRESHOLD
from fastweights.store.tenant import Tenant
from fastweights.store.tiers import Tier

__all__ = ["USUAL_THRESHOLD", "AgentMemory", "Event", "Hit", "Item", "Remembered", "Synced", "Tenant", "Tier"]
