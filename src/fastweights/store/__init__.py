"""An agent's memory of texts, in one SQLite file: it writes on surprise, and forgets on purpose.

Each module imports only those below it. Only `encoder` imports torch when it is loaded.

    server      one tenant's tools, over MCP
    index       a store in memory as a plain search index, for a reader's passages
    interface   `AgentMemory` and `Tenant`: they check arguments, embed texts and open transactions
    transfer    the export format, and merging an import into a tenant
    gate        what becomes of a text that is offered: stored, merged with a copy, quarantined or refused
    recall      scoring items against a query
    lifecycle   ageing, promotion, eviction and erasure
    mirror      a tenant's items as NumPy arrays, which searches run on
    sqlite      the file, its tables, and all of the SQL
    embedding   texts as unit vectors; `encoder` runs a Hugging Face model for it
    text        texts as search terms, and comparing their wording
    items       the data: `Item`, `Tier` and the stored `Record`
    inputs      checks of callers' texts, numbers and times
"""

from fastweights.store.interface import AgentMemory, Tenant
from fastweights.store.items import Event, Hit, Item, Remembered, Tier

__all__ = ["AgentMemory", "Event", "Hit", "Item", "Remembered", "Tenant", "Tier"]
