"""The ways in which items come in: through the write gate, from a synced folder, or from an export."""
