"""The size of a session's visibility cache on a patched standby."""

CACHE_BYTES = """WITH c AS MATERIALIZED (TABLE pg_backend_memory_contexts)
    SELECT coalesce(sum(total_bytes), 0) FROM c
    WHERE path && ARRAY(SELECT path[level] FROM c WHERE name = 'CSN visibility cache')"""
