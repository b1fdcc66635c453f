"""Random operations, through two connections and across tenants, against a simple model."""

import random
from collections import defaultdict

import pytest
from stores import open_store

TTL, CAPACITY = 100, 5
TIERS = {"episodic": {"half_life": None, "ttl": TTL, "capacity": CAPACITY}}


class Model:
    """One tenant. Nothing decays, so an item's strength is a count."""

    def __init__(self):
        self.items = {}

    def having(self, *states):
        return {id: item for id, item in self.items.items() if item["state"] in states}

    def advance(self, now):
        for item in self.having("current", "superseded").values():
            if item["written"] + TTL <= now:
                item["state"] = "gone"

    def remember(self, result, text, source, old, now):
        current = self.having("current")
        same = next((id for id, item in current.items() if item["text"] == text), None)
        if same and not old:
            assert (result.stored, result.id) == (False, same)
            current[same] |= {"written": now, "strength": current[same]["strength"] + 1}
            return
        assert result.stored and result.id not in self.items
        if old:
            current[old]["state"] = "superseded"
        elif len(current) >= CAPACITY:
            for item in sorted(current.values(), key=lambda item: item["strength"])[
                : len(current) - CAPACITY + 1
            ]:
                for version in self.having("current", "superseded").values():
                    if version["first"] == item["first"]:
                        version["state"] = "gone"
        first = current[old]["first"] if old else result.id
        self.items[result.id] = dict(
            text=text, source=source, state="current", written=now, strength=1, first=first
        )

    def forget(self, id):
        for item in list(self.items.values())[: list(self.items).index(id) + 1]:
            stays = ("revoked",) if item is self.items[id] else ("revoked", "current")
            if item["first"] == self.items[id]["first"] and item["state"] not in stays:
                item["state"] = "forgotten"

    def revoke(self, source):
        hit = [
            item for item in self.items.values() if item["source"] == source and item["state"] != "revoked"
        ]
        for item in hit:
            item["state"] = "revoked"
        for first in {item["first"] for item in hit}:
            left = [
                item for item in self.items.values() if item["first"] == first and item["state"] != "revoked"
            ]
            if left and left[-1]["state"] == "superseded":
                left[-1]["state"] = "current"


@pytest.mark.parametrize("seed", range(4))
def test_random_operations_agree_with_the_model(tmp_path, clock, seed):
    rng, models, ids = random.Random(seed), defaultdict(Model), ["absent"]
    with (
        open_store(tmp_path / "s.db", clock, tiers=TIERS) as one,
        open_store(tmp_path / "s.db", clock) as two,
    ):
        for step in range(150):
            clock.now += rng.choice([0, 1, 5])
            for model in models.values():
                model.advance(clock.now)
            name, store = rng.choice(["a", "A", "a' OR 1"]), rng.choice([one, two])
            memory, model, id = store.tenant(name), models[name], rng.choice(ids[-8:])
            source, state = rng.choice("xyz"), model.items.get(id, {}).get("state")
            action = rng.choices(["remember", "correct", "forget", "revoke", "erase"], [50, 30, 12, 4, 1])[0]
            if action == "remember":
                ids.append((result := memory.remember(text := f"w{rng.randrange(10)}", source=source)).id)
                model.remember(result, text, source, None, clock.now)
            elif action == "correct" and state == "current":
                ids.append((result := memory.remember(f"c{step}", source=source, supersedes=id)).id)
                model.remember(result, f"c{step}", source, id, clock.now)
            elif action == "forget" and state:
                memory.forget(id)
                model.forget(id)
            elif action in ("correct", "forget"):
                with pytest.raises(ValueError, match="no item" if state is None else id):
                    memory.forget(id) if action == "forget" else memory.remember("x", supersedes=id)
            elif action == "revoke":
                memory.revoke(source)
                model.revoke(source)
            else:
                store.erase_tenant(name)
                del models[name]

            for name, model in models.items():
                memory = rng.choice([one, two]).tenant(name)
                found = {
                    hit.id: (hit.text, hit.strength) for hit in memory.recall("w1", 99, strengthen=False)
                }
                assert found == {id: (i["text"], i["strength"]) for id, i in model.having("current").items()}
                assert {item.id for item in memory.items("superseded")} == model.having("superseded").keys()
