"""The weights beyond the working set, in shards that parameter servers hold."""
