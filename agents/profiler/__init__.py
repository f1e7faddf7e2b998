"""The profiler, and the stages that use what it keeps: attribution and enrichment."""
