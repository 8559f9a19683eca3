"""The database, the object store and the registries built on them."""
